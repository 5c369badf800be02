"""Which layout a folder or file has."""

from dataclasses import dataclass
from pathlib import Path

from omnigrpo.core.data.layouts import clevr, mmpr, table
from omnigrpo.core.data.records import TABLE_SUFFIXES
from omnigrpo.core.data.rows import Part
from omnigrpo.core.data.safe_paths import Root
from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.data import DataSettings


@dataclass(frozen=True)
class Layout:
    name: str
    root: Root
    parts: list[Part]


def detect_layout(path: Path, settings: DataSettings) -> Layout:
    layout = _of_folder(path, settings) if path.is_dir() else _of_file(path, settings)
    if layout is None:
        raise UserError(
            f"Found no data in {path}. Give a CLEVR folder (questions/ and images/), an MMPR folder "
            "(meta.json), or JSON Lines, CSV or Parquet with image, question and answer columns. "
            "Unpack an archive that holds all of these, and save a spreadsheet as CSV."
        )
    return layout


def _of_folder(folder: Path, settings: DataSettings) -> Layout | None:
    root = Root(folder, settings.limits)
    if mmpr.is_index(index := folder / "meta.json"):
        return Layout("MMPR", root, mmpr.mmpr_parts(root, index))
    if files := clevr.question_files(folder):
        return Layout("CLEVR", root, clevr.clevr_parts(files))
    if files := table.table_files(folder):
        return Layout("table", root, table.table_parts(folder, files, settings))
    # An unpacked download is often one folder down.
    inner = [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__"))]
    return _of_folder(inner[0], settings) if len(inner) == 1 and not inner[0].is_symlink() else None


def _of_file(file: Path, settings: DataSettings) -> Layout | None:
    root = Root(file.parent, settings.limits)
    if mmpr.is_index(file):
        return Layout("MMPR", root, mmpr.mmpr_parts(root, file))
    if clevr.is_question_file(file):
        folder = file.parent.parent if file.parent.name == "questions" else file.parent
        return Layout("CLEVR", Root(folder, settings.limits), clevr.clevr_parts([file]))
    if file.suffix.lower() in TABLE_SUFFIXES:
        return Layout("table", root, table.table_parts(file.parent, [file], settings))
    return None
