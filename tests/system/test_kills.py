"""A hundred times `kill -9` in one `omnigrpo run`, at seeded random moments. KILLS_SEED chooses others."""

import itertools
import os
import random
import signal
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from omnigrpo.infra.mlflow.model_uris import fetch
from tests.support.processes import alive, descendants, eventually
from tests.support.real_runs import ONE_RANK, RealRun, fingerprints, weights_of
from tests.support.servers import running_prefect, variables_for

pytestmark = [pytest.mark.system, pytest.mark.timeout(4 * 3600)]

KILLS, STEPS = 100, 300
SETTINGS = [*ONE_RANK, f"train.steps={STEPS}", "train.checkpoints.every=3"]
VICTIMS = ["trainer", "engine", "node", "flow"]


@dataclass(frozen=True)
class Kill:
    stage: str
    victim: str
    delay: float  # after the stage's job, or the step, is first seen
    step: int = 0
    in_save: bool = False


def draw_kills(chance):
    def during(stages, longest):
        return [Kill(stage, chance.choice(["node", "flow"]), chance.uniform(0, longest)) for stage in stages]

    starting = [Kill("train", victim, chance.uniform(0, 10)) for victim in chance.sample(VICTIMS, 2)]
    before = during(["convert", "convert", "prepare", "prepare"], 1) + during(["evaluate"], 10)
    after = during(["export", "export"], 1) + during(["evaluate"], 10) + during(["publish"], 0.3)
    # Each kind of victim as often in a save as in a step.
    every_kind = itertools.cycle(itertools.product(VICTIMS, (False, True)))
    kinds = list(itertools.islice(every_kind, KILLS - len(starting + before + after)))
    steps = sorted(chance.sample(range(2, STEPS - 25), len(kinds)))
    training = [
        Kill("train", victim, chance.uniform(0, 0.5), step, in_save)
        for step, (victim, in_save) in zip(steps, chance.sample(kinds, len(kinds)), strict=True)
    ]
    return before + starting + training + after


class Storm:
    """Runs the command again whenever it has ended, as a user or a schedule would."""

    def __init__(self, run, chance):
        self.run, self.chance = run, chance
        self.commands = 0
        self._start()

    def strike(self, kill):
        """Returns only when a living process was hit."""
        job = eventually(lambda: self._job_of(kill.stage), 900)
        if kill.step:
            self.run.await_step(kill.step)
        time.sleep(kill.delay)
        victim = self.chance.choice(eventually(lambda: self.run.find(kill.victim), 300))
        self._seen |= self.run.processes().keys()
        title = " ".join(victim.cmdline())
        doomed = {job} | descendants(job.pid)  # its shell may end before the program in it
        self.run.kill(victim, kill.in_save)
        self._hits[kill.stage] += 1
        print(f"{time.strftime('%T')} {kill}: {title[:80]}", flush=True)
        eventually(lambda: not alive(doomed))

    def outlast(self):
        while self.run.command.finish().code != 0:
            self._start_again()
        return self.run.command.json

    def _job_of(self, stage):
        if self.run.command.process.poll() is not None:
            self._start_again()
        jobs = self.run.jobs()
        assert len(jobs) <= 1, f"two jobs at once: {jobs}"
        time.sleep(0.1)
        return next((job for job, name in jobs.items() if name == stage), None)

    def _start_again(self):
        command = self.run.command.finish()
        # One fault in a stage is the flow's to survive.
        assert command.code == -signal.SIGKILL or (
            command.code == 1 and max(self._hits.values(), default=0) > 1
        ), command.stderr
        eventually(lambda: not alive(self._seen), 30)
        self._start()

    def _start(self):
        self.run.start("run")
        self.commands += 1
        self._hits: Counter[str] = Counter()
        self._seen: set[psutil.Process] = set()


def test_nothing_is_lost_to_a_hundred_kills(mlflow, tmp_path, request):
    chance = random.Random(int(os.environ.get("KILLS_SEED", 0)))
    kills = draw_kills(chance)
    assert len(kills) == KILLS
    with running_prefect() as prefect:
        variables = variables_for(prefect, mlflow.tracking_uri)
        unbroken, broken = (
            RealRun(tmp_path / name, name, SETTINGS, mlflow, variables) for name in ("unbroken", "broken")
        )
        request.addfinalizer(broken.stop)
        request.addfinalizer(unbroken.stop)
        unbroken.start("train")
        storm = Storm(broken, chance)
        for kill in kills:
            storm.strike(kill)
        summary = storm.outlast()
        print(f"{len(kills)} kills took {storm.commands} commands", flush=True)
        expected = weights_of(unbroken.summary()["folder"])

    published = fetch(summary["published_uri"], tmp_path / "fetched").folder
    tensors = [pair for file in published.glob("*.safetensors") for pair in load_file(file).items()]
    assert fingerprints(tensors) == expected != weights_of(next(broken.home.glob("results/convert/[!.]*")))
    broken.assert_told_once(STEPS)
    for metric in ("train/reward", "train/loss", "train/grad_norm"):
        assert broken.curve(metric) == unbroken.curve(metric)
    assert len(mlflow.search_model_versions("name = 'broken'")) == 1
    assert [str(path) for path in Path(summary["published_uri"]).parent.iterdir()] == [
        summary["published_uri"]
    ]
