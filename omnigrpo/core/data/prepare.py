"""Prepares data: reads rows, decodes each image once, measures prompts, holds rows out and writes shards.

This process streams the rows into a row index; decoding and measuring go to `parallel_map` in batches.
Each finished batch is a file named after its inputs, so a second attempt does only what is missing.
"""

import itertools
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.data.holdout import assign_splits, remove_leaks
from omnigrpo.core.data.ingest import DataSource, ingest
from omnigrpo.core.data.lengths import PromptBatch, PromptLengthFilter, measure_prompts
from omnigrpo.core.data.prepared import INDEX, PreparedData, PreparedSummary, RowSet
from omnigrpo.core.data.report import DROPPED, REPORT, list_drops, refuse_heavy_losses, report_page
from omnigrpo.core.data.row_index import RowIndex, write_images, write_rows
from omnigrpo.core.data.rows import TRAIN
from omnigrpo.core.data.shards import ImageBatch, store_images
from omnigrpo.core.data.source import Remote, open_source, processor_identity
from omnigrpo.core.errors import UserError
from omnigrpo.core.parallel import ParallelMap
from omnigrpo.core.recipes.recipe import Recipe

type OnProgress = Callable[[int, int | None, str], None]  # done, total where known, what is counted

_WORK = ".work"
_BATCH_IMAGES = 128
_BATCH_BYTES = 32 * 2**20
_BATCH_PROMPTS = 1024


def prepare(
    recipe: Recipe,
    out: Path,
    parallel_map: ParallelMap = map,
    remote: Remote | None = None,
    on_progress: OnProgress | None = None,
) -> PreparedSummary:
    """Prepare the recipe's data into `out`, which is new, empty or left by an earlier call."""
    progress = on_progress or (lambda done, total, note: None)
    length_filter = make_length_filter(recipe)
    work = _reset_output(out)
    sources = _open_sources(recipe, remote, work)
    with closing(RowIndex(work / "rows.sqlite")) as index:
        for shard, results in parallel_map(store_images, _image_batches(sources, index, recipe, work)):
            index.record_images(shard, results)
            progress(results[-1][0], None, "images")
        index.drop_rows_with_faulty_images()
        index.drop_duplicates()
        for source in (source for source in sources if source.layout.name == "table"):
            index.note_repeats(source.number)
        done, total = 0, index.value("SELECT count(*) FROM kept")
        for lengths in parallel_map(measure_prompts, _prompt_batches(index, length_filter, work)):
            index.record_lengths(lengths)
            progress(done := done + len(lengths), total, "prompts")
        splitting = [note for source in sources for note in assign_splits(source, index, recipe.data)]
        remove_leaks(index)
        for source in sources:
            refuse_heavy_losses(index, source, recipe.data.limits.faulty_share, out)
        summary = _write(sources, index, [*index.notes, *splitting], out, parallel_map)
        (out / REPORT).write_text(report_page(PreparedData(out), sources, index), encoding="utf-8")
    shutil.rmtree(work)
    return summary


def make_length_filter(recipe: Recipe) -> PromptLengthFilter:
    folder = resolve_model(recipe.model).metadata_folder()
    room = recipe.model.context - 1
    max_tokens = min(recipe.data.max_prompt_tokens or room, room)
    return PromptLengthFilter(folder, processor_identity(folder, recipe), recipe.model, max_tokens)


def _reset_output(out: Path) -> Path:
    """Clear what an earlier call wrote, except its finished batches, and return the work folder."""
    work = out / _WORK
    if out.exists() and any(out.iterdir()) and not work.is_dir() and not (out / INDEX).is_file():
        raise UserError(f"{out} holds other files. Prepare into a new or empty folder.")
    work.mkdir(parents=True, exist_ok=True)
    for name in (INDEX, REPORT, DROPPED):
        (out / name).unlink(missing_ok=True)
    for name in ("images", "rows"):
        shutil.rmtree(out / name, ignore_errors=True)
    return work


def _open_sources(recipe: Recipe, remote: Remote | None, work: Path) -> list[DataSource]:
    data = recipe.data
    if TRAIN in data.held_out:
        raise UserError(f"data.held_out cannot have a set named {TRAIN!r}. Choose another name.")
    listed = [(given, weight, "") for given, weight in [(data.source, 1.0), *data.mix.items()]]
    listed += [(given, 0.0, name) for name, given in data.held_out.items()]
    return [
        DataSource(
            number, given, open_source(given, data, remote, work / f"generated-{number}"), weight, name
        )
        for number, (given, weight, name) in enumerate(listed)
    ]


def _image_batches(
    sources: list[DataSource], index: RowIndex, recipe: Recipe, work: Path
) -> Iterator[ImageBatch]:
    batch, size = ImageBatch([], [], recipe.data.limits, work), 0
    for number, image in itertools.chain.from_iterable(ingest(source, index, recipe) for source in sources):
        batch.numbers.append(number)
        batch.images.append(image)
        size += len(image) if isinstance(image, bytes) else image.size
        if len(batch.images) == _BATCH_IMAGES or size >= _BATCH_BYTES:
            yield batch
            batch, size = ImageBatch([], [], recipe.data.limits, work), 0
    if batch.images:
        yield batch


def _prompt_batches(index: RowIndex, length_filter: PromptLengthFilter, work: Path) -> Iterator[PromptBatch]:
    for rows in itertools.batched(index.prompts(), _BATCH_PROMPTS):
        yield PromptBatch([row[0] for row in rows], [row[1:] for row in rows], length_filter, work)


def _write(
    sources: list[DataSource], index: RowIndex, notes: list[str], out: Path, parallel_map: ParallelMap
) -> PreparedSummary:
    images = write_images(index, out / _WORK, out, parallel_map)
    train, held_out = [], {}
    for source in sorted(sources, key=lambda source: not source.held_out_as):  # data.held_out comes first
        for split in index.splits(source.number):
            if split in held_out:
                raise UserError(
                    f"{source.given} has a set {split!r} of its own. Take it out of data.held_out."
                )
            folder = f"rows/{split}-{source.number}"
            rows = write_rows(index, source.number, split, out / folder)
            if split == TRAIN:
                train.append(RowSet(folder=folder, rows=rows, weight=source.weight))
            else:
                held_out[split] = RowSet(folder=folder, rows=rows)
    summary = PreparedSummary(
        train=train,
        held_out=held_out,
        images=images,
        dropped=list_drops(index, out),
        notes=notes,
        system=index.shared_system(),
    )
    (out / INDEX).write_text(summary.model_dump_json(indent=2), encoding="utf-8")
    return summary
