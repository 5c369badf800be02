from pathlib import Path

import boto3

from omnigrpo import pipelines
from omnigrpo.core.data.source import open_source, pin_sources
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.specs import PrepareSpec
from omnigrpo.infra.storage import offline
from omnigrpo.infra.storage.offline import data_remote, fetch_inputs
from tests.core.data.test_source import hub  # noqa: F401
from tests.support.data import facts, own_json_lines, recipe_for


def test_data_that_the_host_fetched_is_read_with_no_hub_and_no_bucket(hub, bucket, tmp_path, monkeypatch):  # noqa: F811
    own_json_lines(folder := tmp_path / "own", facts(5))
    for file in filter(lambda file: file.is_file(), folder.rglob("*")):
        boto3.client("s3").upload_file(str(file), bucket, f"data/{file.relative_to(folder)}")
    recipe = recipe_for(f"s3://{bucket}/data", held_out={"shapes": "owner/shapes@v1"})
    data, job = pin_sources(recipe.data), JobFolder(tmp_path / "job")
    job.write_spec(PrepareSpec(recipe=recipe.model_copy(update={"data": data}), out=job.out, work=job.work))
    fetch_inputs("prepare", job.path)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "none")
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)  # it remembers the key
    sources = [data.source, data.held_out["shapes"]]
    layouts = [open_source(source, data, data_remote(job.path), tmp_path) for source in sources]
    assert [sum(1 for part in layout.parts for _ in part.read()) for layout in layouts] == [5, 6]


def test_the_host_fetches_the_weights_for_every_job_that_reads_them():
    jobs = Path(pipelines.__file__).parent.glob("*.py")
    readers = {job.stem for job in jobs if ".weights_folder()" in job.read_text()}
    assert "ask" in readers and readers <= set(offline._READ_WEIGHTS)
