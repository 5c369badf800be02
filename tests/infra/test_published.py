"""Publishing and fetching, on a folder and on a real S3 server."""

import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import boto3
import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.publishing.bundle import bundle
from omnigrpo.core.publishing.location import copy_verified
from omnigrpo.infra.mlflow.model_uris import fetch, location
from omnigrpo.infra.storage import s3_models
from omnigrpo.infra.storage.s3 import Prefix, S3Remote
from omnigrpo.infra.storage.s3_models import PART_BYTES, S3Location
from omnigrpo.pipelines.publish import put_with_retries
from tests.support.disks import small_disk
from tests.support.http import proxy
from tests.support.link import Link

WEIGHTS = bytes(range(256)) * 40_000  # more than one part of a multipart upload
KILLED_IN_THE_THIRD_FILE = """
import os, pathlib, pickle, signal, sys
from omnigrpo.core.publishing.location import copy_verified
files, manifest = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
def copy(name, file):
    if name == list(manifest.files)[2]:
        file.write_bytes(files[name].read_bytes()[:3])
        os.kill(os.getpid(), signal.SIGKILL)
    file.write_bytes(files[name].read_bytes())
copy_verified(manifest, copy, pathlib.Path(sys.argv[2]))
"""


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


@pytest.fixture
def large(model, tmp_path):
    (tmp_path / "export/model.safetensors").write_bytes(random.Random(0).randbytes(5 * PART_BYTES + 1))
    return bundle(tmp_path / "export", "the card", {"model": "a"}, tmp_path / "extras")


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
        list(pool.map(lambda place: put_with_retries(place, *model), [location(uri) for _ in range(3)]))
    assert fetch(uri, tmp_path / "fetched").manifest == model[1]


def test_a_copy_that_goes_wrong_shows_no_model_and_a_retry_completes(uri, model, tmp_path):
    files, manifest = model
    with pytest.raises((OSError, UserError), match="checksum"):
        location(uri).put(files | {"model.safetensors": files["config.json"]}, manifest)
    with pytest.raises(UserError, match="no published model"):
        fetch(uri, tmp_path / "fetched")
    location(uri).put(files, manifest)
    assert (fetch(uri, tmp_path / "fetched").folder / "model.safetensors").read_bytes() == WEIGHTS


def test_an_upload_that_is_cut_shows_no_model_and_continues_with_the_parts_it_lacks(
    bucket, large, monkeypatch, tmp_path
):
    uri, size = f"s3://{bucket}/model", large[0]["model.safetensors"].stat().st_size
    monkeypatch.setattr(s3_models, "TRANSFERS_AT_ONCE", 1)  # so that whole parts arrive before the cut
    with Link(os.environ["AWS_ENDPOINT_URL"]) as link:
        with monkeypatch.context() as through_the_link:
            through_the_link.setenv("AWS_ENDPOINT_URL", link.url)
            place = location(uri)
        link.cut(after_bytes=3.5 * PART_BYTES)
        with pytest.raises(ConnectionError, match="was cut"):
            place.put(*large)
        with pytest.raises(UserError, match="no published model"):
            fetch(uri, tmp_path / "fetched")
        link.mend()
        before = link.bytes_sent
        place.put(*large)
        assert link.bytes_sent - before < size - 2.9 * PART_BYTES
    assert fetch(uri, tmp_path / "fetched").manifest == large[1]
    assert not boto3.client("s3").list_multipart_uploads(Bucket=bucket).get("Uploads")


def test_a_copy_that_is_killed_shows_no_model_and_continues_with_the_files_it_lacks(model, tmp_path):
    files, manifest = model
    folder, copied = tmp_path / "models/1", []
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(model))
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_IN_THE_THIRD_FILE, tmp_path / "model.pickle", folder]
    )
    assert (killed.returncode, folder.exists()) == (-signal.SIGKILL, False)
    copy_verified(
        manifest, lambda name, file: copied.append(name) or shutil.copyfile(files[name], file), folder
    )
    assert copied == list(manifest.files)[2:]
    assert (list(folder.parent.iterdir()), location(str(folder)).holds(manifest.key)) == ([folder], True)


