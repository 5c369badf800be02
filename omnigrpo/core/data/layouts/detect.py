"""Detects the layout of a data folder or file."""

from dataclasses import dataclass
from pathlib import Path

from omnigrpo.core.data.layouts import clevr, mmpr, table_files
from omnigrpo.core.data.records import TABLE_SUFFIXES
from omnigrpo.core.data.rows import RowFile
from omnigrpo.core.data.safe_paths import DataFolder
from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.data import DataSettings


@dataclass(frozen=True)
class DataLayout:
    name: str
    folder: DataFolder
    parts: list[RowFile]
    notes: tuple[str, ...] = ()


def detect_layout(path: Path, settings: DataSettings) -> DataLayout:
    layout = _of_folder(path, settings) if path.is_dir() else _of_file(path, settings)
    if layout is None:
        raise UserError(
            f"Found no data in {path}. Give a CLEVR folder (questions/ and images/), an MMPR folder "
            "(meta.json), or JSON Lines, CSV, Parquet or Arrow with image, question and answer columns. "
            "Unpack an archive that holds all of these, and save a spreadsheet as CSV."
        )
    return layout


def _of_folder(folder: Path, settings: DataSettings) -> DataLayout | None:
    data_folder = DataFolder(folder, settings.limits)
    if mmpr.is_index(index := folder / "meta.json"):
        return DataLayout("MMPR", data_folder, mmpr.mmpr_parts(data_folder, index))
    if files := clevr.question_files(folder):
        return DataLayout("CLEVR", data_folder, clevr.clevr_parts(files))
    tables, others = table_files.find_tables(folder, settings)
    # An unpacked download is often one folder down.
    inner = [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__"))]
    if (
        not tables
        and len(inner) == 1
        and not inner[0].is_symlink()
        and (below := _of_folder(inner[0], settings))
    ):
        return below
    # If nothing looks like rows, reading the nearest files says what they lack.
    files = tables or table_files.nearest_tables(others)
    return (
        _of_tables(data_folder, folder, files, [it for it in others if it not in files], settings)
        if files
        else None
    )


def _of_tables(
    data_folder: DataFolder, folder: Path, files: list[Path], passed_over: list[Path], settings: DataSettings
) -> DataLayout:
    parts = table_files.table_parts(folder, files, settings)
    return DataLayout("table", data_folder, parts, table_files.notes(folder, parts, passed_over))


def _of_file(file: Path, settings: DataSettings) -> DataLayout | None:
    data_folder = DataFolder(file.parent, settings.limits)
    if mmpr.is_index(file):
        return DataLayout("MMPR", data_folder, mmpr.mmpr_parts(data_folder, file))
    if clevr.is_question_file(file):
        folder = file.parent.parent if file.parent.name == "questions" else file.parent
        return DataLayout("CLEVR", DataFolder(folder, settings.limits), clevr.clevr_parts([file]))
    if file.suffix.lower() in TABLE_SUFFIXES:
        return _of_tables(data_folder, file.parent, [file], [], settings)
    return None
