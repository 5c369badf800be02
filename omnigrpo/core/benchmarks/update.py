"""Times the forward and backward passes of a GRPO update beside transformers', and our optimizer step."""

import re
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from omnigrpo.core.benchmarks.measuring import (
    GpuMemory,
    device_name,
    release_memory,
    seconds_of,
    summarise,
    write_trace,
)
from omnigrpo.core.benchmarks.peer_kernels import fast_kernels
from omnigrpo.core.benchmarks.subject import GroupSize, build_trainer, load_processor, plan_update
from omnigrpo.core.benchmarks.transformers_peer import TransformersPeer
from omnigrpo.core.benchmarks.workload import make_groups
from omnigrpo.core.devices import compute_device
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.groups import Group
from omnigrpo.core.recipes.train import LowPrecision, OptimizerState
from omnigrpo.core.training.metrics import utilisation
from omnigrpo.core.training.objectives import Sample
from omnigrpo.core.training.packing import GroupChunk

_CASE = re.compile(r"([1-9]\d*)((?:-(?:unshared|ragged|recompute))*)")


@dataclass(frozen=True)
class _Case:
    groups: Sequence[Group]
    share_prompts: bool
    recompute: bool
    warmup: int
    steps: int


def run(
    model: str = "random:omni-slice",
    cases: str = "1024",
    groups: PositiveInt = 8,
    group_size: GroupSize = 16,
    row_tokens: PositiveInt = 18432,
    unshared_row_tokens: PositiveInt = 12288,
    optimizer_state: OptimizerState = "compact",
    warmup: PositiveInt = 1,
    steps: PositiveInt = 3,
    peer: bool = True,
    traces: Path | None = None,
    precision: LowPrecision | None = None,
    emulate: bool = False,
    peer_attention: str | None = None,
) -> dict[str, Any]:
    """Time each comma-separated case: a completion length, then any of -unshared, -ragged and -recompute.

    `speedup` is the smallest of all cases. `traces` is a folder for a profiler trace of each.
    With `precision`, each case is also timed in that precision, and that `speedup` is over our bf16.
    `peer_attention` is an `attn_implementation` of transformers, such as `flex_attention`.
    """
    variants = {name: _parse_case(name) for name in cases.split(",")}
    processor = load_processor(model)
    workloads = {
        name: _Case(
            make_groups(processor, groups, group_size, tokens, "ragged" in flags),
            share_prompts="unshared" not in flags,
            recompute="recompute" in flags,
            warmup=warmup,
            steps=steps,
        )
        for name, (tokens, flags) in variants.items()
    }
    peers = _time_peer(processor.family, workloads, peer_attention) if peer else {}
    results = {}
    for name, case in workloads.items():
        settings = {
            "share_prompts": case.share_prompts,
            "recompute": case.recompute,
            "optimizer": {"state": optimizer_state},
        }
        ours = settings | {"row_tokens": row_tokens if case.share_prompts else unshared_row_tokens}
        results[name] = _time_ours(processor.family, case, ours, traces and traces / f"{name}.json")
        if precision:
            ours |= {"precision": precision, "emulate_precision": emulate}
            low = _time_ours(processor.family, case, ours, traces and traces / f"{name}-{precision}.json")
            results[name][precision] = low | {"speedup": low["tokens_per_s"] / results[name]["tokens_per_s"]}
        if peer:
            results[name] |= _beside_peer(processor.family, case, settings, results[name], peers[name])
    summary = {"speedup": min(result["speedup"] for result in results.values())} if peer else {}
    return {"device": device_name(), "model": model, **summary, "cases": results}


def _parse_case(name: str) -> tuple[int, list[str]]:
    if not (match := _CASE.fullmatch(name)):
        raise UserError(f"{name!r} is not a case. Write them like 256,1024-unshared,7800-ragged-recompute.")
    return int(match[1]), match[2].split("-")


