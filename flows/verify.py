"""The flow that verifies one setup of a verification card, and writes a record under OMNIGRPO_HOME."""

from contextlib import ExitStack
from pathlib import Path

from prefect import State
from prefect.states import Completed

from omnigrpo.core.errors import UserError
from omnigrpo.core.verification.checkout import Checkout
from omnigrpo.core.verification.judging import judge, last_metrics
from omnigrpo.core.verification.record import VerificationRecord, Verifier
from omnigrpo.core.verification.setup import TRAINING, Verification, require_hardware
from omnigrpo.flows import grpo
from omnigrpo.flows.alerts import report_crash, reporting_failure
from omnigrpo.infra.host.secrets import load_secret_blocks, redacted
from omnigrpo.infra.jobs.runtime import JobError, JobPausedError, JobStoppedError
from omnigrpo.infra.jobs.specs import Summary
from omnigrpo.infra.services.servers import servers
from omnigrpo.tasks.decorators import flow
from omnigrpo.tasks.nightly.locking import SkipError, take_turn
from omnigrpo.tasks.preflight.review import FLOW_STAGES
from omnigrpo.tasks.stages import tasks as stages
from omnigrpo.tasks.stages.inputs import Inputs
from omnigrpo.tasks.verification import LoggedRun, empty_home, new_record_file, probe, remove_last_checkpoint


@flow(name="omnigrpo-verify")
def verify(card: str, setup: str, overrides: list[str] | None = None) -> Summary:
    """Run a setup of a verification card from scratch, write its record, and report drift."""
    with reporting_failure(f"Verifying {card} {setup}"):
        verification = Verification.of(Checkout(), card, setup, overrides or [])
        verification.require_the_flow()
        file = new_record_file(name := f"{card}-{setup}")
        last = last_metrics(verification, file.parent)
        load_secret_blocks()
        with servers("mlflow"), empty_home(name):
            inputs = Inputs.resolve(verification.recipe)
            record = (verifier := _FlowVerifier(verification, inputs, file)).run()
        judgement = judge(record, verification, last)
        report = [*judgement.lines(), f"The record is {file}."]
        if record.uncommitted:
            report.append("The clone had uncommitted changes, so `omnigrpo cards fill` will refuse it.")
        if judgement.refused:
            raise JobError(redacted("\n".join([f"{card} {setup} is not wholly verified.", *report])))
    return judgement.values() | {
        "commit": None if record.uncommitted else record.commit,
        "record": str(file),
        "mlflow_run_ids": verifier.run_ids,
        "report": report,
    }


@flow(name="omnigrpo-nightly-verification", on_crashed=[report_crash])
def nightly(card: str, setup: str, overrides: list[str] | None = None) -> State:
    """Run a setup of a verification card from scratch, write its record, and report drift."""
    try:
        with take_turn(f"verify-{card}-{setup}", "verification"):
            summary = verify.fn(card, setup, overrides)
    except SkipError as reason:
        return Completed(name="Skipped", message=str(reason))
    return Completed(
        name="Drifted" if summary["drift"] else "Completed", message="\n".join(summary["report"])
    )


class _FlowVerifier(Verifier):
    """Runs each workflow as its command does, in an MLflow run of its own, and records what that logged."""

    def __init__(self, verification: Verification, inputs: Inputs, file: Path) -> None:
        super().__init__(verification, inputs.model, file)
        self.run_ids: dict[str, str] = {}
        self._inputs, self._recipe = inputs, inputs.recipe

    def run(self) -> VerificationRecord:
        self._probe_device()
        self.attempt(self._convert, "convert", "forward_parity", "round_trip", "serve")
        if self.attempt(self._train, *TRAINING):
            self.attempt(self._resume, "resume")
        self.attempt(self._evaluate, "evaluate")
        return self.record

    def _failure_reason(self, error: Exception) -> str:
        """Only bad input and a failed job count against a workflow. Anything else ends the flow."""
        if isinstance(error, JobPausedError | JobStoppedError) or not isinstance(error, UserError | JobError):
            raise error
        return redacted(super()._failure_reason(error))

    def _probe_device(self) -> None:
        with grpo.flow_session(self._recipe, ["convert"]) as session:
            session.start_run()
            probe(session, self._recipe, "device")
        run = self._read("device", session.run.id)
        self.record.device, self.record.software = run.tags.get("device", ""), run.tags.get("software", "")
        self.record.image = run.image
        require_hardware(self._verification.setup, self.record.device)
        self.save()

    def _convert(self) -> None:
        recipe = self._recipe
        with ExitStack() as afterwards, grpo.flow_session(recipe, ["convert", "export"]) as session:
            session.start_run()
            afterwards.callback(self._read, "convert", session.run.id)  # also after a failure
            converted = stages.convert(session, recipe, self._inputs.model)
            if probes := self._verification.wanted("round_trip", "serve"):
                exported = stages.export(
                    session, recipe, converted.folder, converted.manifest.key, prompted_as=recipe.model
                )
                for name in probes:
                    probe(session, recipe, name, exported.folder)

    def _train(self) -> None:
        self.record.curves = self._read("train", self._run_flow("train")["mlflow_run_id"]).curves()

    def _resume(self) -> None:
        remove_last_checkpoint(self._inputs)
        summary = self._run_flow("train")
        self.record.resumed_from = summary["resumed_from"]
        self.record.resumed_curves = self._read("resume", summary["mlflow_run_id"]).curves()

    def _evaluate(self) -> None:
        self._read("evaluate", self._run_flow("evaluate")["mlflow_run_id"])

    def _run_flow(self, name: str) -> Summary:
        with grpo.flow_session(self._recipe, FLOW_STAGES[name], self._inputs) as session:
            return grpo.train_in(session) if name == "train" else grpo.evaluate_in(session)

    def _read(self, command: str, run_id: str) -> LoggedRun:
        self.run_ids[command], run = run_id, LoggedRun.read(run_id)
        self.record.figures |= run.workflow_metrics()
        return run
