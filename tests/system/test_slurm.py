"""The `slurm` runtime on a real Slurm, whose nodes are offline."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.host.environment import LOOPBACK_ONLY
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.runtime import UNFINISHED, JobRequest, Resources
from omnigrpo.infra.runtimes.slurm.runtime import open_slurm, problems
from tests.support.pausing_stage import PausingSpec
from tests.support.processes import eventually
from tests.support.slurm import HOSTS, slurm_cluster

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[2]
QUICK = {"container": "none", "time_limit_minutes": 30}
SECRETS = {"AWS_SECRET_ACCESS_KEY": "a-key-to-the-bucket", "JUDGE_KEY": "a-key-to-the-judge"}


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def login_node(slurm, monkeypatch):
    for name in LOOPBACK_ONLY:
        monkeypatch.delenv(name)
    for name, value in (slurm.environment | SECRETS | {"OMNIGRPO_SECRETS": "JUDGE_KEY"}).items():
        monkeypatch.setenv(name, value)
    yield
    left = slurm.queue()
    slurm("scancel", "--user=root")
    eventually(lambda: not slurm.queue())
    assert not left


class Stage:
    """A job that runs until `hold` is removed."""

    def __init__(self, control, needs=Resources(), image=None, **slurm):  # noqa: B008
        self.control, self.folder = control, JobFolder(control / "the job's $folder")
        self.cluster = ClusterSettings(runtime="slurm", image=image, slurm=QUICK | slurm)
        self.request = JobRequest(control.name, "tests.support.pausing_stage", self.folder.path, 0, needs)
        spec = PausingSpec(recipe=Recipe(), out=self.folder.out, work=self.folder.work, control=control)
        self.folder.write_spec(spec)
        (control / "hold").touch()

    def submit(self):
        with open_slurm(self.cluster) as runtime:
            self.job = runtime.submit(self.request)
        return self.job

    def start(self, number):
        """What the program saw when it started for that time."""
        file = self.control / "starts"

        def has_started():
            assert self.job.status() in UNFINISHED, self.job.read_log()
            return file.exists() and file.read_text().count("\n") >= number

        eventually(has_started, seconds=300)
        return json.loads(file.read_text().splitlines()[number - 1])

    def finish(self, job):
        (self.control / "hold").unlink()
        return ending(job)


def ending(job):
    eventually(lambda: job.status() not in UNFINISHED)
    return job.status()


def test_a_queued_job_is_one_job_and_scancel_leaves_nothing(slurm, tmp_path):
    blocker = slurm("sbatch", "--parsable", "--nodes=2", "--exclusive", "--wrap=sleep 600")
    stage = Stage(tmp_path, Resources(2, 2), cpu_partition="small", environment={"NCCL_IB_TIMEOUT": 22})
    with ThreadPoolExecutor() as pool:
        job, again = pool.map(lambda _: stage.submit(), range(2))
    assert (job.id, job.status(), sorted(slurm.queue())) == (again.id, "pending", sorted([blocker, job.id]))
    assert "is waiting" in job.read_log()

    slurm("scancel", blocker)
    seen = stage.start(1)
    variables = seen["environment"]
    assert seen["nodes"] == {HOSTS["node1"]: 2, HOSTS["node2"]: 2}
    assert (variables["SLURM_JOB_PARTITION"], variables["NCCL_IB_TIMEOUT"]) == ("main", "22")
    assert (variables["JUDGE_KEY"], variables.get("AWS_SECRET_ACCESS_KEY")) == (SECRETS["JUDGE_KEY"], None)
    eventually(lambda: job.status() == "running")
    processes = slurm.job_processes()
    public = [file.read_text() for file in stage.folder.path.rglob("*") if file.is_file()]
    public += [slurm("scontrol", "show", "job"), *(word for it in processes for word in it.cmdline())]
    for secret in (*SECRETS.values(), variables["RAY_AUTH_TOKEN"]):
        assert secret not in "".join(public)
    scratch = {Path(it.environ()["RAY_TMPDIR"]) for it in processes if it.name() == "raylet"}
    assert [folder.exists() for folder in scratch] == [True, True]

    slurm("scancel", job.id)
    assert ending(job) == "stopped"
    eventually(lambda: not slurm.job_processes() and not any(map(Path.exists, scratch)), seconds=30)


def test_a_job_requeues_itself_after_a_preemption_and_a_time_limit(slurm, tmp_path):
    stage = Stage(tmp_path, Resources(2), save_seconds=200)
    job = stage.submit()
    stage.start(1)
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    stage.start(2)
    slurm.warn_of_the_limit(job.id)
    stage.start(3)
    with open_slurm(stage.cluster) as runtime:
        found = runtime.attach(stage.request.key)
        assert (found.id, stage.finish(found)) == (job.id, "succeeded")
        assert runtime.attach(stage.request.key) is None
    assert stage.folder.read_outcome().summary == {"saves": 2}
    log = found.read_log()
    assert (log.count("working"), log.count("taking the nodes"), log.count("time limit is near")) == (3, 1, 1)


def test_a_job_that_saves_nothing_by_the_limit_is_not_continued(slurm, tmp_path):
    (tmp_path / "deaf").touch()
    stage = Stage(tmp_path, save_seconds=2, cpu_partition="small")
    job = stage.submit()
    assert stage.start(1)["environment"]["SLURM_JOB_PARTITION"] == "small"
    slurm("scancel", "--batch", "--signal=USR1", job.id)  # as Slurm does before the limit
    assert ending(job) == "failed"
    assert "had saved nothing new" in stage.folder.read_outcome().refusal


def test_preemption_with_no_warning_is_survived_but_not_for_ever(slurm, tmp_path):
    stage = Stage(tmp_path, partition="spot")
    job = stage.submit()
    stage.start(1)
    marks = stage.folder.path / "slurm" / "marks"
    marks.write_text("\n".join([marks.read_text()] * 5))  # as after five such allocations
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    assert ending(job) == "failed"
    assert "allocation 2" in job.read_log()
    assert "5 allocations in a row" in stage.folder.read_outcome().refusal


def test_a_pause_that_is_not_slurms_ends_the_job(tmp_path):
    stage = Stage(tmp_path)
    stage.folder.request_pause("the budget is spent")
    assert ending(stage.submit()) == "failed"
    assert stage.folder.read_outcome().paused == "the budget is spent"


def test_what_slurm_cannot_run_is_refused(slurm, tmp_path):
    def found(nodes=1, **settings):
        return problems(ClusterSettings(nodes=nodes, slurm=QUICK | settings))

    assert found() == found(nodes=2) == []
    assert "Invalid partition" in found(partition="nowhere")[0]
    assert "--nodes=3" in found(nodes=3)[0]
    assert "--mem=900G" in found(cpu_flags=["--mem=900G"])[0]
    slurm("scontrol", "update", "NodeName=node2", "State=DRAIN", "Reason=repair")
    assert found(nodes=2) == found(partition="small") == []  # only a longer wait
    slurm("scontrol", "update", "NodeName=node2", "State=RESUME")
    with pytest.raises(UserError, match="Invalid partition"):
        Stage(tmp_path, partition="nowhere").submit()
    job = Stage(tmp_path, time_limit_minutes=61).submit()
    with pytest.raises(UserError, match=r"never start .* Partition(TimeLimit|Config)"):
        ending(job)
    job.cancel()
    assert job.status() == "stopped"


@pytest.mark.skipif(not shutil.which("apptainer"), reason="needs Apptainer, which conda-forge has")
def test_apptainer_runs_a_job_on_two_nodes_through_a_preemption(slurm, tmp_path, monkeypatch):
    """The image is all but empty: this machine's system and Python are mounted into it."""
    monkeypatch.setenv("APPTAINER_NO_PRIVS", "1")  # as for any user but root
    image = tmp_path / "image"
    for name in ("etc", "tmp", "proc", "sys", "dev", "var/tmp", "usr", ".singularity.d/env"):
        (image / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (image / name).symlink_to(f"usr/{name}")
    (image / ".singularity.d/env/90-environment.sh").write_text(f"export PATH={sys.prefix}/bin:/usr/bin")
    mounts = [f"{folder}:ro" for folder in {"/usr", sys.prefix, os.path.realpath(sys.base_prefix), ROOT}]
    stage = Stage(tmp_path, Resources(2), str(image), container="apptainer", mounts=mounts)
    job = stage.submit()
    seen = stage.start(1)
    assert (seen["environment"]["APPTAINER_CONTAINER"], len(seen["nodes"])) == (str(image), 2)
    slurm("scancel", "--signal=TERM", job.id)  # as a preemption begins
    stage.start(2)
    assert stage.finish(job) == "succeeded"
    assert stage.folder.read_outcome().summary == {"saves": 1}
