"""Real jobs, on the shared cluster taken as an existing one."""

import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from omnigrpo.core.errors import UserError, WatchdogError
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.jobs.folder import JobFolder, Outcome
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.runtime import JobError
from omnigrpo.infra.runtimes.choice import open_runtime
from omnigrpo.infra.storage.in_use_locks import holding
from omnigrpo.infra.storage.retention import clean
from omnigrpo.tasks.stages.job_monitor import JobCallbacks
from omnigrpo.tasks.stages.keys import StageJob
from omnigrpo.tasks.stages.runner import job_request, open_runner
from tests.support.disks import small_disk
from tests.support.processes import eventually
from tests.support.scripted_stage import ScriptedSpec


@pytest.fixture
def cluster(ray_cluster, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS")
    return ClusterSettings(runtime="ray", address=ray_cluster.jobs_url)


@pytest.fixture
def job(tmp_path):
    fields = {"recipe": Recipe(), "control": tmp_path}
    return StageJob("scripted", {"test": str(tmp_path)}, "tests.support.scripted_stage", ScriptedSpec, fields)


def build(cluster, job, **callbacks):
    with open_runner(cluster) as runner:
        return runner.build(job, "scripted", JobCallbacks(**callbacks))


def runs(tmp_path):
    return len((tmp_path / "runs").read_text()) if (tmp_path / "runs").exists() else 0


def test_concurrent_runners_run_one_job_and_a_damaged_result_is_rebuilt(cluster, job, tmp_path):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: build(cluster, job), range(2)))
    assert (sorted(result.reused for result in results), runs(tmp_path)) == ([False, True], 1)
    assert not job.slot.staging.exists()

    unreachable = ClusterSettings(runtime="ray")
    assert build(unreachable, job).reused

    (job.slot.folder / "made-by-1").write_text("rot")
    assert not build(cluster, job).reused
    assert (job.slot.folder / "made-by-1").read_text() == "data"


def test_a_jobs_log_is_not_cleaned_until_its_flow_has_ended(cluster, job, tmp_path, monkeypatch):
    monkeypatch.setenv("OMNIGRPO_HOME", str(tmp_path / "home"))
    everything = Recipe(retention={"days": 0})
    with holding():
        build(cluster, job)
        [log] = tmp_path.glob("home/logs/*.log")
        assert clean(everything).kept == {log: "a run is using it"} and "working" in log.read_text()
    assert list(clean(everything).removed) == [log]


def test_a_crash_commits_nothing_and_the_next_job_resumes_its_work(cluster, job, tmp_path):
    (tmp_path / "crash").touch()
    with pytest.raises(JobError, match="job failed: ZeroDivisionError: a fault of ours"):
        build(cluster, job)
    assert not job.slot.folder.exists()
    (tmp_path / "crash").unlink()
    log = []
    result = build(cluster, job, log=log.append)
    assert result.summary == {"attempts": 2}
    assert [file.name for file in result.folder.glob("made-by-*")] == ["made-by-2"]
    assert "".join(log).splitlines().count("working") == 1
    assert "ZeroDivisionError" not in "".join(log)


@pytest.mark.parametrize("ending", ["crashed", "was killed with its flow"])
def test_a_job_never_shows_the_progress_of_the_one_that(ending, cluster, job, tmp_path):
    if ending == "crashed":
        (tmp_path / "crash").touch()
        with pytest.raises(JobError):
            build(cluster, job)
        (tmp_path / "crash").unlink()
    else:
        (journal := JobFolder(job.slot.staging).journal).begin_attempt()
        journal.progress(1)
        (JobFolder(job.slot.staging).work / "1").mkdir(parents=True)
    shown = []
    assert build(cluster, job, progress=shown.append).summary == {"attempts": 2}
    assert shown and 1 not in {it.done for it in shown}


def test_a_job_is_resumed_for_as_long_as_each_crash_leaves_a_later_save(cluster, job, tmp_path):
    (tmp_path / "crash").touch()
    (tmp_path / "save").write_text("2")
    (tmp_path / "checkpoints/step-999999").mkdir(parents=True)  # of a longer run
    log, launches = [], []
    with pytest.raises(JobError, match="a fault of ours"):
        build(
            cluster,
            dataclasses.replace(job, history=tmp_path),
            log=log.append,
            launching=lambda: launches.append(1),
        )
    assert runs(tmp_path) == len(launches) == 3  # the night's budget is asked before each
    assert re.findall(r"It has saved step (\d+)", "".join(log)) == ["1", "2"]


