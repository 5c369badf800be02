from pathlib import Path

from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.runtime import JobRequest
from omnigrpo.infra.jobs.specs import PublishSpec, Spec
from omnigrpo.infra.runtimes.mounts import Mount, job_mounts


def mounts(folder, overrides, *more, kind=Spec, **fields):
    job = JobFolder(folder)
    job.write_spec(kind(recipe=load_recipe("smoke", overrides), out=job.out, work=job.work, **fields))
    return {mount.path: mount.writable for mount in job_mounts(JobRequest("key", "module", folder), *more)}


def test_a_job_reads_what_its_recipe_names_and_writes_only_its_own(tmp_path, session_home):
    for file in ("model/config.json", "data/rows.csv", "code/reward.py"):
        (tmp_path / file).parent.mkdir()
        (tmp_path / file).touch()
    overrides = [
        f"model.source={tmp_path}/model",
        f"data.source={tmp_path}/data/rows.csv",
        f"rewards.accuracy={tmp_path}/code/reward.py:mine",
        f"publish.uri={tmp_path}/published",
    ]
    read = {tmp_path / name: False for name in ("model", "data", "code/reward.py")}
    assert mounts(session_home / "job", overrides) == read | {session_home: True}

    publishing = mounts(tmp_path / "job", overrides, kind=PublishSpec, uri="", card="", inputs={})
    assert publishing == read | dict.fromkeys([session_home, tmp_path / "job", tmp_path / "published"], True)
    assert (tmp_path / "published").is_dir()


def test_a_read_only_mount_does_not_take_the_jobs_folder_from_it(tmp_path):
    found = mounts(tmp_path / "job", [], Mount.parse(f"{tmp_path}:ro"))
    assert (found[tmp_path], found[tmp_path / "job"]) == (False, True)
    assert list(found).index(tmp_path) < list(found).index(tmp_path / "job")


def test_a_file_near_the_root_does_not_hide_a_folder_of_the_image(tmp_path):
    assert Path("/etc/hosts") in mounts(tmp_path, ["data.source=/etc/hosts"])