def test_a_full_disk_shows_no_model_gets_its_space_back_and_a_retry_completes(model, tmp_path):
    with small_disk(tmp_path / "disk", megabytes=16) as disk:
        (disk / "other").write_bytes(WEIGHTS)
        with pytest.raises(OSError, match="No space left"):
            location(str(disk / "model")).put(*model)
        assert list(disk.iterdir()) == [disk / "other"]
        (disk / "other").unlink()
        location(str(disk / "model")).put(*model)
        assert fetch(str(disk / "model"), tmp_path / "fetched").manifest == model[1]


def test_lineage_is_published_with_the_model(uri, model, tmp_path):
    (tmp_path / "lineage").mkdir()
    (tmp_path / "lineage/rows.txt").write_text("rows")
    location(uri).put(*bundle(tmp_path / "export", "card", {}, tmp_path / "extras", tmp_path / "lineage"))
    assert "lineage/rows.txt" in (fetch(uri, tmp_path / "fetched").folder / "SHA256SUMS").read_text()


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


@pytest.mark.parametrize("may_abort", [True, False])
def test_an_upload_that_met_a_conflict_is_not_continued(may_abort, bucket, model, monkeypatch, tmp_path):
    """SeaweedFS gives no 409, so a proxy does: as at AWS, that upload can then never be completed."""
    spoilt = []

    def intercept(request):
        upload = parse_qs(urlsplit(request.path).query).get("uploadId")
        if upload and request.command == "POST" and spoilt in ([], upload):
            spoilt[:] = upload
            return 409, b"<Error><Code>ConditionalRequestConflict</Code></Error>"
        if upload and request.command == "DELETE" and not may_abort:
            return 403, b"<Error><Code>AccessDenied</Code></Error>"
        return None

    uploads = partial(boto3.client("s3").list_multipart_uploads, Bucket=bucket)
    with proxy(os.environ["AWS_ENDPOINT_URL"], intercept) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        place = location(uri := f"s3://{bucket}/model")
        with pytest.raises(ConnectionError, match="ConditionalRequestConflict"):
            place.put(*model)
        assert len(uploads().get("Uploads", [])) == (0 if may_abort else 1)
        place.put(*model)
        assert fetch(uri, tmp_path / "fetched").manifest == model[1]


def test_a_bucket_is_writable_only_if_a_write_succeeds_and_the_check_leaves_nothing(bucket, become_reader):
    with ThreadPoolExecutor() as pool:  # as the doctor's nodes do
        list(pool.map(S3Location.check_writable, [location(f"s3://{bucket}/models") for _ in range(6)]))
    become_reader()
    assert Prefix(f"s3://{bucket}").listing() == {}
    with pytest.raises(UserError, match=r"AccessDenied.*PutObject"):
        location(f"s3://{bucket}/models").check_writable()


def test_requests_are_signed_for_aws_region(bucket, monkeypatch):
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    signatures = []
    with proxy(
        os.environ["AWS_ENDPOINT_URL"], lambda it: signatures.append(it.headers["Authorization"])
    ) as s3:
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
        Prefix(f"s3://{bucket}").listing()
    assert "/eu-north-1/s3/" in signatures[0]


def test_a_missing_bucket_is_refused(bucket):
    with pytest.raises(UserError, match="Check the bucket"):
        location(f"s3://{bucket}-not/models").check_writable()


@pytest.mark.parametrize("wrong", [{"AWS_ENDPOINT_URL": "127.0.0.1:9000"}, {"AWS_PROFILE": "absent"}])
def test_settings_that_boto3_cannot_start_from_are_refused(wrong, monkeypatch):
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)  # it remembers the profile
    for name, value in wrong.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=f"{value}.*{name}"):
        location("s3://bucket/models")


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
