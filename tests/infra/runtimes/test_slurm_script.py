"""What `sbatch` is given. tests/system/test_slurm.py gives it to a real one."""

import shlex
from pathlib import Path

import pytest
from pydantic import ValidationError

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.runtime import JobError, JobRequest, Resources
from omnigrpo.infra.jobs.specs import Spec
from omnigrpo.infra.runtimes.mounts import Mount
from omnigrpo.infra.runtimes.slurm.runtime import Slurm, problems
from omnigrpo.infra.runtimes.slurm.script import batch_script, resource_flags

FOLDER = Path("/shared/it's $(a) {job}")


def step(image, needs, ours=(), **slurm):
    script = batch_script(ClusterSettings(image=image, slurm=slurm), needs, FOLDER, ours)
    return shlex.split(next(line for line in script.splitlines() if line.startswith("srun")))


def test_stages_without_gpus_get_their_own_partition_and_no_whole_node():
    slurm = {"account": 1234, "partition": "gpu", "cpu_partition": "cpu", "flags": ["--reservation=night"]}
    cluster = ClusterSettings(segment_size=2, slurm=slurm)
    training, preparing = (set(resource_flags(cluster, it, True)) for it in (Resources(4, 8), Resources()))
    assert training & preparing == {"--account=1234", "--time=240", "--ntasks-per-node=1", *slurm["flags"]}
    assert training > {"--nodes=4", "--gres=gpu:8", "--partition=gpu", "--exclusive", "--segment=2"}
    assert preparing - training == {"--nodes=1", "--partition=cpu", "--cpus-per-task=16", "--mem=128G"}
    assert "--segment=2" not in resource_flags(cluster, Resources(4, 8), in_blocks=False)


def test_the_qos_is_asked_for_with_or_without_gpus():
    cluster = ClusterSettings(slurm={"qos": "nightly"})
    for needs in (Resources(4, 8), Resources()):
        assert "--qos=nightly" in resource_flags(cluster, needs, True)


def test_each_container_gets_its_image_and_mounts_and_names_stay_text():
    ours = [Mount(FOLDER), Mount(Path("/data"), writable=False)]
    binds = f"{FOLDER}:{FOLDER},/data:/data:ro,/a:/b"
    pyxis = step("/images/our image.sqsh", Resources(), ours, mounts=["/a:/b"])
    assert {"--container-image=/images/our image.sqsh", f"--container-mounts={binds}", str(FOLDER)} < set(
        pyxis
    )
    apptainer = step("host/omnigrpo:cuda", Resources(1, 8), ours, container="apptainer", mounts=["/a:/b"])
    assert apptainer[-8:-4] == ["--nv", f"--bind={binds}", "docker://host/omnigrpo:cuda", "python"]
    with pytest.raises(UserError, match="cannot be mounted"):
        step("image", Resources(), [Mount(Path("/a,/etc:/b"))])


@pytest.mark.parametrize(
    ("slurm", "cause"),
    [
        ({"flags": ["-N 2"]}, "long form"),
        ({"gpu_flags": ["--output=mine"]}, "sets --output itself"),
        ({"mounts": ["data"]}, "as /path"),
        ({"environment": {"HF_TOKEN": "x"}}, "is a secret"),
        ({"time_limit_minutes": 10}, "no time to train"),
    ],
)
def test_settings_that_cannot_work_are_refused(slurm, cause):
    with pytest.raises(ValidationError, match=cause):
        ClusterSettings(slurm=slurm)


def test_all_that_is_missing_is_reported_at_once(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    sbatch, image = problems(ClusterSettings(runtime="slurm", image=str(tmp_path / "none.sqsh")))
    assert "login node" in sbatch and "There is no image" in image


@pytest.mark.parametrize(
    ("cause", "ending"),
    [
        ("Socket timed out on send/recv operation", JobError),
        ("Invalid account or account/partition", UserError),
    ],
)
def test_a_busy_controller_is_worth_a_retry_and_a_refusal_is_not(cause, ending, monkeypatch, tmp_path):
    failing = f"echo 'sbatch: error: Batch job submission failed: {cause}' >&2; exit 1"
    for name, script in {"sbatch": failing, "squeue": ""}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    job = JobFolder(tmp_path / "job")
    job.write_spec(Spec(recipe=Recipe(), out=job.out, work=job.work))
    with pytest.raises(ending, match=cause):
        Slurm(ClusterSettings(slurm={"container": "none"})).submit(JobRequest("key", "stage", job.path))


def test_an_image_file_is_recorded_by_its_content(tmp_path):
    image = tmp_path / "omnigrpo.sif"
    runtime, digests = Slurm(ClusterSettings(image=str(image))), []
    for content in ("abc", "other"):
        image.write_text(content)
        digests.append(runtime.provenance()["image_digest"])
    assert digests[0].startswith("sha256:ba7816bf") and digests[1] != digests[0]
