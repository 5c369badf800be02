"""Times data preparation, beside a `datasets.map` that makes the same checks on the same cores."""

import functools
import json
import multiprocessing
import os
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from omnigrpo.core.benchmarks.prepare_workload import IMAGES, QUESTIONS, QUESTIONS_PER_IMAGE, write_workload
from omnigrpo.core.data.holdout import draw
from omnigrpo.core.data.prepare import make_length_filter, prepare
from omnigrpo.core.data.prompts import place_images
from omnigrpo.core.errors import UserError
from omnigrpo.core.images import content_key, decode_image, pixel_count
from omnigrpo.core.parallel import bounded_map
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.formats import instruction

type Counts = tuple[int, int]  # training and held-out rows
type Route = Callable[[Recipe, Path, int], Counts]

# Forked workers inherit the loaded modules and processor, so neither side is timed on its imports.
_FORK = multiprocessing.get_context("fork")


def run(
    images: PositiveInt = 512,
    scale: PositiveInt = 10,
    workers: PositiveInt = 2,
    model: str = ModelSettings().source,
) -> dict[str, Any]:
    """Time both sides on `images` images, then ours on `scale` times as many."""
    if not find_spec("datasets"):
        raise UserError(
            "This benchmark runs beside `datasets`. Install it with `uv sync --inexact --group bench`."
        )
    with tempfile.TemporaryDirectory(prefix="omnigrpo-bench-") as scratch:
        small, large = (
            Recipe.model_validate({"model": {"source": model}, "data": {"source": f"{scratch}/{name}"}})
            for name in ("small", "large")
        )
        with ProcessPoolExecutor(workers, _FORK) as pool:
            write_workload(Path(small.data.source), images, bounded_map(pool.submit, 4 * workers))
            write_workload(Path(large.data.source), images * scale, bounded_map(pool.submit, 4 * workers))
        import_module("datasets")
        make_length_filter(small).measure("<image>", [(480, 320)])
        out = Path(scratch, "out")
        ours = _measure(_ours, small, out, workers)
        peer = _measure(functools.partial(_datasets_map, remember=False), small, out, workers)
        tuned_peer = _measure(functools.partial(_datasets_map, remember=True), small, out, workers)
        scaled = _measure(_ours, large, out, workers)
    if not ours["counts"] == peer["counts"] == tuned_peer["counts"]:
        raise RuntimeError(f"The two sides kept different rows: {ours['counts']} and {peer['counts']}")
    return {
        "rows": images * QUESTIONS_PER_IMAGE,
        "workers": workers,
        "ours": ours,
        "datasets_map": peer,
        "datasets_map_with_image_cache": tuned_peer,
        "speedup": peer["seconds"] / ours["seconds"],
        "scale": scale,
        "ours_at_scale": scaled,
        "time_ratio_at_scale": scaled["seconds"] / ours["seconds"],
    }


def _measure(route: Route, recipe: Recipe, out: Path, workers: int) -> dict[str, Any]:
    """Time one route in a new process, so that the peak memory is that route's alone."""
    with ProcessPoolExecutor(1, _FORK) as pool:
        result = pool.submit(_timed, route, recipe, out, workers).result()
    shutil.rmtree(out)
    return result


def _timed(route: Route, recipe: Recipe, out: Path, workers: int) -> dict[str, Any]:
    start = time.perf_counter()
    counts = route(recipe, out, workers)
    seconds = time.perf_counter() - start
    return {
        "counts": list(counts),
        "seconds": seconds,
        "cpu_seconds": sum(os.times()[:4]),
        "rows_per_s": sum(counts) / seconds,
        "driver_peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "worker_peak_mib": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024,
    }


def _ours(recipe: Recipe, out: Path, workers: int) -> Counts:
    with ProcessPoolExecutor(workers, _FORK) as pool:
        summary = prepare(recipe, out, bounded_map(pool.submit, workers + 1))
    return summary.train_rows, summary.kept - summary.train_rows


def _datasets_map(recipe: Recipe, out: Path, workers: int, remember: bool) -> Counts:
    """Prepare with `datasets.map`. It keeps paths and stores no images, which is less work than ours."""
    import datasets

    datasets.disable_progress_bars()
    folder, limits = Path(recipe.data.source), recipe.data.limits
    measure, asked = make_length_filter(recipe).measure, instruction(recipe.rewards)

    def inspect(name: str) -> tuple[str, tuple[int, int]]:
        path = (folder / IMAGES / name).resolve()
        assert path.is_relative_to(folder.resolve()) and path.stat().st_size <= limits.image_mib * 2**20
        data = path.read_bytes()
        assert pixel_count(data) <= limits.megapixels * 1e6
        image = decode_image(data)
        return content_key(image), image.size

    def check(batch: dict[str, list[str]]) -> dict[str, list[Any]]:
        found = list(map(functools.cache(inspect) if remember else inspect, batch["image_filename"]))
        questions = [f"{place_images(question, [None])[0]}\n{asked}" for question in batch["question"]]
        return {
            "question": questions,
            "tokens": [measure(text, [size]) for text, (_, size) in zip(questions, found, strict=True)],
            "held_out": [draw(key) < recipe.data.held_out_share for key, _ in found],
        }

    columns = ("image_filename", "question", "answer")
    questions = json.loads((folder / QUESTIONS).read_bytes())["questions"]
    rows = datasets.Dataset.from_dict({column: [row[column] for row in questions] for column in columns})
    rows = rows.map(check, batched=True, num_proc=workers, new_fingerprint="checked")
    out.mkdir()
    rows.to_parquet(out / "rows.parquet")
    held_out = sum(rows["held_out"])
    return len(rows) - held_out, held_out
