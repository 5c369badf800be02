"""The record of what one verification measured, and the base class of the two verifiers that write it."""

import datetime
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from omnigrpo.core.checkpoints.source import ModelSource
from omnigrpo.core.errors import UserError
from omnigrpo.core.results.files import write_whole
from omnigrpo.core.verification.card import FORMAT_VERSION, Commit, Metrics, Workflow, validated
from omnigrpo.core.verification.checkout import LIBRARY, PACKAGE
from omnigrpo.core.verification.setup import Verification, convergence_of, gpus_of

type Curves = dict[str, list[tuple[int, float]]]  # by metric: (step, value)

# These overrides name a site's hosts, accounts and folders, which must stay out of a card.
_SITE_OVERRIDE = re.compile(r"\s*(publish|cluster\s*=|cluster\.(address|container|slurm|kuberay))")


class VerificationRecord(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="constants")

    format_version: int = FORMAT_VERSION
    card: str
    setup: str
    recipe: str
    overrides: list[str]
    convergence: dict[str, Any]
    library_hash: str
    package_hash: str | None = None  # None for a library-only run
    commit: Commit | None = None  # HEAD, if the flow ran in a clone
    uncommitted: list[str] = []  # the files that differed from that commit during the run
    date: datetime.date
    model_revision: str
    image: str | None = None
    software: str = ""
    device: str = ""
    gpus: Annotated[int, Field(ge=0)] | None = None  # None in older records, which used the recipe's
    figures: dict[Workflow, Metrics] = {}  # the metrics of the workflows that do not train
    curves: Curves = {}
    resumed_from: int = 0
    resumed_curves: Curves = {}
    failures: dict[Workflow, str] = {}

    @property
    def code(self) -> tuple[str, str]:
        """The folder whose code ran, and its hash."""
        return (PACKAGE, self.package_hash) if self.package_hash else (LIBRARY, self.library_hash)


def read_record(file: Path) -> VerificationRecord:
    try:
        values = json.loads(file.expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f"The record {file} cannot be read: {error}. "
            "Give a file that `omnigrpo verify` or `python -m omnigrpo.core.cards` wrote."
        ) from None
    return validated(VerificationRecord, values, f"The record {file}")


class Verifier:
    """Runs a setup's workflows, and saves the record after each, so that an interrupted run leaves one."""

    def __init__(self, verification: Verification, model: ModelSource, file: Path) -> None:
        self._verification, self._recipe, self._file = verification, verification.recipe, file
        checkout, setup = verification.checkout, verification.setup
        self.record = VerificationRecord(
            card=verification.card,
            setup=verification.name,
            recipe=setup.recipe,
            overrides=[it for it in verification.overrides if not _SITE_OVERRIDE.match(it)],
            convergence=convergence_of(self._recipe),
            library_hash=checkout.code_hash(LIBRARY),
            package_hash=None if setup.library_only else checkout.code_hash(PACKAGE),
            commit=None if setup.library_only else checkout.head(),
            date=datetime.datetime.now(datetime.UTC).date(),
            model_revision=model.identity.rpartition("@")[2],
            gpus=gpus_of(self._recipe),
        )
        self._note_uncommitted()

    def attempt(self, work: Callable[[], None], *needed_by: Workflow) -> bool:
        """Call `work` if the setup has a workflow that needs it, and return whether it succeeded."""
        if not (workflows := self._verification.wanted(*needed_by)):
            return False
        succeeded = True
        try:
            work()
        except Exception as error:  # the other workflows may still be verified
            reason, succeeded = self._failure_reason(error), False
            self.record.failures |= {it: reason for it in workflows if it not in self.record.figures}
        self.save()
        return succeeded

    def save(self) -> None:
        folder, code_hash = self.record.code
        if self._verification.checkout.code_hash(folder) != code_hash:
            raise UserError(f"The code in {folder}/ changed during the run. Leave it alone, and run again.")
        self._note_uncommitted()
        write_whole(self._file, self.record.model_dump_json() + "\n")

    def _failure_reason(self, error: Exception) -> str:
        return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"

    def _note_uncommitted(self) -> None:
        if self.record.commit:
            changed = self._verification.checkout.changed_files(self.record.commit)
            self.record.uncommitted = sorted({*self.record.uncommitted, *changed})
