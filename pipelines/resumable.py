"""What the two stages that train share: resuming from the newest save, pausing, and reporting each step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from omnigrpo.core.tracking import SampleRollout, time_left
from omnigrpo.core.training.checkpointing import Saves, TrainingState
from omnigrpo.core.training.guards import MetricsHistory, StallAlarm
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import TrainSpec
from omnigrpo.pipelines.harness import Paused

_STEPS_FOR_THE_PACE = 10

type Describe = Callable[[MetricsHistory], str]  # the newest step, for the progress bar


@dataclass(frozen=True)
class ResumableRun:
    spec: TrainSpec
    saves: Saves
    journal: Journal

    def complete(
        self, train: Callable[[TrainingState], TrainingState]
    ) -> tuple[TrainingState, TrainingState]:
        """Call `train` from the newest intact save, and make the last step's weights the job's result.

        Return the states at the start and at the end. Raise Paused if `train` stopped early.
        """
        steps = self.saves.settings.steps

        def resume(start: TrainingState) -> tuple[TrainingState, TrainingState]:
            if start.step < steps:
                return start, train(start)
            # Its weights become the result, and no rank reads them.
            self.saves.verify(start.step, optimizer=False)
            self._log_earlier_steps(start, is_last=True)
            return start, start

        start, end = self.saves.from_newest(resume)
        if end.step < steps:
            raise Paused(f"{self._job.pause_reason()} (after step {end.step} of {steps})")
        self.saves.copy_weights(end.step, self.spec.out)
        return start, end

    def should_pause(self) -> bool:
        return bool(self._job.pause_reason())

    def reporter(self, start: TrainingState, alarm: StallAlarm, describe: Describe) -> "Reporter":
        """Begin reporting. Call this once the ranks have loaded the save, as that checks it."""
        self._log_earlier_steps(start, is_last=False)
        return Reporter(self.journal, alarm, self.saves.settings.steps, list(start.history), describe)

    @property
    def _job(self) -> JobFolder:
        return JobFolder(self.spec.out.parent)

    def _log_earlier_steps(self, start: TrainingState, is_last: bool) -> None:
        """Log the save's steps if the journal lacks them. Runs of other lengths may have rewritten it."""
        logged = [entry["metrics"] for entry in self.journal.read_entries()[0] if "metrics" in entry]
        # Later steps go when the next one is logged, if there is a next.
        if (logged if is_last else logged[: start.step]) != list(start.history):
            for step, metrics in enumerate(start.history, start=1):
                self.journal.log_metrics(step, metrics)


@dataclass(frozen=True)
class Reporter:
    """Writes each step to the journal, and reports it to the stall alarm, the progress bar and the log."""

    journal: Journal
    alarm: StallAlarm
    steps: int
    history: list[Mapping[str, float]]
    describe: Describe

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self.alarm.reset(f"step {step}")
        self.journal.log_metrics(step, metrics)
        self.history.append(metrics)
        seconds = fmean(it["seconds/step"] for it in self.history[-_STEPS_FOR_THE_PACE:])
        left, pace = time_left(seconds * (self.steps - step)), f"{metrics['seconds/step']:.1f} s a step"
        note = f"{left}, {self.describe(self.history)}, {pace}"
        self.journal.progress(step, self.steps, note)
        print(f"step {step}/{self.steps}: {note}", flush=True)

    def log_samples(self, step: int, samples: Sequence[SampleRollout]) -> None:
        self.journal.log_samples(step, samples)
