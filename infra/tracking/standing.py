"""A registered model's versions, and what their tags say of promotions and rollbacks."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from omnigrpo.core.errors import UserError
from omnigrpo.core.promotion.decision import FORMAT_VERSION, Decision
from omnigrpo.infra.tracking.registry import WEIGHTS_TAG

DECISION_TAG = "omnigrpo.decision"
PROMOTED_TAG = "omnigrpo.promoted_at"
ROLLED_BACK_TAG = "omnigrpo.rolled_back_at"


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
class Standing:
    """A registered model at one moment."""

    versions: Mapping[int, Version]
    champion: Version | None

    @property
    def champion_number(self) -> int | None:
        return self.champion.number if self.champion else None

    def objections(self, candidate: Version, ancestors: Collection[str]) -> list[str]:
        """What a person has turned down is never brought back by a test, and nor are its descendants."""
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
        """The champion that it replaced. For an alias set by hand, the last that the gate promoted."""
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
        """The champion, and those between it and `restored`, as if they went one by one."""
        since = restored.tags.get(PROMOTED_TAG) if restored else None
        between = [it for it in self.versions.values() if since and it.tags.get(PROMOTED_TAG, "") > since]
        return [it for it in self.versions.values() if it == self.champion or it in between]
