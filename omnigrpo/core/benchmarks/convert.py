"""Measures the time and memory of converting and exporting a sharded Omni checkpoint of real widths."""

import tempfile
import time
from pathlib import Path
from typing import Any

from omnigrpo.core.benchmarks.measuring import run_isolated
from omnigrpo.core.checkpoints.convert import convert, differing_tensors, export
from omnigrpo.core.checkpoints.random_models import write_random_model
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.families.family import text_config
from omnigrpo.core.families.registry import RANDOM_PREFIX, random_config
from omnigrpo.core.hub.folder import HubWeights, weight_files
from omnigrpo.core.recipes.model import ModelSettings


def run(model: str = "random:omni-slice", experts: int = 40, scratch: Path | None = None) -> dict[str, Any]:
    """Measure one round trip. It needs three times the model's size in `scratch`: 26 GB by default."""
    config = random_config(model.removeprefix(RANDOM_PREFIX))
    text_config(config)["n_routed_experts"] = experts
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        source, converted, exported = (Path(name) / part for part in ("source", "converted", "exported"))
        files = weight_files(write_random_model(config, source))
        seconds, peak_gib = run_isolated(_round_trip, source, converted, exported)
        return {
            "checkpoint_gb": sum(file.stat().st_size for file in files) / 1e9,
            "shards": len(files),
            "peak_memory_gb": peak_gib * 2**30 / 1e9,
            "bit_exact": not differing_tensors(HubWeights(source), HubWeights(exported)),
        } | seconds


def _round_trip(source: Path, converted: Path, exported: Path) -> dict[str, float]:
    start = time.perf_counter()
    convert(resolve_model(ModelSettings(source=str(source))), converted)
    middle = time.perf_counter()
    export(converted, exported)
    return {"convert_s": middle - start, "export_s": time.perf_counter() - middle}
