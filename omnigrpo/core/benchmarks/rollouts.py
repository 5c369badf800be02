"""Times sampling of the ragged workload by the Megatron engine and by vLLM, with and without carry-over.

Each engine has a process of its own, the whole GPU, the same random weights, and the training loop's own
buffer. A step's rate is the tokens that it sampled over its time in the engine, with the prefills, and with
what a pause costs: the Megatron engine's cache goes to the host and back, and vLLM computes its again.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt

from omnigrpo.core.benchmarks.measuring import device_name, run_isolated, write_trace
from omnigrpo.core.benchmarks.ragged_workload import FILLING_STEPS, ragged_recipe, ragged_rows, stop_at_random
from omnigrpo.core.benchmarks.subject import GroupSize, check_model
from omnigrpo.core.checkpoints.random_models import random_tensors
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.devices import compute_device
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.registry import load_family
from omnigrpo.core.layers.moe.spec import MoeSpec
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.core.rollouts.buffer import BufferState, RolloutBuffer
from omnigrpo.core.rollouts.engines.megatron.graphs import graph_width
from omnigrpo.core.rollouts.engines.megatron.sizes import MOST_SEQUENCES
from omnigrpo.core.rollouts.engines.start import EngineRank, start_engine
from omnigrpo.core.rollouts.in_flight import RolloutSource
from omnigrpo.core.tracking import PhaseTimer

SIDES = {
    "bf16": {"generation.engine": "megatron"},
    "fp8": {"generation.engine": "megatron", "generation.precision": "fp8"},
    "vllm": {"generation.engine": "vllm"},
}
_WHOLE_GPU = 0.92  # vLLM's share holds its weights too; ours is bounded by what is free
_ENDLESS = 10**6


@dataclass(frozen=True)
class _Peer:
    prefix_cache: bool | None
    tuning: Path


def run(
    model: str = "random:omni-30b",
    sides: str = "bf16,fp8,vllm",
    prompts: PositiveInt = 32,
    group_size: GroupSize = 16,
    new_tokens: PositiveInt = 2048,
    max_staleness: NonNegativeInt = 4,
    steps: PositiveInt = 2,
    peer_prefix_cache: bool | None = None,
    traces: Path | None = None,
    peer_tuning: Path | None = None,
) -> dict[str, Any]:
    """`steps` are timed with carry-over, after two that fill the batch, unless `max_staleness` is 0.

    vLLM's expert kernel is tuned first. The folder `peer_tuning` keeps the result for another run.
    """
    check_model(model)
    if unknown := sorted({*sides.split(",")} - {*SIDES}):
        raise UserError(f"{unknown[0]!r} is not a side. Choose among {', '.join(SIDES)}.")
    overrides = ["train.lora=null", "train.router_replay=false", f"train.group_size={group_size}"]
    overrides += [f"train.steps={_ENDLESS}", f"generation.gpu_memory_fraction={_WHOLE_GPU}"]
    recipe, timed = ragged_recipe(model, prompts, new_tokens, overrides), {}
    for side in sides.split(","):
        trace = traces and traces / f"{side}.json"
        with TemporaryDirectory() as scratch:
            peer = _Peer(peer_prefix_cache, peer_tuning or Path(scratch))
            arguments = changed(recipe, SIDES[side]), max_staleness, steps, peer, trace
            timed[side], _ = run_isolated(_time_side, *arguments)
        print(f"{side}: {timed[side]}", file=sys.stderr, flush=True)
    return {"device": device_name(), "model": model, **timed, "speedups": _speedups(timed)}


def _speedups(timed: dict[str, dict[str, Any]]) -> dict[str, float]:
    rates = {
        f"{side} {mode}": own[mode]["tokens_per_s"]
        for side, own in timed.items()
        for mode in ("synchronous", "carried_over")
        if mode in own
    }
    pairs = [(f"bf16 {mode}", "vllm synchronous") for mode in ("synchronous", "carried_over")]
    pairs += [("bf16 carried_over", "vllm carried_over")]
    pairs += [(f"fp8 {mode}", f"bf16 {mode}") for mode in ("synchronous", "carried_over")]
    return {
        f"{one} over {other}": rates[one] / rates[other] for one, other in pairs if {one, other} <= {*rates}
    }


def _time_side(
    recipe: Recipe, max_staleness: int, steps: int, peer: _Peer, trace: Path | None
) -> dict[str, Any]:
    engine = _start(recipe, peer)
    family = engine.processor.family
    names = {tensor.name for tensor in family.model_tensors}
    engine.refit((it for it in random_tensors(family, device=str(compute_device())) if it[0] in names), 0)
    stop_at_random(engine.processor)
    with Grader(recipe.rewards, False) as grader:
        sample = partial(_sample, engine, grader)
        _warm_up(sample, recipe, recipe.train.prompts_per_step * (max_staleness + 1))
        result: dict[str, Any] = {"synchronous": _rate(sample(recipe, 1))}
        if max_staleness:
            carrying = changed(recipe, {"generation.max_staleness": max_staleness})
            result["carried_over"] = _rate(sample(carrying, FILLING_STEPS + steps)[FILLING_STEPS:])
        if trace:
            full = _brief(recipe, 2 * recipe.train.prompts_per_step, 32)
            result["kernel_seconds"] = write_trace(lambda: sample(full, 1), trace)
    return result


def _warm_up(sample: Callable[[Recipe, int], object], recipe: Recipe, groups: int) -> None:
    """Compile the kernels, and capture a graph for each size of batch, which vLLM did when it started."""
    size = recipe.train.group_size
    most = 1 if recipe.generation.engine == "vllm" else min(groups, MOST_SEQUENCES // size)
    for count in {graph_width(count * size): count for count in range(1, most + 1)}.values():
        sample(_brief(recipe, count, 3), 1)
    sample(_brief(recipe, recipe.train.prompts_per_step, 32), 1)


def _brief(recipe: Recipe, prompts: int, tokens: int) -> Recipe:
    tokens = min(recipe.generation.max_new_tokens, tokens)
    return changed(recipe, {"train.prompts_per_step": prompts, "generation.max_new_tokens": tokens})


def _start(recipe: Recipe, peer: _Peer) -> EngineRank:
    folder = resolve_model(recipe.model).metadata_folder()
    if recipe.generation.engine != "vllm":
        return start_engine(folder, recipe, load_weights=False)
    from omnigrpo.core.rollouts.engines.vllm.engine import VllmEngine
    from omnigrpo.core.rollouts.engines.vllm.expert_tuning import tune_experts

    for layer in (family := load_family(folder)).language.kinds:
        if isinstance(layer, MoeSpec) and torch.cuda.is_available():
            tune_experts(layer, peer.tuning)
    settings = recipe.model, changed(recipe.generation, {"colocated": False}), recipe.train.precision
    overrides: dict[str, Any] = {}
    if peer.prefix_cache is not None:
        overrides["enable_prefix_caching"] = peer.prefix_cache
    if peer.prefix_cache and not family.vllm_caches_prefixes:
        overrides["prefix_match_unit"] = 16  # or a hybrid's cache matches only blocks of thousands
    return VllmEngine(folder, *settings, False, overrides=overrides)


def _sample(engine: EngineRank, grader: Grader, recipe: Recipe, steps: int) -> list[dict[str, float]]:
    rows = ragged_rows(recipe.train.prompts_per_step * (steps + recipe.generation.max_staleness + 1))
    source, history = RolloutSource(recipe, rows, {}, engine.processor, grader), []
    with closing(RolloutBuffer(engine, source, BufferState())) as buffer:
        for step in range(1, steps + 1):
            engine.finish_refit(step - 1)
            with buffer.take(step, timer := PhaseTimer()) as batch:
                history.append(batch.metrics | timer.metrics())
            print(f"step {step}: {history[-1]}", file=sys.stderr, flush=True)
    return history


def _rate(history: Sequence[dict[str, float]]) -> dict[str, float]:
    tokens, seconds = (sum(it[name] for it in history) for name in ("sampled_tokens", "seconds/generate"))
    lengths = {name: history[-1][name] for name in ("prompt_length", "completion_length")}
    return {"tokens_per_s": tokens / seconds, "tokens": tokens, "seconds": seconds, **lengths}
