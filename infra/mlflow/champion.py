"""Reads a registered model's `champion` alias, moves it on a decision, and rolls it back."""

import json
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from omnigrpo.core.errors import UserError
from omnigrpo.core.promotion.decision import FORMAT_VERSION, Decision
from omnigrpo.infra.mlflow.client import mlflow_client, refusing_errors
from omnigrpo.infra.mlflow.registry import WEIGHTS_TAG, retry_through_outages
from omnigrpo.infra.mlflow.registry_lock import exclusively

DECISION_TAG = "omnigrpo.decision"
PROMOTED_TAG = "omnigrpo.promoted_at"
ROLLED_BACK_TAG = "omnigrpo.rolled_back_at"
ALIAS = "champion"
_LONGEST_TAG = 5000
_NO_SUCH_ALIAS = "omnigrpo-permission-check"


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    tags: Mapping[str, str]

    @property
    def reference(self) -> str:
        return f"models:/{self.name}/{self.number}"

    @property
    def weights(self) -> str:
        return self.tags.get(WEIGHTS_TAG, self.reference)

    @property
    def rolled_back(self) -> bool:
        return ROLLED_BACK_TAG in self.tags

    @property
    def decision(self) -> Decision | None:
        if DECISION_TAG not in self.tags:
            return None
        if (recorded := json.loads(self.tags[DECISION_TAG]))["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.reference} was decided by a newer omnigrpo. Upgrade omnigrpo.")
        return Decision.model_validate(recorded)


@dataclass(frozen=True)
class RegistryState:
    """A snapshot of a registered model's versions and its champion."""

    versions: Mapping[int, Version]
    champion: Version | None

    @property
    def champion_number(self) -> int | None:
        return self.champion.number if self.champion else None

    def objections(self, candidate: Version, ancestors: Collection[str]) -> list[str]:
        """Return reasons not to promote: past champions, rolled-back weights and their descendants."""
        found = []
        for version in self.versions.values():
            if version.weights in ancestors and version.rolled_back:
                found.append(f"It was trained from version {version.number}, which was rolled back.")
            elif version.weights != candidate.weights:
                continue
            elif version == self.champion:
                found.append(f"These weights are the champion already, as version {version.number}.")
            elif version.rolled_back:
                found.append(f"These weights were rolled back, as version {version.number}.")
            elif PROMOTED_TAG in version.tags:
                found.append(f"These weights have been the champion before, as version {version.number}.")
        return found

    def first_decision(self, trial: str) -> Decision | None:
        decisions = (version.decision for version in self.versions.values())
        return next((it for it in decisions if it and it.trial == trial), None)

    def predecessor(self, champion: Version) -> Version | None:
        """Return the version that `champion` replaced, or, if set by hand, the last that was promoted."""
        promoted = [it for it in self.versions.values() if PROMOTED_TAG in it.tags and not it.rolled_back]
        earlier = [it for it in promoted if it != champion]
        if (decision := champion.decision) and decision.promoted:
            if decision.against is None:
                return None
            if (replaced := self.versions.get(decision.against)) and not replaced.rolled_back:
                return replaced
            earlier = [it for it in earlier if it.tags[PROMOTED_TAG] < champion.tags.get(PROMOTED_TAG, "")]
        return max(earlier, key=lambda it: it.tags[PROMOTED_TAG], default=None)

    def undone_by(self, restored: Version | None) -> list[Version]:
        """Return the versions that restoring `restored` rolls back: the champion and those between."""
        since = restored.tags.get(PROMOTED_TAG) if restored else None
        between = [it for it in self.versions.values() if since and it.tags.get(PROMOTED_TAG, "") > since]
        return [it for it in self.versions.values() if it == self.champion or it in between]


@retry_through_outages
def registry_state(name: str) -> RegistryState:
    return _read_state(mlflow_client(), name)


@retry_through_outages
def apply_decision(name: str, decision: Decision, ancestors: Collection[str]) -> Decision | None:
    """Record the decision and move the alias. Return None if the champion has changed since it was made."""
    client = mlflow_client()
    with exclusively(client, name) as check_lock:
        now = _read_state(client, name)
        candidate = now.versions[decision.version]
        if candidate == now.champion and (recorded := candidate.decision) and recorded.promoted:
            return _finish_promotion(client, candidate, recorded)
        if now.champion_number != decision.against:
            return None
        # A trial keeps its first decision, or noisy evaluations could be retried until they passed.
        if first := now.first_decision(decision.trial):
            decision = first.model_copy(update={"version": candidate.number, "repeated": not first.promoted})
        objections = now.objections(candidate, ancestors)
        decision = decision.overruled([it for it in objections if it not in decision.reasons])
        if PROMOTED_TAG not in candidate.tags:  # else its decision must stay, for a rollback to read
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
    """Roll back, and return the old and the new champion. A retry might go back twice, so none is made."""
    with refusing_errors(f"roll {name} back"), exclusively(client := mlflow_client(), name) as check_lock:
        now = _read_state(client, name)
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


def _restore(client: MlflowClient, name: str, now: RegistryState, restored: Version | None) -> None:
    """Tag the rolled-back versions and then move the alias. If that fails, undo the tags."""
    undone = [version for version in now.undone_by(restored) if not version.rolled_back]
    if restored is None:
        # Deleting an alias takes more rights than tagging, so try that first, on an unused name.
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
            # If the alias has moved, only the reply was lost.
            if _read_state(client, name).champion_number == now.champion_number:
                raise
        undo.pop_all()


def _undo(before: RegistryState, action: Callable[..., None], *arguments: object) -> None:
    try:
        action(*arguments)
    except MlflowException as error:
        raise OSError(
            f"MLflow failed during the rollback, and did not let it be undone ({error.error_code}). If its "
            f"champion is still version {before.champion_number}, the same command completes the rollback."
        ) from error


def _read_state(client: MlflowClient, name: str) -> RegistryState:
    try:
        champion = client.get_registered_model(name).aliases.get(ALIAS)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return RegistryState({}, None)
    found = sorted(client.search_model_versions(f"name = '{name}'"), key=lambda it: int(it.version))
    versions = {int(it.version): Version(name, int(it.version), it.tags) for it in found}
    return RegistryState(versions, versions[int(champion)] if champion else None)


def _finish_promotion(client: MlflowClient, champion: Version, decision: Decision) -> Decision:
    """Tag the champion as promoted. A run that dies before this leaves it for the next to announce."""
    if PROMOTED_TAG in champion.tags:
        return decision.model_copy(update={"repeated": True})
    _tag(client, champion, PROMOTED_TAG, _timestamp())
    return decision


def _as_tag(decision: Decision) -> str:
    """Serialise a decision. If it is too long for a tag, only `gate/decision.json` has every set."""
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
