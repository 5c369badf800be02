"""The gate's tasks: they find the champion, refuse leaked held-out rows, and decide on a candidate."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from prefect import get_run_logger

from omnigrpo.core.errors import UserError
from omnigrpo.core.evaluation.compare import compare
from omnigrpo.core.evaluation.pages import comparison_page
from omnigrpo.core.evaluation.result import Evaluation
from omnigrpo.core.promotion.decision import Decision, decide, passes_where_graded
from omnigrpo.core.promotion.lineage import Lineage, describe_leaks
from omnigrpo.core.publishing.bundle import LINEAGE
from omnigrpo.core.publishing.location import copy_verified
from omnigrpo.core.recipes.section import keyed_values
from omnigrpo.core.results.manifest import DamagedManifestError, Manifest, digest
from omnigrpo.core.results.slot import Result
from omnigrpo.infra.host.home import home
from omnigrpo.infra.host.webhook import notify
from omnigrpo.infra.mlflow.champion import Version, apply_decision, registry_state
from omnigrpo.infra.mlflow.champion_history import keep_as_reference
from omnigrpo.infra.mlflow.model_uris import location
from omnigrpo.infra.mlflow.moves import follow_moves
from omnigrpo.infra.mlflow.registry import CONTENT_TAG, URI_TAG
from omnigrpo.infra.services.servers import servers
from omnigrpo.infra.storage.in_use_locks import hold
from omnigrpo.tasks.stages import keys
from omnigrpo.tasks.stages import tasks as stages
from omnigrpo.tasks.stages.inputs import Inputs, resolve_other_model
from omnigrpo.tasks.stages.keys import Weights
from omnigrpo.tasks.stages.lineage import lineage_of
from omnigrpo.tasks.stages.session import Session
from omnigrpo.tasks.stages.tasks import stage


@dataclass(frozen=True)
class Champion:
    version: int
    reference: str  # `models:/NAME/VERSION`, which stays true when the alias moves
    weights: str  # the identity of its weights
    lineage: Lineage

    @property
    def next_row(self) -> int:
        return self.lineage.next_row


def champion(name: str, publish_uri: str | None = None) -> Champion | None:
    """Return the champion, if any. A moved model is looked for under OMNIGRPO_HOME and `publish_uri`."""
    with servers("mlflow"):
        follow_moves(name, publish_uri)
        version = registry_state(name).champion
    if version is None:
        return None
    manifest = published_manifest(version)
    return Champion(version.number, version.reference, manifest.inputs["model"], _lineage(version, manifest))


def published_manifest(version: Version) -> Manifest:
    """Return a version's manifest, and refuse one whose model is not where it was published."""
    remedy = f"Choose another champion with `omnigrpo rollback {version.name} --to VERSION`."
    if URI_TAG not in version.tags:
        raise UserError(f"{version.reference} was not published by omnigrpo. {remedy}")
    try:
        manifest = location(version.tags[URI_TAG]).read_manifest()
    except DamagedManifestError:
        manifest = None
    if manifest is None or manifest.content != version.tags[CONTENT_TAG]:
        raise UserError(
            f"{version.reference} is no longer at {version.tags[URI_TAG]}, as seen from this machine. "
            f"Put it back. Or: {remedy}"
        )
    return manifest


def _lineage(version: Version, manifest: Manifest) -> Lineage:
    files = {name: checksum for name, checksum in manifest.files.items() if name.startswith(f"{LINEAGE}/")}
    if not files:
        return Lineage(version.reference)
    part = Manifest.of(LINEAGE, {}, {}, files)
    hold(folder := home() / "fetched" / part.content)
    return Lineage.load(
        copy_verified(part, location(version.tags[URI_TAG]).download, folder).folder / LINEAGE
    )


@dataclass(frozen=True)
class Candidate:
    version: int
    evaluation: Result
    lineage: Path
    health_problems: list[str]


@stage("check lineage")
def check_lineage(session: Session, inputs: Inputs) -> None:
    """Refuse to train if the starting model or the champion was trained on a held-out row."""
    prepared = keys.prepare_job(inputs).slot.folder
    lineages = {"the model to be trained": lineage_of(inputs.model).having_seen(prepared)}
    if current := champion(inputs.recipe.name, inputs.recipe.publish.uri):
        lineages[current.reference] = current.lineage
    refuse_leaks(session, inputs, lineages)


def refuse_leaks(session: Session, inputs: Inputs, lineages: Mapping[str, Lineage]) -> None:
    if found := find_leaks(session, inputs, lineages):
        raise UserError(
            f"{' '.join(found)} A score on them would mean nothing. Remove them from data.held_out, or "
            "restore data.held_out_share. The MLflow run lists them all, in gate/leaks.json."
        )


