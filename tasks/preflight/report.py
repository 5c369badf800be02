"""Formats the reports of `plan` and `doctor`, as JSON values and as text."""

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from omnigrpo.core.families.family import Family
from omnigrpo.core.planning.engines import engine_memory
from omnigrpo.core.planning.memory import Phase, in_tensors, total
from omnigrpo.core.planning.parameters import whole_model
from omnigrpo.core.planning.placement import draw
from omnigrpo.core.planning.workload import fullest_row, usual_workload
from omnigrpo.core.recipes.changes import as_flags
from omnigrpo.infra.jobs.specs import Check
from omnigrpo.tasks.preflight.review import Review

WIDTH = 100


def as_values(review: Review) -> dict[str, Any]:
    found, cluster = review.found, review.recipe.cluster
    return {
        "ok": not found.problems,
        "problems": found.problems,
        "missing_here": found.missing_here,
        "warnings": found.warnings,
        "notes": review.notes,
        "preset": review.preset,
        "suggestion": review.suggestion,
        "lora_suggestion": review.lora_suggestion,
        "engine": review.recipe.generation.chosen_engine,
        "evaluation_engine": review.recipe.for_evaluation().generation.chosen_engine,
        "gpus": cluster.nodes * cluster.gpus_per_node,
        "memory_gib_per_gpu": _peak(review, in_tensors),
        "needed_gib_per_gpu": _peak(review, total),
        "gpu_gib": review.gpu_gib,
        "phases": {name: _with_total(phase) for name, phase in review.phases.items()},
        "host_memory_gib": round(max(review.host_gib.values(), default=0), 1),
        "disk_gib": _with_total(review.disk_gib) | {"download": round(review.download_gib, 2)},
        "nodes": review.nodes,
        **_time_and_data(review),
    }


