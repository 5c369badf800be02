"""Verifies one setup of a card: runs its commands with no stored result, and fills its items from MLflow."""

from collections.abc import Callable
from contextlib import ExitStack

from prefect import State
from prefect.states import Completed

from omnigrpo.core.errors import UserError
from omnigrpo.core.verification.card import Workflow
from omnigrpo.core.verification.checkout import Checkout
from omnigrpo.core.verification.filling import fill
from omnigrpo.core.verification.record import Record
from omnigrpo.core.verification.setup import TRAINING, Verification, require_hardware
from omnigrpo.flows import grpo
from omnigrpo.flows.alerts import report_crash, reporting_failure
from omnigrpo.flows.frame import planned, recorded
from omnigrpo.infra.host.secrets import load_secret_blocks, redacted
from omnigrpo.infra.jobs.runtime import JobError, JobPausedError, JobStoppedError
from omnigrpo.infra.jobs.specs import Summary
from omnigrpo.infra.services.servers import servers
from omnigrpo.tasks.decorators import flow
from omnigrpo.tasks.nightly.locking import SkipError, take_turn
from omnigrpo.tasks.stages import tasks as stages
from omnigrpo.tasks.stages.inputs import Inputs
from omnigrpo.tasks.verification import LoggedRun, empty_home, lose_the_last_save, probe


@flow(name="omnigrpo-verify")
def verify(card: str, setup: str, overrides: list[str] | None = None) -> Summary:
    """Run a card's setup anew, fill its items, and report how their figures moved."""
    with reporting_failure(f"Verifying {card} {setup}"):
        verification = Verification.of(checkout := Checkout(), card, setup, overrides or [])
        verification.require_the_flow()
        commit = checkout.clean_commit()
        load_secret_blocks()
        with servers("mlflow"), empty_home(f"{card}-{setup}"):
            inputs = Inputs.resolve(verification.recipe)
            with inputs.remembered():
                record = (runs := _Runs(verification, inputs)).make()
        checkout.require_unchanged(commit)
        outcome = fill(checkout, record, verification.recipe, commit)
        if outcome.refused:
            raise JobError(redacted("\n".join([f"{card} {setup} is not wholly verified.", *outcome.lines()])))
    return outcome.values() | {"commit": commit, "mlflow_run_ids": runs.ids, "report": outcome.lines()}


@flow(name="omnigrpo-nightly-verification", on_crashed=[report_crash])
def nightly(card: str, setup: str, overrides: list[str] | None = None) -> State:
    """Run a card's setup anew, fill its items, and report how their figures moved."""
    try:
        with take_turn(f"verify-{card}-{setup}", "verification"):
            summary = verify.fn(card, setup, overrides)
    except SkipError as reason:
        return Completed(name="Skipped", message=str(reason))
    return Completed(
        name="Drifted" if summary["drift"] else "Completed", message="\n".join(summary["report"])
    )


class _Runs:
    """Each command has its own MLflow run, as it has when a user types it."""

    def __init__(self, verification: Verification, inputs: Inputs) -> None:
        self.ids: dict[str, str] = {}
        self._verification, self._inputs, self._recipe = verification, inputs, inputs.recipe
        self._record = verification.begin_record(inputs.model)

    def make(self) -> Record:
        self._name_the_device()
        self._attempt(self._convert, "convert", "forward_parity", "round_trip", "serve")
        if self._attempt(self._train, *TRAINING):
            self._attempt(self._resume, "resume")
        self._attempt(self._evaluate, "evaluate")
        return self._record

    def _attempt(self, work: Callable[[], None], *needed_by: Workflow) -> bool:
        """Whether it was needed, and worked."""
        if not (workflows := self._verification.wanted(*needed_by)):
            return False
        try:
            work()
        except (JobPausedError, JobStoppedError):
            raise
        except (UserError, JobError) as error:  # the other workflows may still be shown
            self._record.fail(workflows, error)
            return False
        return True

    def _name_the_device(self) -> None:
        with planned(self._recipe, ["convert"]), recorded(self._recipe) as session:
            probe(session, self._recipe, "device")
        run = self._read("device", session.run.id)
        self._record.device, self._record.software = run.tags.get("device", ""), run.tags.get("software", "")
        self._record.image = run.image
        require_hardware(self._verification.setup, self._record.device)

    def _convert(self) -> None:
        recipe = self._recipe
        with ExitStack() as afterwards, planned(recipe, ["convert", "export"]), recorded(recipe) as session:
            afterwards.callback(self._read, "convert", session.run.id)  # what came before a failure counts
            converted = stages.convert(session, recipe, self._inputs.model)
            if probes := self._verification.wanted("round_trip", "serve"):
                exported = stages.export(
                    session, recipe, converted.folder, converted.manifest.key, prompted_as=recipe.model
                )
                for name in probes:
                    probe(session, recipe, name, exported.folder)

    def _train(self) -> None:
        self._record.curves = self._read("train", grpo.train.fn(self._recipe)["mlflow_run_id"]).curves()

    def _resume(self) -> None:
        lose_the_last_save(self._inputs)
        summary = grpo.train.fn(self._recipe)
        self._record.resumed_from = summary["resumed_from"]
        self._record.resumed_curves = self._read("resume", summary["mlflow_run_id"]).curves()

    def _evaluate(self) -> None:
        self._read("evaluate", grpo.evaluate.fn(self._recipe)["mlflow_run_id"])

    def _read(self, command: str, run_id: str) -> LoggedRun:
        self.ids[command], run = run_id, LoggedRun.read(run_id)
        self._record.figures |= run.figures()
        return run