def test_a_crash_on_a_full_disk_says_so_whatever_the_job_said(cluster, job, tmp_path):
    (tmp_path / "crash").touch()
    with small_disk(tmp_path / "saves", megabytes=2) as disk:
        (disk / "other").write_bytes(bytes(3 << 19))
        with pytest.raises(JobError, match=f"No space left on device in {disk}.*\n.*a fault of ours"):
            build(cluster, dataclasses.replace(job, history=disk))


def test_a_secret_in_a_crash_reaches_no_message_and_no_log(cluster, job, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token := "hf_not_for_the_log")
    (tmp_path / "leak").write_text(f"401 for {token}")
    log = []
    with pytest.raises(JobError, match=r"401 for \[redacted\]") as error:
        build(cluster, job, log=log.append)
    kept = Path(str(error.value).rpartition("The whole log is ")[2]).read_text()
    assert kept == "".join(log)
    assert "401 for [redacted]" in kept and token not in kept


def test_a_job_that_dies_without_an_error_shows_its_log(cluster, job):
    with pytest.raises(JobError, match="No module named nowhere"):
        build(cluster, dataclasses.replace(job, module="nowhere"))


@pytest.mark.parametrize(("name", "kind"), [("", UserError), ("watchdog", WatchdogError)])
def test_a_workers_refusal_keeps_its_message_and_its_type(cluster, job, tmp_path, name, kind):
    (tmp_path / "refuse").write_text(name)
    with pytest.raises(UserError) as error:
        build(cluster, job)
    assert (error.type, str(error.value)) == (kind, "No rows are left. Add some.")


def test_an_interruption_stops_the_job_and_commits_nothing(cluster, job, tmp_path):
    def interrupt_once_streaming(text):
        if "working" in text.splitlines():
            raise KeyboardInterrupt

    (tmp_path / "hold").touch()
    with pytest.raises(KeyboardInterrupt):
        build(cluster, job, log=interrupt_once_streaming)
    with open_runtime(cluster) as runtime:
        assert runtime.attach(job_request(job, JobFolder(job.slot.staging)).key) is None
    assert not job.slot.folder.exists()


def test_a_job_that_outlived_its_flow_is_attached_to(cluster, job, tmp_path):
    folder = JobFolder(job.slot.staging)
    folder.write_spec(ScriptedSpec(out=folder.out, work=folder.work, **job.fields))
    (tmp_path / "hold").touch()
    with open_runtime(cluster) as runtime:
        assert runtime.submit(job_request(job, folder)).id == runtime.submit(job_request(job, folder)).id
    eventually(lambda: folder.journal.size)
    steps = []
    result = build(
        cluster,
        job,
        log=lambda text: (tmp_path / "hold").unlink(missing_ok=True),
        entries=lambda journal, entries: steps.extend(entry["step"] for entry in entries),
    )
    assert (result.summary, runs(tmp_path), steps) == ({"attempts": 1}, 1, [1])


def test_a_job_that_finished_without_its_flow_is_committed_with_its_image(job):
    folder = JobFolder(job.slot.staging)
    folder.out.mkdir(parents=True)
    folder.write_provenance({"image": "ours"})
    folder.write_outcome(Outcome(summary={"attempts": 1}))
    result = build(ClusterSettings(runtime="ray"), job)
    assert result.summary == {"attempts": 1, "made_by": {"image": "ours"}}


def test_a_longer_run_continues_the_journal_of_a_shorter_one(cluster, job, tmp_path):
    earlier = Journal(tmp_path / "history/journal")
    earlier.begin_attempt()
    earlier.log_metrics(0, {"reward": 0})
    result = build(cluster, dataclasses.replace(job, history=tmp_path / "history"))
    assert [entry["step"] for entry in Journal(result.folder / "journal").read_entries()[0]] == [0, 1]
    assert earlier.size


def test_a_users_folder_is_refused_before_any_job(cluster, job, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/thesis.txt").write_text("years of work")
    with open_runner(cluster) as runner, pytest.raises(UserError, match="never overwritten"):
        runner.build_into(job, tmp_path / "mine")
    assert ((tmp_path / "mine/thesis.txt").read_text(), runs(tmp_path)) == ("years of work", 0)