def find_leaks(session: Session, inputs: Inputs, lineages: Mapping[str, Lineage]) -> list[str]:
    prepared = keys.prepare_job(inputs).slot.folder
    found = {model: leaks for model, lineage in lineages.items() if (leaks := lineage.leaks(prepared))}
    if found:
        session.run.log_text(json.dumps(found, indent=1), "gate/leaks.json")
    return [describe_leaks(model, leaks) for model, leaks in found.items()]


def pass_gate(session: Session, inputs: Inputs, candidate: Candidate, baseline: Result) -> Decision:
    """Decide on the candidate, and compare again if the champion changes before the decision is stored."""
    while True:
        opponent = champion(inputs.recipe.name)
        theirs = _evaluation_of(opponent, session, inputs, baseline, candidate.evaluation)
        if decision := gate(session, inputs, candidate, opponent, theirs):
            return decision


@stage("gate")
def gate(
    session: Session, inputs: Inputs, candidate: Candidate, opponent: Champion | None, theirs: Result
) -> Decision | None:
    recipe, lineage = inputs.recipe, Lineage.load(candidate.lineage)
    comparison = compare(Evaluation.load(theirs.folder), Evaluation.load(candidate.evaluation.folder))
    against = opponent.version if opponent else None
    evaluations = [theirs.manifest.key, candidate.evaluation.manifest.key]
    settings = keyed_values(recipe.gate, "gate", recipe.gate.model_dump())
    trial = digest([*evaluations, against, settings, *candidate.health_problems])
    lineages = {"the candidate": lineage} | ({opponent.reference: opponent.lineage} if opponent else {})
    objections = [f"Its training was not healthy: {problem}" for problem in candidate.health_problems]
    objections += find_leaks(session, inputs, lineages)
    proposed = decide(comparison, recipe.gate, candidate.version, against, trial)
    if proposed.promoted and not passes_where_graded(comparison, recipe.gate):
        objections.append(
            "It passes only with the rows on which a reward timed out or crashed for its opponent. "
            f"Fix the reward, and remove {theirs.folder} so that the opponent is scored again."
        )
    proposed = proposed.overruled(objections)
    # Store the scores before the alias moves, so that no failure leaves a champion without them.
    if proposed.promoted or candidate.version == against:
        keep_as_reference(session.run, recipe.name, candidate.version, candidate.evaluation)
    decision = apply_decision(recipe.name, proposed, {run.started_from for run in lineage.runs})
    if decision is None:
        get_run_logger().info("The champion changed meanwhile. Comparing with the new one.")
        return None
    if decision.against == against:
        theirs_is = opponent.reference if opponent else inputs.portable.model.source
        names = theirs_is, f"models:/{recipe.name}/{candidate.version}"
        session.run.log_text(
            comparison_page(comparison, stages.held_out(inputs), names), "gate/comparison.html"
        )
    _record(session, decision)
    if decision.promoted and not decision.repeated:
        _announce(session, recipe.name, decision)
    return decision


def champion_weights(inputs: Inputs, current: Champion) -> Weights:
    return Weights.of_source(resolve_other_model(inputs.recipe, current.reference))


def _evaluation_of(opponent: Champion | None, session: Session, inputs: Inputs, *known: Result) -> Result:
    """Return the champion's evaluation. With no champion it is the first of `known`, the base model's."""
    if opponent is None:
        return known[0]
    for result in known:
        if result.manifest.inputs["model"] == opponent.weights:
            return result
    weights = Weights(opponent.reference, opponent.weights)
    if not stages.is_stored(keys.evaluate_job(inputs, weights)):  # only a new evaluation needs the files
        weights = champion_weights(inputs, opponent)
    return stages.evaluate(session, inputs, weights, "champion")


def _record(session: Session, decision: Decision) -> None:
    reasons = " ".join(decision.reasons)
    get_run_logger().info("%s. %s", "Promoted" if decision.promoted else "Not promoted", reasons)
    session.run.set_tag("gate.promoted", str(decision.promoted).lower())
    session.run.set_tag("gate.reasons", reasons[:5000])
    session.run.log_metrics({0: decision.metrics()}, "gate/")
    session.run.log_text(decision.model_dump_json(indent=1), "gate/decision.json")


def _announce(session: Session, name: str, decision: Decision) -> None:
    text = f"{name}: version {decision.version} is the champion. {' '.join(decision.reasons)}"
    notify("promotion", text, model=name, mlflow_url=session.run.url, decision=decision.model_dump())