def _time_ours(family: Family, case: _Case, settings: dict[str, Any], trace: Path | None) -> dict[str, Any]:
    trainer = build_trainer(family, **settings)
    memory = GpuMemory()
    packing, passes, optimizer = [], [], []
    for _ in range(case.warmup + case.steps):
        start = time.perf_counter()
        # Pack anew each time: a row caches its kernels' metadata, and training never sees one twice.
        update = plan_update(trainer, case.groups)
        packing.append(time.perf_counter() - start)
        passes.append(seconds_of(lambda: trainer.forward_backward(update)))  # noqa: B023
        optimizer.append(seconds_of(lambda: trainer.optimizer.step(trainer.settings.optimizer.lr)))
    seconds = summarise(passes, case.warmup)
    result = {
        "forward_backward": seconds,
        "optimizer_step": summarise(optimizer, case.warmup),
        "packing": summarise(packing, case.warmup),
        "rows": len(update.rows),
        "needed_tflop": update.needed_flops / 1e12,
        "tokens_per_s": update.needed_tokens / seconds["median_s"],
        "mfu": utilisation(update.needed_flops, seconds["median_s"], trainer.settings),
        "peak_memory_gib": memory.peak,
        "activation_gib": memory.growth,
    }
    if trace:
        result["kernel_seconds"] = write_trace(lambda: trainer.forward_backward(update), trace)
    return result


def _time_peer(family: Family, cases: dict[str, _Case], attention: str | None) -> dict[str, dict[str, Any]]:
    results: dict[tuple[int, int, bool], dict[str, Any]] = {}
    release_memory()
    with fast_kernels(family, compute_device()):
        peer = TransformersPeer(family, compute_device(), attention=attention)
        for case in cases.values():
            if _peers_view(case) not in results:
                results[_peers_view(case)] = _time_peer_case(peer, case)
    return {name: results[_peers_view(case)] for name, case in cases.items()}


def _peers_view(case: _Case) -> tuple[int, int, bool]:
    """Return what distinguishes cases for the peer. It never shares prompts, so that flag is left out."""
    lengths = [len(completion.token_ids) for group in case.groups for completion in group.completions]
    return sum(lengths), max(lengths), case.recompute


def _time_peer_case(peer: TransformersPeer, case: _Case) -> dict[str, Any]:
    peer.set_recompute(case.recompute)
    trials = peer.try_micro_batches(case.groups)
    best = min(trials, key=lambda trial: trial.seconds_per_completion)
    batches = peer.batches(case.groups, best.micro_batch)
    # Warm-up takes one batch of each shape: a whole step of the peer's can take most of a minute.
    shapes = list({batch.labels.shape: batch for batch in batches}.values())
    seconds = [seconds_of(lambda: peer.forward_backward(shapes))]
    seconds += [seconds_of(lambda: peer.forward_backward(batches)) for _ in range(case.steps)]
    tried = {trial.micro_batch: trial.seconds_per_completion for trial in trials}
    return asdict(best) | {
        "forward_backward": summarise(seconds, warmup=1),
        "tried": tried,
        "held_gib": GpuMemory().now,
    }


def _beside_peer(
    family: Family, case: _Case, settings: dict[str, Any], ours: dict[str, Any], peer: dict[str, Any]
) -> dict[str, Any]:
    """Compare with the peer. Activation memory is measured on a row as long as the peer's micro-batch."""
    trainer = build_trainer(family, **settings)
    row = trainer.batch_builder.packer.row(_fill_row(case, peer["tokens"]))
    update = replace(plan_update(trainer, case.groups[:1]), rows=[row])
    memory = GpuMemory()
    trainer.forward_backward(update)
    return {
        "speedup": peer["forward_backward"]["median_s"] / ours["forward_backward"]["median_s"],
        "at_peers_tokens": {"tokens": len(row.token_ids), "activation_gib": memory.growth},
        "peer": peer,
    }


def _fill_row(case: _Case, tokens: int) -> list[GroupChunk]:
    """Take completions in order, until the row has at least this many tokens or none is left."""
    pieces: list[GroupChunk] = []
    for group in case.groups:
        for completion in group.completions:
            if sum(piece.length for piece in pieces) >= tokens:
                return pieces
            joins = case.share_prompts and pieces and pieces[-1].prompt is group.prompt
            earlier = pieces.pop().samples if joins else ()
            pieces.append(GroupChunk(group.prompt, (*earlier, Sample(completion))))
    return pieces
