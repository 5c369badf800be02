"""Writes docs/layouts.md: each maths recipe's layout on each GPU, beside Megatron-Bridge's."""

from collections import defaultdict
from collections.abc import Iterator

from omnigrpo.core.hardware import GPUS
from omnigrpo.core.recipes.loading import load_recipe

_INTRODUCTION = """# Layouts of the maths recipes

<!-- `make docs` generates this page from the recipes and the presets. -->

Each row is what [the presets](clusters.md#presets) make of a recipe for `cluster.gpu` and \
`train.precision`. Every row passes `omnigrpo plan`, and none has run.

The last column is from [Megatron-Bridge](https://github.com/NVIDIA-NeMo/Megatron-Bridge)'s performance \
recipes: the GPUs, TP/PP/VP/EP and the dispatcher. Those are pretraining benchmarks with balanced routing \
and no engine. Ours leave room for vLLM and for uneven routing, and have no virtual pipeline stages (VP).
"""
_HEAD = """
| GPU | Precision | GPUs | TP/PP/EP | vLLM's TP | Segment, in nodes | Dispatcher | Megatron-Bridge |
|---|---|---|---|---|---|---|---|"""
# By GPU, or by GPU and precision where that matters.
_UPSTREAM = {
    "qwen3-30b-a3b-math": {"H100": "16, 1/1/-/16"}
    | dict.fromkeys(("B200", "B300", "GB200", "GB300"), "8, 1/1/-/8"),
    "gpt-oss-120b-math": {
        "H100": "64, 1/4/-/8, alltoall",
        "B200": "64, 1/1/-/8, alltoall",
        "B300": "64, 1/1/-/8, hybridep",
        "GB200": "64, 1/1/-/64, hybridep",
        "GB200 bf16": "64, 1/1/-/64, alltoall",
        "GB300 bf16": "64, 1/1/-/64, alltoall",
        "GB300 mxfp8": "64, 1/1/-/16, hybridep",
    }
    | {f"{gpu} nvfp4": "" for gpu in GPUS},
    "qwen3-235b-a22b-math": {
        "H100": "256, 2/8/4/32, alltoall",
        "B200 bf16": "256, 1/8/4/8, alltoall",
        "B200 mxfp8": "256, 1/8/3/8, hybridep",
        "B200 nvfp4": "256, 1/8/-/8, alltoall",
        "B300": "256, 1/8/-/8, hybridep",
        "B300 mxfp8": "256, 1/8/3/8, hybridep",
        "GB200 bf16": "256, 1/8/-/8, hybridep",
        "GB200 mxfp8": "256, 1/8/3/32, hybridep",
        "GB200 nvfp4": "256, 1/8/-/32, hybridep",
        "GB300": "256, 1/4/-/32, hybridep",
        "GB300 mxfp8": "256, 1/4/12/32, hybridep",
    },
    "deepseek-v3-math": {
        "H100": "1,024, 2/8/4/64, hybridep",
        "B200 bf16": "256, 1/16/-/8, hybridep",
        **dict.fromkeys(("B200 mxfp8", "B200 nvfp4"), "256, 1/8/2/32, deepep"),
        "B300": "256, 1/8/2/8, hybridep",
        "GB200": "256, 1/4/4/64, hybridep",
        "GB300 bf16": "256, 1/4/4/64, hybridep",
        **dict.fromkeys(("GB300 mxfp8", "GB300 nvfp4"), "256, 1/2/8/32, hybridep"),
    },
}


def layout_table() -> str:
    sections = ("\n".join([f"## `{name}`", _HEAD, *_rows(name), ""]) for name in _UPSTREAM)
    return "\n".join([_INTRODUCTION, *sections])


def _rows(name: str) -> Iterator[str]:
    for gpu in GPUS.values():
        precisions = defaultdict(list)
        for precision in ("bf16", *gpu.formats):
            precisions[_cells(name, gpu.name, precision)].append(precision)
        for cells, alike in precisions.items():
            yield f"| {gpu.name} | {', '.join(alike)} | {cells} |"


def _cells(name: str, gpu: str, precision: str) -> str:
    recipe = load_recipe(name, [f"cluster.gpu={gpu}", f"train.precision={precision}"])
    parallel, theirs = recipe.train.parallel, _UPSTREAM[name]
    cells = (
        recipe.trainer_ranks,
        f"{parallel.tp}/{parallel.pp}/{parallel.ep}",
        recipe.generation.tp,
        recipe.cluster.segment_size or "",
        recipe.train.dispatcher,
        theirs.get(f"{gpu} {precision}", theirs.get(gpu, "")),
    )
    return " | ".join(map(str, cells))


if __name__ == "__main__":
    print(layout_table(), end="")