def as_text(review: Review) -> str:
    found = review.found
    hardware = review.recipe.cluster.gpu or "this machine"
    preset = [f"For {hardware}: {as_flags(review.preset)}"] if review.preset else []
    sections = [[_headline(review), *preset, *_warm_up(review)], draw(review.nodes)]
    if found.model:
        sections += [list(_gpu_memory(review, found.model)), list(_storage(review)), list(_duration(review))]
    ok = "The recipe is valid" + (", but this machine lacks what it needs." if found.missing_here else ".")
    sections += [
        _listed("Notes:", review.notes),
        _listed("Warnings:", found.warnings),
        _listed("Missing on this machine, so a run from here would be refused:", found.missing_here),
        _listed("Problems:", found.problems),
        review.fixes,
        [] if found.problems else [ok],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def doctor_report(checks: Sequence[Check], missing: Sequence[str]) -> tuple[dict[str, Any], str]:
    """Return `doctor`'s values and text. `missing` lists what only a real run needs, such as the hub."""
    problems = [str(check) for check in checks if check.status == "failed"]
    warnings = [str(check) for check in checks if check.status == "warning"]
    warnings += [text for text in missing if text not in {check.detail for check in checks}]
    values = {"ok": not problems, "problems": problems, "warnings": warnings}
    lines = [
        f"{check.status:<8}{check.step:<16}{f'{check.node}: ' if check.node else ''}"
        + (check.detail if check.status == "ok" else "see below")
        for check in checks
    ]
    sections = [lines, _listed("Warnings:", warnings), _listed("Problems:", problems)]
    text = "\n\n".join(
        "\n".join(section) for section in [*sections, [] if problems else ["Every step passed."]] if section
    )
    return values | {"checks": [check.model_dump() for check in checks]}, text


def _listed(title: str, messages: Sequence[str]) -> list[str]:
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    lines = [
        textwrap.fill(text, WIDTH, initial_indent="  - ", subsequent_indent="    ", **options)
        for text in messages
    ]
    return [title, *lines] if lines else []


def _peak(review: Review, measure: Callable[[Phase], float]) -> float | None:
    """Return the peak GiB on a GPU, or None if a problem leaves no layout to estimate."""
    if not review.recipe.cluster.gpus_per_node:
        return 0
    return max((round(measure(phase), 1) for phase in review.phases.values()), default=None)


def _headline(review: Review) -> str:
    cluster, model = review.recipe.cluster, review.found.model
    gpus = cluster.nodes * cluster.gpus_per_node
    devices = f"{cluster.nodes} x {cluster.gpus_per_node} {cluster.gpu or 'GPU'}" if gpus else "CPUs"
    subject = f"{model.name}, {_count(whole_model(model))} parameters, " if model else ""
    engine, scorer = (it.generation.chosen_engine for it in (review.recipe, review.recipe.for_evaluation()))
    means = f"{cluster.runtime} runtime, {engine} engine" + f", scored by {scorer}" * (scorer != engine)
    return f"{review.recipe.name}: {subject}on {devices} ({means})"


def _warm_up(review: Review) -> Iterator[str]:
    if "sft" in review.host_gib:
        train = review.recipe.for_sft().train
        steps = f"{train.steps} steps of {train.prompts_per_step} rows"
        yield f"A supervised warm-up of {steps}, at a learning rate of {train.optimizer.lr:g}, comes first."


def _gpu_memory(review: Review, model: Family) -> Iterator[str]:
    if not review.phases:
        return
    recipe, gpu_gib = review.recipe, review.gpu_gib
    yield f"GiB on the fullest GPU{f', of {gpu_gib:.0f}' if gpu_gib else ''} (estimated):"
    for name, phase in review.phases.items():
        yield f"  {name:<10}{total(phase):6.1f}  {_parts(phase)}"
    workload = usual_workload(recipe, model)
    row = fullest_row(recipe, workload)
    yield (
        f"  For rows of {row.tokens} tokens, from prompts of {workload.prompt_tokens} "
        f"({workload.image_tokens} of them image tokens) and completions of {workload.completion_tokens}."
    )
    if gpu_gib:
        cached = engine_memory(recipe, model, gpu_gib).sequences
        yield f"  The engine's KV cache there holds about {cached} sequences."


def _storage(review: Review) -> Iterator[str]:
    if review.host_gib:
        most = max(review.host_gib.values())
        yield f"Host memory {most:8.1f} GiB a node  {_parts(review.host_gib)}".rstrip()
    if review.disk_gib:
        yield f"Peak disk   {total(review.disk_gib):8.1f} GiB + data  {_parts(review.disk_gib)}".rstrip()
    if review.download_gib:
        yield f"Download    {review.download_gib:8.1f} GiB, in the hub's cache"


def _time_and_data(review: Review) -> dict[str, Any]:
    train, cluster, duration = review.recipe.train, review.recipe.cluster, review.duration
    seconds, total_rows = (duration.step_seconds, duration.train_rows) if duration else (None, None)
    hours = None if seconds is None else seconds * train.steps / 3600
    gpus, rows = cluster.nodes * cluster.gpus_per_node, train.steps * train.prompts_per_step
    return {
        "step_seconds": seconds and round(seconds, 2),
        "hours": hours and round(hours, 4),
        "gpu_hours": (hours and round(hours * gpus, 4)) if gpus else 0,
        "rows_seen": rows,
        "train_rows": total_rows,
        "epochs": round(rows / total_rows, 4) if total_rows else None,
    }


def _duration(review: Review) -> Iterator[str]:
    if not (duration := review.duration):
        return
    values, train = _time_and_data(review), review.recipe.train
    if (seconds := duration.step_seconds) is not None:
        hours, gpu_hours = values["hours"], values["gpu_hours"]
        whole = f"{hours:.1f} h" if hours >= 1 else f"{max(hours * 60, 1):.0f} min"
        cost = f", or {gpu_hours:,.1f} GPU hours" if gpu_hours else ""
        yield f"Training takes about {seconds:,.1f} s a step: {whole} for {train.steps} steps{cost}."
        tokens = duration.lengths.completion
        yield f"  Estimated from {duration.basis}, for completions that average {tokens:.0f} tokens."
    seen = f"It trains on {values['rows_seen']:,} rows"
    if epochs := values["epochs"]:
        share = f"{100 * epochs:.3g}% of" if epochs <= 1 else f"{epochs:.1f} times"
        seen += f", which is {share} the data's {duration.train_rows:,} or so"
    yield (
        seen
        + "."
        + f" Dynamic sampling may draw {train.sampling_rounds} times as many." * (train.sampling_rounds > 1)
    )


def _parts(sizes: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {size:.1f}" for name, size in sizes.items() if size >= 0.05)


def _with_total(sizes: Mapping[str, float]) -> dict[str, float]:
    return {name: round(size, 2) for name, size in {"total": sum(sizes.values()), **sizes}.items()}


def _count(parameters: float) -> str:
    return f"{parameters / 1e9:.1f} B" if parameters >= 1e9 else f"{parameters / 1e6:.1f} M"
