"""The budget against a job that keeps a real job folder and journal, on a clock that the test turns."""

import os
from datetime import datetime
from types import SimpleNamespace

import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.runtime import Resources
from omnigrpo.infra.jobs.specs import Spec
from omnigrpo.infra.storage.nights import night_of, nights_folder
from omnigrpo.tasks.nightly.budget import Budget, GpuUsage, JobTimings, OverBudgetError
from omnigrpo.tasks.stages.keys import StageJob

GPUS, START, STEP, SAVE = 8, 60, 20, 10
RECIPE = load_recipe("smoke", [f"cluster.gpus_per_node={GPUS}"])


class Cluster:
    def __init__(self, folder):
        self.now, self.held, self.folder = 1e9, 0, folder

    def launch(self, budget, stage, gpus=GPUS):
        self.job = StageJob(
            stage, {}, "", Spec, {"checkpoint": self.folder / "model"}, resources=Resources(1, gpus)
        )
        budget.check(self.job)
        self.now += 3600  # in the queue
        self.job_folder, self.running = JobFolder(self.folder / stage), 0
        self.job_folder.forget_outcome()
        self.job_folder.journal.begin_attempt()
        self.work(budget, 0)

    def work(self, budget, seconds):
        """With no budget, the flow is dead."""
        for tick in [1] * seconds or [0]:
            self.now, self.running = self.now + tick, self.running + tick
            self.held += tick * self.job.resources.gpus
            if budget:
                budget.watch(self.job, self.job_folder, self.running)

    def train(self, budget, killed_after=None, save=SAVE, stage="train"):
        self.launch(budget, stage)
        self.work(budget, START)
        for step in range(1, 1000):
            budget = budget if killed_after is None or step <= killed_after else None
            self.work(budget, STEP)
            self.job_folder.journal.log_metrics(step, {"seconds/step": STEP})
            if self.job_folder.pause_reason():
                break
        self.work(budget, save)
        for file in self.job_folder.path.rglob("*"):
            os.utime(file, (self.now, self.now))
        return step


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("OMNIGRPO_HOME", str(tmp_path / "home"))
    cluster = Cluster(tmp_path)
    clock = SimpleNamespace(time=lambda: cluster.now, monotonic=lambda: cluster.now)
    for module in ("tasks.nightly.budget", "infra.jobs.folder"):
        monkeypatch.setattr(f"omnigrpo.{module}.time", clock)
    return cluster


def test_training_and_its_save_end_within_the_budget_and_queueing_is_free(cluster):
    with Budget(RECIPE, "2026-01-01", gpu_hours=1) as budget:
        cluster.launch(budget, "prepare", gpus=0)
        cluster.work(budget, 500)
        cluster.train(budget)
    assert budget.used_hours == pytest.approx(cluster.held / 3600)
    assert 0.85 < budget.used_hours <= 1


def test_a_warm_up_is_charged_and_paused_as_training_is_and_keeps_a_pace_of_its_own(cluster):
    with Budget(RECIPE, "2026-01-01", gpu_hours=1) as budget:
        assert cluster.train(budget, stage="sft") < 20
    ledger = GpuUsage.read(nights_folder(RECIPE.name) / "ledger.json")
    assert ledger.nights["2026-01-01"] == {"sft": cluster.held} and 0.85 < budget.used_hours <= 1
    assert ledger.paces == {"sft": JobTimings(least=START + STEP + 1, step=STEP, last_save=SAVE - 1)}


def test_a_slow_save_is_learnt_and_given_room_the_next_night(cluster):
    for night in ("2026-01-01", "2026-01-02"):
        with Budget(RECIPE, night, gpu_hours=1) as budget:
            cluster.train(budget, save=100)
    assert 0.75 < budget.used_hours <= 1


def test_a_spent_night_launches_nothing_and_the_next_does(cluster):
    with Budget(RECIPE, "2026-01-01", gpu_hours=1) as budget:
        steps = cluster.train(budget)
    with Budget(RECIPE, "2026-01-01", gpu_hours=1) as budget, pytest.raises(OverBudgetError):
        cluster.train(budget)
    with Budget(RECIPE, "2026-01-02", gpu_hours=1) as budget:
        assert cluster.train(budget) >= steps


def test_a_job_that_outlives_its_flow_still_stops_and_is_charged(cluster):
    cluster.train(Budget(RECIPE, "2026-01-01", gpu_hours=1).__enter__(), killed_after=3)
    assert 0.85 < cluster.held / 3600 <= 1
    with Budget(RECIPE, "2026-01-01", gpu_hours=1) as budget:
        assert budget.used_hours == pytest.approx(cluster.held / 3600)


def test_a_job_that_cannot_pause_starts_only_if_all_of_it_fits(cluster):
    with Budget(RECIPE, "2026-01-01", gpu_hours=1) as budget:
        cluster.launch(budget, "evaluate")
        cluster.work(budget, 250)
    with Budget(RECIPE, "2026-01-01", gpu_hours=1) as budget, pytest.raises(OverBudgetError):
        cluster.launch(budget, "evaluate")
    with (
        Budget(RECIPE, "2026-01-02", gpu_hours=0.5) as budget,
        pytest.raises(UserError, match="Raise gpu_hours"),
    ):
        cluster.launch(budget, "evaluate")


def test_training_leaves_room_for_the_scheduled_evaluation(cluster):
    for night in ("2026-01-01", "2026-01-02"):
        with Budget(RECIPE, night, gpu_hours=1) as budget:
            cluster.train(budget)
        with Budget(RECIPE, night, gpu_hours=1, monitoring=True) as budget:
            cluster.launch(budget, "evaluate")
            cluster.work(budget, 150)
    assert 0.85 < budget.used_hours <= 1


def test_a_damaged_usage_file_is_not_taken_for_an_empty_one(cluster):
    (nights_folder(RECIPE.name) / "ledger.json").write_text("{")
    with pytest.raises(UserError, match="is damaged"):
        Budget(RECIPE, "2026-01-01", gpu_hours=1).__enter__()


@pytest.mark.parametrize(
    ("moment", "night"),
    [
        ("2026-03-28T11:00Z", "2026-03-28"),
        ("2026-03-29T00:30Z", "2026-03-28"),
        ("2026-03-29T09:59Z", "2026-03-28"),  # the clocks went forward
        ("2026-03-29T10:00Z", "2026-03-29"),
    ],
)
def test_a_night_lasts_from_noon_to_noon(moment, night):
    assert night_of(datetime.fromisoformat(moment), "Europe/Berlin") == night
