"""Reviews a recipe before it runs: its inputs, its runtime, its layout, and its memory and disk."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from omnigrpo.core.data.source import HUB_ID
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.hardware import LARGEST_GPU, Gpu
from omnigrpo.core.planning import capabilities, conversion, memory, problems, storage
from omnigrpo.core.planning.engines import evaluation_problems, temperature_problems
from omnigrpo.core.planning.memory import Phases, gpu_phases, total
from omnigrpo.core.planning.placement import Device, devices_by_node, lay_out
from omnigrpo.core.planning.suggestions import suggest, suggest_lora
from omnigrpo.core.planning.workload import image_heavy_workload, usual_workload
from omnigrpo.core.recipes.changes import as_flags
from omnigrpo.core.recipes.demand import placement_problems
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.host.gpus import visible_gpus
from omnigrpo.infra.mlflow import reach
from omnigrpo.tasks.preflight import machine, sft, sources, task
from omnigrpo.tasks.preflight.duration import Duration, estimate_duration, save_warnings
from omnigrpo.tasks.preflight.findings import Findings, run_probes
from omnigrpo.tasks.preflight.machine import disk_shortage, trains
from omnigrpo.tasks.stages.inputs import with_runtime_engine

STAGES = ("convert", "prepare", "sft", "train", "export", "evaluate", "publish")
# A flow is refused only for what its own stages need.
FLOW_STAGES = {stage: (stage,) for stage in STAGES} | {
    "run": STAGES,
    "sft": ("convert", "prepare", "sft"),
    "train": ("convert", "prepare", "sft", "train"),
    "evaluate": ("prepare", "evaluate"),
    "monitor": ("prepare", "evaluate"),
}


@dataclass
class Review:
    recipe: Recipe
    found: Findings
    gpu: Gpu | None = None
    gpu_gib: float | None = None  # also known for a local GPU that the hardware table lacks
    preset: list[str] = field(default_factory=list)  # the overrides that `cluster.gpu` made
    notes: list[str] = field(default_factory=list)  # what follows from the precision and the experts' keys
    nodes: dict[str, list[Device]] = field(default_factory=dict)
    phases: Phases = field(default_factory=dict)
    host_gib: dict[str, float] = field(default_factory=dict)  # on the fullest node, by stage
    disk_gib: dict[str, float] = field(default_factory=dict)  # under OMNIGRPO_HOME, by stage
    download_gib: float = 0  # in the hub's cache
    suggestion: list[str] = field(default_factory=list)  # overrides under which it fits
    lora_suggestion: list[str] = field(default_factory=list)  # the same with LoRA, on no more GPUs
    duration: Duration | None = None

    @property
    def fixes(self) -> list[str]:
        found = {
            "It fits with": self.suggestion,
            "LoRA fits these GPUs, and learns differently": self.lora_suggestion,
        }
        return [f"{text}: {as_flags(overrides)}" for text, overrides in found.items() if overrides]

    def refuse(self, reasons: list[str]) -> None:
        if not reasons:
            return
        if len(reasons) == 1:
            raise UserError("\n".join(reasons + self.fixes))
        listed = [f"  - {reason}" for reason in reasons]
        raise UserError("\n".join([f"The recipe {self.recipe.name} cannot run:", *listed, *self.fixes]))


def require_runnable(recipe: Recipe, stages: Collection[str] = STAGES) -> Review:
    """Review a recipe with no time limit, and refuse it unless it can run from this machine now."""
    result = review(recipe, stages, seconds=None)
    result.refuse(result.found.problems + result.found.missing_here)
    return result


def review(recipe: Recipe, stages: Collection[str], seconds: float | None) -> Review:
    """Review a recipe for these stages. `seconds` limits the wait for the hub, buckets and the runtime."""
    recipe = with_runtime_engine(recipe)
    if "sft" in stages and not recipe.sft.steps:
        if "train" not in stages:
            return Review(recipe, Findings([sft.NO_STEPS]))
        stages = [stage for stage in stages if stage != "sft"]
    result = Review(recipe, _run_probes(recipe, stages, seconds), *machine.judged_gpu(recipe.cluster))
    found, model = result.found, result.found.model
    _review_hardware(result, stages)
    found.warnings += problems.rate_warnings(recipe) if trains(stages) else ()
    if model is None:
        found.problems += placement_problems(recipe) if trains(stages) else []
        return result
    if "prepare" in stages:
        found.problems += problems.context_problems(recipe, model)
    if "convert" in stages:
        result.host_gib["convert"] = conversion.conversion_memory(recipe, model)
    if "train" in stages:
        _review_training(result, model)
        if seconds is not None and result.nodes:  # a run has no use for it
            result.duration = estimate_duration(recipe, model, result.gpu)
            found.warnings += save_warnings(recipe, result.duration)
    if "sft" in stages:
        _review_warm_up(result, model)
    if "evaluate" in stages:
        _review_evaluation(result, model)
    _review_storage(result, model, stages, can_wait=seconds is None)
    return result


def _run_probes(recipe: Recipe, stages: Collection[str], seconds: float | None) -> Findings:
    probes = [machine.runtime_probe(recipe, stages), machine.rdma_probe(recipe.cluster, stages)]
    if {"convert", "prepare", "train"} & set(stages):
        probes.append(sources.model_probe(recipe.model, is_prompted="prepare" in stages))
    if "prepare" in stages:
        probes += sources.data_probes(recipe.data)
        probes.append(task.task_probe(recipe, grades=bool({"train", "evaluate"} & set(stages))))
    if "sft" in stages:
        probes.append(sft.targets_probe(recipe))
    if "publish" in stages:
        probes.append(sources.publish_probe(recipe))
    started = time.monotonic()
    found = run_probes([sources.secrets_probe()], seconds and seconds / 2)
    found.add(run_probes(probes, seconds and seconds - (time.monotonic() - started)))
    if {"train", "evaluate"} & set(stages):
        found.add(task.reward_findings(recipe, found.model))
    found.add(machine.storage_findings(recipe, stages))
    found.missing_here += reach.settings_problems()
    return found


def _review_hardware(result: Review, stages: Collection[str]) -> None:
    recipe, found = result.recipe, result.found
    if trains(stages):
        found.problems += capabilities.hardware_problems(recipe, result.gpu)
        found.warnings += capabilities.hardware_warnings(recipe, result.gpu)
        found.add(machine.dispatcher_findings(recipe))
    if {"train", "evaluate"} & set(stages):
        sampled = recipe if "train" in stages else recipe.for_evaluation()
        found.problems += capabilities.nvls_problems(sampled, result.gpu)
        found.problems += temperature_problems(recipe)


def _review_training(result: Review, model: Family) -> None:
    recipe, found = result.recipe, result.found
    found.problems += problems.training_problems(recipe, model)
    result.notes = [*capabilities.format_notes(recipe, model), *capabilities.routing_notes(recipe, model)]
    found.warnings += capabilities.rounding_warnings(recipe)
    out_of_reach = capabilities.link_problems(recipe, result.gpu)
    if too_large := [*out_of_reach, *problems.fit_problems(recipe, model, result.gpu_gib)]:
        found.problems += too_large
        result.suggestion = _suggestion(result, model)
        if not recipe.cluster.share_gpus:
            result.lora_suggestion = suggest_lora(recipe, model, result.gpu_gib, result.gpu)
    found.problems += _beyond_any_gpu(result, lambda gib: problems.fit_problems(recipe, model, gib))
    if placement_problems(recipe) or problems.layout_problems(recipe, model):
        return
    layout, workload = lay_out(recipe), usual_workload(recipe, model)
    result.nodes = devices_by_node(recipe, layout)
    result.host_gib["train"] = storage.host_memory(recipe, model, workload, layout)
    if not recipe.cluster.gpus_per_node:
        return
    result.phases = gpu_phases(recipe, model, workload, result.gpu_gib)
    heavy = total(gpu_phases(recipe, model, image_heavy_workload(recipe, model), result.gpu_gib)["train"])
    if recipe.cluster.share_gpus:
        result.phases = memory.summed_phases(recipe, result.phases, len(visible_gpus()) or 1)
    if not result.gpu_gib:
        found.warnings.append(
            f"GPU memory was judged only against the largest known GPU ({LARGEST_GPU.memory_gib} GiB). "
            "Set cluster.gpu or cluster.gpu_memory_gib."
        )
    if recipe.cluster.share_gpus:
        gpu_gib = result.gpu_gib or LARGEST_GPU.memory_gib
        found.problems += (too_full := list(memory.sharing_problems(result.phases, gpu_gib)))
        found.warnings += () if too_full else memory.sharing_warnings(result.phases, gpu_gib)
    elif result.gpu_gib and heavy > result.gpu_gib and not too_large:
        found.warnings.append(
            f"Rows of large images and short completions could take {heavy:.0f} GiB a GPU. If your data has "
            "those, set train.recompute, or lower train.row_tokens."
        )


def _review_warm_up(result: Review, model: Family) -> None:
    """Review the warm-up's trainer. Its rows hold more images than GRPO's, as each has one response."""
    recipe = result.recipe.for_sft()
    unplaceable = placement_problems(recipe) + problems.layout_problems(recipe, model)
    unreachable = capabilities.link_problems(recipe, result.gpu)
    result.found.add(Findings([*problems.training_problems(recipe, model), *unreachable, *unplaceable]))
    if unplaceable:
        return
    layout, usual = lay_out(recipe), usual_workload(recipe, model)
    workloads = [usual, replace(usual, completion_tokens=1)]  # worked responses, and bare answers
    result.nodes = result.nodes or devices_by_node(recipe, layout)
    result.host_gib["sft"] = max(storage.host_memory(recipe, model, it, layout) for it in workloads)
    if not recipe.cluster.gpus_per_node:
        return
    estimates = [gpu_phases(recipe, model, workload, result.gpu_gib) for workload in workloads]
    if shared := recipe.cluster.share_gpus:
        estimates = [memory.summed_phases(recipe, it, len(visible_gpus()) or 1) for it in estimates]
    fullest = max((phases[name] for phases in estimates for name in memory.TRAINER_PHASES), key=total)
    result.phases = {"sft": fullest} | result.phases
    gpu_gib = result.gpu_gib or LARGEST_GPU.memory_gib
    if (needed := (memory.in_tensors if shared else total)(fullest)) > gpu_gib:
        result.found.problems.append(
            f"The warm-up does not fit in GPU memory: it needs {needed:.1f} GiB, and a GPU has "
            f"{gpu_gib:.0f}. Spread the model over more GPUs, set train.recompute, or lower train.row_tokens."
        )


def _review_evaluation(result: Review, model: Family) -> None:
    too_large = evaluation_problems(result.recipe, model, result.gpu_gib)
    if too_large and not result.found.problems:
        result.suggestion = _suggestion(result, model)
    too_large += _beyond_any_gpu(result, lambda gib: evaluation_problems(result.recipe, model, gib))
    result.found.add(Findings(too_large))


def _beyond_any_gpu(result: Review, problems_at: Callable[[float | None], list[str]]) -> list[str]:
    """For GPUs of unknown size, return the memory problems that even the largest known would have."""
    if result.gpu_gib or not result.recipe.cluster.gpus_per_node:
        return []
    on_any = problems_at(None)
    note = f"That is on the largest known GPU, {LARGEST_GPU.name}, as the recipe names none."
    return [f"{text} {note}" for text in problems_at(LARGEST_GPU.memory_gib) if text not in on_any]


def _review_storage(result: Review, model: Family, stages: Collection[str], can_wait: bool) -> None:
    recipe, found = result.recipe, result.found
    result.disk_gib = storage.disk(recipe, model, stages)
    if "sft" in stages:  # it keeps saves and a result as training does
        result.disk_gib["sft"] = storage.disk(recipe.for_sft(), model, ["train"])["train"]
    if HUB_ID.fullmatch(recipe.model.source):
        result.download_gib = result.disk_gib.get("convert", 0)
    found.missing_here += machine.host_memory_shortage(recipe, result.host_gib)
    found.problems += machine.pod_memory_problems(recipe.cluster, result.host_gib)
    exact = can_wait and not (found.problems or found.missing_here)
    found.missing_here += disk_shortage(recipe, result.disk_gib, exact)


def _suggestion(result: Review, model: Family) -> list[str]:
    if result.recipe.cluster.share_gpus and not problems.layout_problems(result.recipe, model):
        return []  # the search assumes that each rank has a GPU of its own
    return suggest(result.recipe, model, result.gpu_gib, _has_a_cluster, result.gpu)


def _has_a_cluster(recipe: Recipe) -> bool:
    return not machine.cluster_problems(recipe.cluster)
