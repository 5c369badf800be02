"""Tunes vLLM's expert kernel for one layer's shape on this GPU, so that a benchmark meets it at its best."""

import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

import torch

from omnigrpo.core.layers.moe.spec import MoeSpec
from omnigrpo.core.rollouts.engines.vllm.options import import_vllm

type Tiles = dict[str, int]

BATCHES = (8, 32, 64, 128, 256, 384, 512, 768, 1024, 4096, 16384)  # tokens; vLLM takes the nearest
_ACTIVATIONS = {"squared_relu": "relu2_no_mul", "swiglu": "silu", "clamped_swiglu": "swigluoai"}
# Columns, depth, warps and stages of a tile.
_SHAPES = (
    (64, 128, 4, 4),
    (128, 64, 4, 4),
    (128, 128, 4, 3),
    (128, 128, 8, 4),
    (256, 64, 8, 4),
    (64, 256, 4, 3),
)


def tune_experts(layer: MoeSpec, folder: Path, timer: Callable[[int, Tiles], float] | None = None) -> None:
    """Find the fastest tiles, unless `folder` has them. Call it before this process starts an engine."""
    import_vllm()
    from vllm.model_executor.layers.fused_moe.fused_moe import get_config_file_name

    os.environ["VLLM_TUNED_CONFIG_FOLDER"] = os.fspath(folder)
    if (file := folder / get_config_file_name(layer.experts, layer.width, None)).exists():
        return
    timer = timer or _kernel_timer(layer)
    fastest = {batch: min(candidates(layer, batch), key=partial(timer, batch)) for batch in BATCHES}
    folder.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(fastest))
    del timer
    torch.cuda.empty_cache()  # vLLM sizes its cache by the memory that is free


def candidates(layer: MoeSpec, batch: int) -> Iterator[Tiles]:
    """Yield vLLM's default, what its makers chose for this shape on other GPUs, and a grid around those."""
    from vllm.model_executor.layers.fused_moe import fused_moe

    yield fused_moe.get_default_config(batch, layer.experts, layer.width, layer.hidden, layer.top_k, None)
    shipped = Path(fused_moe.__file__).with_name("configs")
    for file in sorted(shipped.glob(f"E={layer.experts},N={layer.width},*.json")):
        by_batch = {int(key): tiles for key, tiles in json.loads(file.read_text()).items() if key.isdigit()}
        yield by_batch[min(by_batch, key=lambda other: abs(other - batch))]
    usual = batch * layer.top_k / layer.experts  # an expert's tokens
    rows = [it for it in (16, 32, 64, 128) if min(usual, 64) <= it <= max(4 * usual, 16)]
    for block, (columns, depth, warps, stages) in product(rows, _SHAPES):
        sizes = {"BLOCK_SIZE_M": block, "BLOCK_SIZE_N": columns, "BLOCK_SIZE_K": depth}
        yield sizes | {"GROUP_SIZE_M": 16 if usual > block else 1, "num_warps": warps, "num_stages": stages}


def _kernel_timer(layer: MoeSpec) -> Callable[[int, Tiles], float]:
    from triton import OutOfResources
    from triton.testing import do_bench_cudagraph
    from vllm.model_executor.layers.fused_moe import override_config
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    activation = MoEActivation(_ACTIVATIONS[layer.activation])
    up = random(layer.experts, (1 + activation.is_gated) * layer.width, layer.hidden) / layer.hidden**0.5
    down = random(layer.experts, layer.hidden, layer.width) / layer.width**0.5
    tokens = random(max(BATCHES), layer.hidden)
    weights, chosen = torch.rand(len(tokens), layer.experts, device="cuda").topk(layer.top_k)
    chosen = chosen.int()

    def milliseconds(batch: int, tiles: Tiles) -> float:
        arguments = tokens[:batch], up, down, weights[:batch], chosen[:batch], activation
        # The error is caught inside `override_config`, which would restore nothing after one.
        with override_config(tiles), suppress(OutOfResources):
            return do_bench_cudagraph(partial(fused_experts, *arguments), rep=2)
        return math.inf

    return milliseconds
