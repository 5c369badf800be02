"""The train stage on Ray actors, against the same loop in one process."""

import time
from statistics import median
from unittest.mock import Mock

import pytest

from omnigrpo.core.checkpoints.torch_dist import TorchDistReader
from omnigrpo.core.data.prepare import prepare
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import TrainSpec
from omnigrpo.pipelines import train
from omnigrpo.pipelines.resumable import Reporter
from omnigrpo.tasks.preflight.duration import estimate_duration
from tests.support.models import OMNI, converted, ragged_omni
from tests.support.real_runs import RealRun
from tests.support.training import train_in_process

EVERY_STEP = "train.checkpoints.every=1"


def smoke(steps, *overrides):
    return load_recipe("smoke", [f"train.steps={steps}", "train.parallel.tp=1", *overrides])


def damage(folder):
    chunk = max((c for t in TorchDistReader(folder).index.values() for c in t.chunks), key=lambda c: c.length)
    with (folder / chunk.file).open("r+b") as file:
        file.seek(chunk.start + chunk.length // 2)
        file.write(b"flipped")


def test_two_replicas_on_ray_extend_a_run_from_its_intact_save_as_one_process_would(
    ray_driver, journal, tmp_path, monkeypatch, caplog
):
    prepare(smoke(1), data := tmp_path / "data")
    rows = PreparedData(data).train
    expected = train_in_process(smoke(3, "train.parallel.ep=1"), rows, tmp_path / "alone").history
    train_in_process(smoke(2, "train.parallel.ep=1", EVERY_STEP), rows, saves := tmp_path / "saves")
    damage(saves / "step-000002" / "optimizer")
    monkeypatch.setattr(TorchDistReader, "read", None)  # only the ranks may read tensors
    monkeypatch.setattr(TorchDistReader, "verify", None)

    folders = {"out": tmp_path / "out", "work": tmp_path / "work", "data": data, "checkpoints": saves}
    summary = train.main(TrainSpec(recipe=smoke(3), checkpoint=converted(OMNI).folder, **folders), journal)

    assert (summary["resumed_from"], summary["steps"]) == (1, 3)
    assert "damaged save" in caplog.text and "fails its checksum" in caplog.text
    logged = [entry["metrics"] for entry in journal.read_entries()[0] if "metrics" in entry]
    for ours, theirs in zip(logged, expected, strict=True):
        assert ours["tmpe"] < 1.001 and ours["grad_norm"] > 0
        for name in ("reward", "loss", "grad_norm"):
            assert ours[name] == pytest.approx(theirs[name], abs=1e-4)
    assert (tmp_path / "out" / "checkpoint.json").exists() and not (tmp_path / "out" / "optimizer").exists()


def test_two_replicas_on_ray_carry_rollouts_over_as_one_process_does_and_plan_learns_their_pace(
    ray_driver, journal, tmp_path, session_home
):
    keys = [f"model.source={ragged_omni()}", "name=carried", "generation.engine=megatron"]
    keys += ["generation.max_new_tokens=24", "generation.max_staleness=2", "train.router_replay=true"]
    prepare(recipe := smoke(4, *keys), data := tmp_path / "data")
    rows, saves = PreparedData(data).train, session_home / "training" / "carried" / "checkpoints"
    expected = train_in_process(smoke(4, *keys, "train.parallel.ep=1"), rows, tmp_path / "alone").history
    family = converted(ragged_omni()).family
    assert estimate_duration(recipe, family, None).step_seconds is None

    folders = {"out": tmp_path / "out", "work": tmp_path / "work", "data": data, "checkpoints": saves}
    train.main(TrainSpec(recipe=recipe, checkpoint=converted(ragged_omni()).folder, **folders), journal)

    logged = [entry["metrics"] for entry in journal.read_entries()[0] if "metrics" in entry]
    assert max(metrics["stale_steps"] for metrics in logged) == 2
    for ours, theirs in zip(logged, expected, strict=True):
        assert ours["tmpe"] < 1.001 and 0 < ours["gpu_wait_share"] < 1
        for name in ("reward", "loss", "grad_norm", "sampled_tokens"):
            assert ours[name] == pytest.approx(theirs[name], abs=1e-4)
    same, doubled = (
        estimate_duration(
            changed(recipe, {"train.prompts_per_step": n * recipe.train.prompts_per_step}), family, None
        )
        for n in (1, 2)
    )
    assert same.step_seconds == pytest.approx(median(metrics["seconds/step"] for metrics in logged[1:]))
    assert same.step_seconds < doubled.step_seconds <= 2 * same.step_seconds and same.train_rows == len(rows)


def test_waiting_for_nodes_is_no_stall(ray_driver, journal, tmp_path):
    prepare(smoke(1), data := tmp_path / "data")
    patience = ["cluster.wait_seconds=5", "train.watchdog.stall_minutes=0.07"]
    recipe = smoke(1, "cluster.cpu_ranks=512", "train.prompts_per_step=512", *patience)
    folders = {"out": tmp_path / "out", "work": tmp_path, "data": data, "checkpoints": tmp_path / "saves"}
    with pytest.raises(UserError, match="cannot be placed after 5 s"):
        train.main(TrainSpec(recipe=recipe, checkpoint=converted(OMNI).folder, **folders), journal)


def test_a_last_save_that_no_rank_reads_is_checked_before_it_becomes_the_result(
    journal, tmp_path, monkeypatch
):
    recipe = smoke(2, "train.parallel.ep=1", EVERY_STEP, "generation.engine=megatron")
    prepare(recipe, data := tmp_path / "data")
    train_in_process(recipe, PreparedData(data).train, saves := tmp_path / "saves")
    folders = {"out": tmp_path / "out", "work": tmp_path / "work", "data": data, "checkpoints": saves}
    spec = TrainSpec(recipe=recipe, checkpoint=converted(OMNI).folder, **folders)

    def stop(_recipe, _checkpoint, save):
        raise InterruptedError(save.name)

    monkeypatch.setattr(train, "start_workers", stop)
    assert train.main(spec, journal)["resumed_from"] == 2
    damage(saves / "step-000002")
    with pytest.raises(InterruptedError, match="step-000001"):
        train.main(spec, journal)


def test_a_shorter_run_in_between_leaves_no_hole_in_the_curves(journal, tmp_path):
    def rewards_told(steps):
        recipe = smoke(steps, *settings)
        journal.begin_attempt()
        train.main(TrainSpec(recipe=recipe, checkpoint=converted(OMNI).folder, **folders), journal)
        return [(entry["step"], entry["metrics"]["reward"]) for entry in journal.read_entries()[0]]

    settings = ["train.parallel.ep=1", EVERY_STEP, "generation.engine=megatron"]
    prepare(recipe := smoke(3, *settings), data := tmp_path / "data")
    history = train_in_process(recipe, PreparedData(data).train, saves := tmp_path / "saves").history
    folders = {"out": tmp_path / "out", "work": tmp_path / "work", "data": data, "checkpoints": saves}
    curve = [(step, metrics["reward"]) for step, metrics in enumerate(history, start=1)]
    assert [rewards_told(steps) for steps in (3, 2, 3)] == [curve, curve[:2], curve]


def test_the_fault_tests_see_a_step_in_the_progress_that_training_reports(tmp_path):
    """They choose the moment of each fault by it, and CI runs none of them."""
    run, journal = RealRun(tmp_path, "watched", [], None, {}), Journal(tmp_path / "training/key/journal")
    journal.begin_attempt()
    journal.progress(2, 4, "starting the trainer and the vllm engine")
    assert run.step_since(0) == 0
    metrics = dict.fromkeys(["reward", "accuracy", "grader_failures", "tmpe", "seconds/step"], 1.0)
    Reporter(journal, Mock(), 4, [], train._describe).log_metrics(3, metrics)
    assert (run.step_since(0), run.step_since(time.time() + 60)) == (3, 0)
