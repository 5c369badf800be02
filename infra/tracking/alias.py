"""The `champion` alias: reading it, moving it on a decision, and moving it back."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from datetime import UTC, datetime

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from omnigrpo.core.errors import UserError
from omnigrpo.core.promotion.decision import Decision
from omnigrpo.infra.tracking.client import mlflow_client, refusing_errors
from omnigrpo.infra.tracking.registry import outlasting_outages
from omnigrpo.infra.tracking.registry_lock import exclusively
from omnigrpo.infra.tracking.standing import DECISION_TAG, PROMOTED_TAG, ROLLED_BACK_TAG, Standing, Version

ALIAS = "champion"
_LONGEST_TAG = 5000
_NO_SUCH_ALIAS = "omnigrpo-permission-check"


@outlasting_outages
def standing(name: str) -> Standing:
    return _standing(mlflow_client(), name)


@outlasting_outages
def settle(name: str, decision: Decision, ancestors: Collection[str]) -> Decision | None:
    """Record the decision, and act on it. None if it is void, because the champion has changed since."""
    client = mlflow_client()
    with exclusively(client, name) as check_lock:
        now = _standing(client, name)
        candidate = now.versions[decision.version]
        if candidate == now.champion and (recorded := candidate.decision) and recorded.promoted:
            return _finish_promotion(client, candidate, recorded)
        if now.champion_number != decision.against:
            return None
        # One trial has one result: a second look at noisy evaluations would be a second chance.
        if first := now.first_decision(decision.trial):
            decision = first.model_copy(update={"version": candidate.number, "repeated": not first.promoted})
        objections = now.objections(candidate, ancestors)
        decision = decision.overruled([it for it in objections if it not in decision.reasons])
        if PROMOTED_TAG not in candidate.tags:  # else its decision says whom a rollback restores
            _tag(client, candidate, DECISION_TAG, _as_tag(decision))
            client.update_model_version(name, str(candidate.number), _description(decision))
        if not decision.promoted:
            return decision
        check_lock()
        client.set_registered_model_alias(name, ALIAS, str(candidate.number))
        return _finish_promotion(client, candidate, decision)


def roll_back(
    name: str, to: int | None, check: Callable[[Version], object]
) -> tuple[Version | None, Version | None]:
    """The champions before and after. It is never retried, as a second try might go back twice."""
    with refusing_errors(f"roll {name} back"), exclusively(client := mlflow_client(), name) as check_lock:
        now = _standing(client, name)
        if to is not None:
            if to not in now.versions or to == now.champion_number:
                raise UserError(f"{name} has no other version {to}. MLflow's registry lists its versions.")
            restored: Version | None = now.versions[to]
        elif now.champion:
            restored = now.predecessor(now.champion)
        else:
            raise UserError(f"{name} has no champion to roll back. Name one with --to VERSION.")
        if restored:
            check(restored)
        check_lock()
        _restore(client, name, now, restored)
        return now.champion, restored


def _restore(client: MlflowClient, name: str, now: Standing, restored: Version | None) -> None:
    """Mark the versions and move the alias, or else leave them as they were. The alias moves last."""
    undone = [version for version in now.undone_by(restored) if not version.rolled_back]
    if restored is None:
        # Deleting an alias takes more rights than tagging, so that is tried first, on one that is not there.
        client.delete_registered_model_alias(name, _NO_SUCH_ALIAS)
    with ExitStack() as undo:
        if restored and restored.rolled_back:
            _untag(client, restored, ROLLED_BACK_TAG)
            undo.callback(_undo, now, _tag, client, restored, ROLLED_BACK_TAG, restored.tags[ROLLED_BACK_TAG])
        for version in undone:
            _tag(client, version, ROLLED_BACK_TAG, _timestamp())
            undo.callback(_undo, now, _untag, client, version, ROLLED_BACK_TAG)
        try:
            if restored is None:
                client.delete_registered_model_alias(name, ALIAS)
            else:
                client.set_registered_model_alias(name, ALIAS, str(restored.number))
        except MlflowException:
            if (
                _standing(client, name).champion_number == now.champion_number
            ):  # else only its answer was lost
                raise
        undo.pop_all()


def _undo(before: Standing, action: Callable[..., None], *arguments: object) -> None:
    try:
        action(*arguments)
    except MlflowException as error:
        raise OSError(
            f"MLflow failed during the rollback, and did not let it be undone ({error.error_code}). If its "
            f"champion is still version {before.champion_number}, the same command completes the rollback."
        ) from error


def _standing(client: MlflowClient, name: str) -> Standing:
    try:
        champion = client.get_registered_model(name).aliases.get(ALIAS)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return Standing({}, None)
    found = sorted(client.search_model_versions(f"name = '{name}'"), key=lambda it: int(it.version))
    versions = {int(it.version): Version(name, int(it.version), it.tags) for it in found}
    return Standing(versions, versions[int(champion)] if champion else None)


def _finish_promotion(client: MlflowClient, champion: Version, decision: Decision) -> Decision:
    """The tag comes last, so a run that died before it is completed, and announced, by the next."""
    if PROMOTED_TAG in champion.tags:
        return decision.model_copy(update={"repeated": True})
    _tag(client, champion, PROMOTED_TAG, _timestamp())
    return decision


def _as_tag(decision: Decision) -> str:
    """With very many guard sets, the figures are left to the run's `gate/decision.json`."""
    if len(text := decision.model_dump_json(exclude={"repeated"})) <= _LONGEST_TAG:
        return text
    brief = {"sets": dict([next(iter(decision.sets.items()))]), "reasons": decision.reasons[:5]}
    return decision.model_copy(update=brief).model_dump_json(exclude={"repeated"})


def _description(decision: Decision) -> str:
    return " ".join(["Promoted." if decision.promoted else "Not promoted.", *decision.reasons])[:_LONGEST_TAG]


def _tag(client: MlflowClient, version: Version, name: str, value: str) -> None:
    client.set_model_version_tag(version.name, str(version.number), name, value)


def _untag(client: MlflowClient, version: Version, name: str) -> None:
    client.delete_model_version_tag(version.name, str(version.number), name)


def _timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
