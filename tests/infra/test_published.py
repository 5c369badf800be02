"""Publishing and fetching, on a folder and on a real S3 server."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.publishing.bundle import bundle
from omnigrpo.infra.published import fetch, location
from omnigrpo.infra.s3 import Prefix, S3Remote

WEIGHTS = bytes(range(256)) * 40_000  # more than one part of a multipart upload


@pytest.fixture(params=["folder", "s3"])
def uri(request, tmp_path):
    if request.param == "s3":
        return f"s3://{request.getfixturevalue('bucket')}/models/nightly/1"
    return str(tmp_path / "models/nightly/1")


@pytest.fixture
def model(tmp_path):
    folder, extras = tmp_path / "export", tmp_path / "extras"
    for made in (folder / "templates", folder / ".cache", extras):
        made.mkdir(parents=True)
    (folder / "model.safetensors").write_bytes(WEIGHTS)
    for name in ("config.json", "templates/chat.jinja", "manifest.json", "README.md", ".cache/token"):
        (folder / name).write_text(name)
    return bundle(folder, "the card", {"model": "a"}, extras)


def tamper(uri, name, content):
    if not uri.startswith("s3://"):
        return Path(uri, name).write_bytes(content) if content else Path(uri, name).unlink()
    place = {"Bucket": Prefix(uri).bucket, "Key": Prefix(uri).key(name)}
    return (
        boto3.client("s3").put_object(**place, Body=content)
        if content
        else boto3.client("s3").delete_object(**place)
    )


def test_what_is_fetched_is_what_was_published(uri, model, tmp_path):
    location(uri).put(*model)
    folder = fetch(uri, tmp_path / "fetched").folder
    assert (folder / "model.safetensors").read_bytes() == WEIGHTS
    assert (folder / "README.md").read_text() == "the card"
    assert not (folder / ".cache").exists()
    checked = subprocess.check_output(["sha256sum", "--check", "SHA256SUMS"], cwd=folder, text=True)
    assert checked.count(": OK") == 4


def test_runs_that_publish_at_once_leave_one_intact_model(uri, model, tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda place: place.put(*model), [location(uri) for _ in range(3)]))
    assert fetch(uri, tmp_path / "fetched").manifest == model[1]


def test_a_copy_that_goes_wrong_shows_no_model_and_a_retry_completes(uri, model, tmp_path):
    files, manifest = model
    with pytest.raises((OSError, UserError), match="checksum"):
        location(uri).put(files | {"model.safetensors": files["config.json"]}, manifest)
    with pytest.raises(UserError, match="no published model"):
        fetch(uri, tmp_path / "fetched")
    location(uri).put(files, manifest)
    assert (fetch(uri, tmp_path / "fetched").folder / "model.safetensors").read_bytes() == WEIGHTS


def test_another_model_is_never_overwritten(uri, model, tmp_path):
    location(uri).put(*model)
    with pytest.raises(UserError, match="never overwritten"):
        location(uri).put(*bundle(tmp_path / "export", "another card", {"model": "b"}, tmp_path / "extras"))
    assert (fetch(uri, tmp_path / "fetched").folder / "README.md").read_text() == "the card"


def test_a_changed_file_fails_the_fetch_and_leaves_nothing(uri, model, tmp_path):
    location(uri).put(*model)
    tamper(uri, "config.json", b"changed")
    with pytest.raises(UserError, match=r"config\.json does not match its checksum"):
        fetch(uri, tmp_path / "downloads/model")
    assert list((tmp_path / "downloads").iterdir()) == []


def test_a_missing_file_is_noticed_before_reuse(uri, model):
    location(uri).put(*model)
    assert location(uri).holds(model[1].key)
    tamper(uri, "config.json", None)
    with pytest.raises(UserError, match="damaged"):
        location(uri).holds(model[1].key)


def test_a_missing_bucket_is_refused(bucket):
    with pytest.raises(UserError, match="Check the bucket"):
        location(f"s3://{bucket}-not/models").check_writable()


def test_a_data_prefix_is_mirrored_and_its_identity_follows_its_content(bucket):
    uri, remote = f"s3://{bucket}/data", S3Remote()
    with pytest.raises(UserError, match="nothing under"):
        remote.identity(uri)
    tamper(uri, "images/a.png", b"old")
    before = remote.identity(uri)
    tamper(uri + "-sibling", "b.png", b"not ours")
    assert remote.identity(uri) == before
    assert (remote.fetch(uri) / "images/a.png").read_bytes() == b"old"
    tamper(uri, "images/a.png", b"new")
    assert remote.identity(uri) != before
    assert (remote.fetch(uri) / "images/a.png").read_bytes() == b"new"
