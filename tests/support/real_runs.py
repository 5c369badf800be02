"""`omnigrpo` on a tiny real model and running servers, and where in its work a command is."""

import contextlib
import hashlib
import time
from pathlib import Path

import psutil
import torch

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.checkpoints.convert import exported_tensors
from omnigrpo.infra.jobs.journal import Journal
from tests.support.command import Command, as_flags
from tests.support.processes import alive, descendants, eventually
from tests.support.servers import runs_of, steps_told

ONE_RANK = ["cluster.cpu_ranks=1", "train.parallel.tp=1", "train.parallel.ep=1"]
PROGRAMS = "omnigrpo.pipelines."
TITLES = {
    "trainer": ["ray::TrainerActor"],
    "engine": ["ray::EngineActor"],
    "node": ["raylet/raylet ", "gcs/gcs_server ", "-m omnigrpo.infra.ray_node"],
}


class RealRun:
    """One recipe in one home, however many commands it takes."""

    def __init__(self, home, name, settings, mlflow, variables):
        self.home, self.name, self.mlflow = home, name, mlflow
        # A random model's reward may fall, and that is not the fault under test.
        self._settings = [f"name={name}", "train.watchdog.reward_drop=null", *settings]
        self._variables = variables
        self.command = None

    def start(self, command, *settings):
        options = as_flags([*self._settings, *settings])
        self.command = Command(self.home, command, "smoke", *options, "--json", **self._variables)
        return self.command

    def complete(self, command, *settings):
        self.start(command, *settings)
        return self.summary()

    def summary(self):
        finished = self.command.finish()
        assert finished.code == 0, finished.stderr
        return finished.json

    def stop(self):
        if self.command:
            self.command.process.kill()

    def processes(self):
        """The command's living processes, each with its command line."""
        titled = {}
        for process in alive(descendants(self.command.process.pid)):
            with contextlib.suppress(psutil.Error):
                titled[process] = " ".join(process.cmdline())
        return titled

    def find(self, role):
        if role == "flow":
            return alive([psutil.Process(self.command.process.pid)])
        found = self.processes().items()
        return [
            process
            for process, title in sorted(found, key=lambda item: item[1])
            if any(part in title for part in TITLES[role]) and "services.supervisor" not in title
        ]

    def kill(self, victim, in_save):
        """For a save the victim is frozen first, so that the save is known to be unfinished at the kill."""
        while in_save:
            eventually(lambda: self.is_saving)
            victim.suspend()
            if self.is_saving:
                break
            victim.resume()
        assert alive([victim])
        victim.kill()

    def jobs(self):
        """Each job's stage, by the topmost process that runs it."""
        running = {
            process: title.partition(PROGRAMS)[2].split()[0]
            for process, title in self.processes().items()
            if f"-m {PROGRAMS}" in title
        }
        pids = {process.pid for process in running}
        jobs = {}
        for process, stage in running.items():
            with contextlib.suppress(psutil.Error):
                if process.ppid() not in pids:
                    jobs[process] = stage
        return jobs

    @property
    def history(self):
        return next(self.home.glob("training/*"), self.home / "nowhere")

    @property
    def saves(self):
        return sorted(self.history.glob("checkpoints/step-*"))

    @property
    def is_saving(self):
        return any(self.history.glob("checkpoints/unfinished-[0-9]*"))

    def step_since(self, moment):
        """The last step, if it was done after this `time.time()`. Else 0."""
        journal = Journal(self.history / "journal")
        is_new = journal.progress_file.exists() and journal.progress_file.stat().st_mtime > moment
        progress = journal.read_progress()
        return progress.done if is_new and progress.note.endswith("s a step") else 0

    def await_step(self, step):
        began = time.time()
        eventually(lambda: self.step_since(began) >= step or self.command.process.poll() is not None, 600)
        assert self.command.process.poll() is None, self.command.finish().stderr

    @property
    def mlflow_run(self):
        [only] = runs_of(self.mlflow, self.name)
        return only

    def curve(self, metric):
        points = self.mlflow.get_metric_history(self.mlflow_run.info.run_id, metric)
        return sorted((point.step, point.value) for point in points)

    def assert_told_once(self, steps):
        assert self.mlflow_run.info.status == "FINISHED"
        for metric in ("train/reward", "seconds/step"):
            assert steps_told(self.mlflow, self.name, metric) == list(range(1, steps + 1))


def weights_of(checkpoint):
    opened = Checkpoint(Path(checkpoint))
    return fingerprints(exported_tensors(opened, opened.tensors))


def fingerprints(tensors):
    """Equal only if every bit is."""
    return {
        name: hashlib.sha256(tensor.contiguous().flatten().view(torch.uint8).numpy()).hexdigest()
        for name, tensor in tensors
    }
