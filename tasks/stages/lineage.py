"""Finds and stores lineages: inside a published model, and under OMNIGRPO_HOME for any other."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from omnigrpo.core.checkpoints.source import ModelSource, resolve_model
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.promotion.lineage import DamagedLineageError, Lineage, TrainingRun
from omnigrpo.core.publishing.bundle import LINEAGE
from omnigrpo.core.publishing.prompting import trained_prompting
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.results.manifest import digest
from omnigrpo.core.results.slot import Result
from omnigrpo.infra.host.home import home
from omnigrpo.tasks.stages.inputs import Inputs, manifest_in
from omnigrpo.tasks.stages.keys import sft_job, train_job

logger = logging.getLogger(__name__)


def lineage_of(model: ModelSource) -> Lineage:
    folder = lineage_folder(model)
    return Lineage.load(folder) if folder else Lineage(model.name)


def trained_as(model: ModelSource) -> ModelSettings | None:
    """Return the settings under which omnigrpo last trained this model, if it did."""
    prompting = trained_prompting(lineage_of(model))
    return prompting.model if prompting else None


def lineage_folder(model: ModelSource) -> Path | None:
    """Return the folder of a model's lineage, or None if omnigrpo is not known to have trained it."""
    folder = Path(model.settings.source)
    if not folder.is_dir():
        return None
    names = []
    if manifest := manifest_in(folder):  # a checkpoint that training left, or its export
        names += [manifest.content, manifest.inputs.get("checkpoint")]
    if folder.parent.name == "checkpoints":  # an intermediate checkpoint
        names.append(folder.parent.parent.name)
    places = [folder / LINEAGE, *(_record(name) for name in names if name)]
    return next((place for place in places if place.is_dir()), None)


def record_training(inputs: Inputs, results: Mapping[str, Result]) -> Path:
    """Store a trained model's lineage and return its folder. It is rewritten only if it is damaged.

    The model is GRPO's if `results` has the train stage, and else the warm-up's.
    """
    before, settings = lineage_of(inputs.model), inputs.recipe.train
    if trained := results.get("train"):
        job, rewards = train_job(inputs), inputs.reward_sources
        first_row, next_row = settings.first_row, trained.summary["next_row"]
    else:  # a warm-up calls no reward, and uses up none of GRPO's rows
        trained, job, rewards = results["sft"], sft_job(inputs), {}
        first_row = next_row = before.next_row
    record = _record(trained.manifest.content)
    run = TrainingRun(
        started_from=inputs.model.identity,
        data=digest(inputs.data["data"]),
        seed=settings.seed,
        first_row=first_row,
        next_row=next_row,
        reward_code=rewards,
        system=PreparedData(results["prepare"].folder).summary.system,
        results={
            stage: {"key": it.manifest.key, "content": it.manifest.content, "inputs": it.manifest.inputs}
            for stage, it in results.items()
        },
    )
    lineage = before.after(run, results["prepare"].folder)
    if record.is_dir():
        if _is_intact(record, lineage):
            return record
        logger.warning("The stored lineage %s is damaged. Writing it again.", record)
        shutil.rmtree(record)
    record.parent.mkdir(parents=True, exist_ok=True)
    # `omnigrpo export` finds a final checkpoint by its identity, and others by their training's folder.
    identity = resolve_model(ModelSettings(source=str(trained.folder))).identity
    for name in (identity, *([job.history.name] if job.history else [])):
        with contextlib.suppress(FileExistsError):
            _record(name).symlink_to(record.name)
    with tempfile.TemporaryDirectory(prefix=".", dir=record.parent) as staging:
        lineage.save(built := Path(staging, LINEAGE))
        try:
            built.rename(record)
        except OSError:
            if not record.is_dir():  # else another run of the same training was first
                raise
    return record


def _is_intact(record: Path, expected: Lineage) -> bool:
    try:
        stored = Lineage.load(record)
    except DamagedLineageError:
        return False
    # The first release kept no checksum of the images. Other data may also have led to the same weights.
    stored_data, expected_data = (
        [run.results.get("prepare", {}).get("key") for run in it.runs] for it in (stored, expected)
    )
    return stored_data != expected_data or stored.seen == expected.seen


def _record(name: str) -> Path:
    return home() / "lineage" / name
