"""Measures each form of optimizer state's memory and loss curve, and what offloading frees."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt

from omnigrpo.core.benchmarks.measuring import GpuMemory, device_name, release_memory, seconds_of, summarise
from omnigrpo.core.benchmarks.subject import GroupSize, build_trainer, load_processor, plan_update
from omnigrpo.core.benchmarks.workload import make_groups
from omnigrpo.core.families.family import Family
from omnigrpo.core.groups import Group
from omnigrpo.core.hardware import GIB
from omnigrpo.core.training.packing import Update
from omnigrpo.core.training.trainer import Trainer


def run(
    model: str = "random:omni-slice",
    group_size: GroupSize = 8,
    tokens: PositiveInt = 128,
    steps: Annotated[int, Field(ge=2)] = 12,
    lr: PositiveFloat = 1e-6,
) -> dict[str, Any]:
    """Train each form on one batch repeatedly. `loss_gap` is the largest gap from fp32 state's losses."""
    processor = load_processor(model)
    groups = make_groups(processor, 2, group_size, tokens)
    forms: dict[str, dict[str, Any]] = {
        "fp32": {"optimizer": {"lr": lr}},
        "compact": {"optimizer": {"lr": lr, "state": "compact"}},
        "compact_on_host": {"optimizer": {"lr": lr, "state": "compact"}, "offload_optimizer": True},
    }
    results = {
        name: _train(processor.family, groups, steps, form, name == "compact") for name, form in forms.items()
    }
    for result in results.values():
        pairs = zip(result["losses"], results["fp32"]["losses"], strict=True)
        result["loss_gap"] = max(abs(loss - exact) for loss, exact in pairs)
    return {"device": device_name(), "model": model, **results}


def _train(
    family: Family, groups: Sequence[Group], steps: int, form: dict[str, Any], offloads: bool
) -> dict[str, Any]:
    release_memory()
    memory = GpuMemory()
    trainer = build_trainer(family, **form)
    update = plan_update(trainer, groups)
    result: dict[str, Any] = {"losses": [_loss(trainer, update)]}
    seconds = []
    for step in range(steps):
        trainer.forward_backward(update)
        seconds.append(seconds_of(lambda: trainer.optimizer.step(trainer.settings.optimizer.lr)))
        if offloads and step == steps // 2:  # midway, so that the losses show that everything came back
            _time_offload(trainer, memory)  # the first time also pins host memory
            result["colocated"] = _time_offload(trainer, memory)
        result["losses"].append(_loss(trainer, update))
    held = memory.now - memory.at_start
    parameters = sum(parameter.numel() for parameter in trainer.policy.parameters())
    return result | {
        "held_gib": held,
        "outside_torch_gib": memory.outside_torch,
        "bytes_per_parameter": held * GIB / parameters,
        "optimizer_step": summarise(seconds, warmup=1),
    }


def _loss(trainer: Trainer, update: Update) -> float:
    """Return minus the mean of advantage times logprob, because GRPO's own loss is zero on policy."""
    total = 0.0
    for row, logprobs in zip(update.rows, trainer.logprobs(update.rows), strict=True):
        assert logprobs is not None
        total -= (logprobs.cpu() * row.targets.loss_weights[row.targets.sequence_ids]).sum().item()
    return total / update.normaliser


def _time_offload(trainer: Trainer, memory: GpuMemory) -> dict[str, float]:
    offload = seconds_of(lambda: trainer.offload(weights=False))
    during_refit = memory.now - memory.at_start
    offload += seconds_of(lambda: trainer.offload(weights=True))
    return {
        "held_during_refit_gib": during_refit,
        "held_during_generation_gib": memory.now - memory.at_start,
        "offload_s": offload,
        "restore_s": seconds_of(trainer.restore),
    }
