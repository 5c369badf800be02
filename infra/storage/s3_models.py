"""Stores a published model in a bucket, by uploads that resume after an interruption.

S3 has no rename, so the manifest, written last, is what commits the model.
"""

import base64
import hashlib
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError, HTTPClientError, IncompleteReadError
from botocore.exceptions import ConnectionError as Unreachable

from omnigrpo.core.errors import UserError
from omnigrpo.core.results.manifest import MANIFEST, DamagedManifestError, Manifest
from omnigrpo.infra.storage.s3 import TRANSFERS_AT_ONCE, Prefix

PART_BYTES = 8 << 20
MOST_PARTS = 10_000
CHUNK_BYTES = 1 << 20
WRITE_CHECK = ".write-check"
CONFLICTS = ("ConditionalRequestConflict", "InvalidPart", "NoSuchUpload", "PreconditionFailed")


class S3Location:
    def __init__(self, uri: str):
        self._prefix = Prefix(uri)
        self._client = self._prefix.client
        self._abandoned: set[str] = set()

    def check_writable(self) -> None:
        """List, write and read as publishing does. Without the right to delete, one empty object stays."""
        probe = self._object(WRITE_CHECK)
        with self._prefix.refusing_errors():
            self._client.list_objects_v2(Bucket=self._prefix.bucket, Prefix=self._prefix.key(), MaxKeys=1)
            try:
                self._client.put_object(**probe, Body=b"", IfNoneMatch="*")
            except ClientError as error:
                if (
                    error.response["Error"].get("Code") not in CONFLICTS
                ):  # only a client that may write gets a conflict
                    raise
            with suppress(self._client.exceptions.NoSuchKey):  # another node's check has removed it
                self._client.get_object(**probe)["Body"].close()
            with suppress(ClientError):
                self._client.delete_object(**probe)

    def read_manifest(self) -> Manifest | None:
        with self._prefix.refusing_errors():
            return self._read_manifest()

    def holds(self, key: str) -> bool:
        """Return whether the model is there. Only names are checked: `put` and `fetch` check the bytes."""
        with self._prefix.refusing_errors():
            return self._holds(key)

    def put(self, files: Mapping[str, Path], manifest: Manifest) -> None:
        with self._prefix.refusing_errors(), _outages_as_connection_errors(self._prefix.uri):
            present = self._prefix.listing()  # first, so that no file of a finished model is ever replaced
            if self._holds(manifest.key):
                return
            with (
                ThreadPoolExecutor(TRANSFERS_AT_ONCE) as parts,
                ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool,
            ):

                def store(name: str) -> None:
                    etag = present[name][0] if name in present else None
                    self._store(name, files[name], manifest.files[name], etag, parts)

                list(pool.map(store, manifest.files))
            try:
                self._client.put_object(**self._object(MANIFEST), Body=manifest.to_bytes(), IfNoneMatch="*")
            except ClientError:
                if not self._holds(manifest.key):  # else another run published the same model first
                    raise

    def download(self, name: str, file: Path) -> None:
        with self._prefix.refusing_errors():
            self._prefix.download(name, file)

    def _read_manifest(self) -> Manifest | None:
        try:
            text = self._client.get_object(**self._object(MANIFEST))["Body"].read()
        except self._client.exceptions.NoSuchKey:
            return None
        return Manifest.parse(text, self._prefix.uri)

    def _holds(self, key: str) -> bool:
        try:
            manifest = self._read_manifest()
        except DamagedManifestError as error:
            raise self._refusal(f"is damaged: {error}") from None
        if manifest is None:
            return False
        if manifest.key != key:
            raise self._refusal("already holds another model")
        if missing := sorted(manifest.files.keys() - self._prefix.listing().keys()):
            raise self._refusal(f"is damaged: {', '.join(missing[:3])} went missing")
        return True

    def _store(self, name: str, file: Path, checksum: str, etag: str | None, parts: Executor) -> None:
        """Upload one file and verify it. `etag` is that of an object that an earlier attempt left."""
        upload = ResumableUpload(
            self._client, self._prefix.bucket, self._prefix.key(name), file, self._abandoned
        )
        if not etag or self._checksum(name) != checksum:
            try:
                upload.run(parts, replacing=etag)
            except ClientError:
                if name not in self._prefix.listing() or self._checksum(name) != checksum:
                    raise  # else another run that publishes this model was quicker
            else:
                # Read back, because some servers accept a wrong checksum header.
                if self._checksum(name) != checksum:
                    raise OSError(f"{name} reads back from {self._prefix.uri} with another checksum")
        upload.discard_leftovers()

    def _checksum(self, name: str) -> str:
        checksum = hashlib.sha256()
        for chunk in self._client.get_object(**self._object(name))["Body"].iter_chunks(CHUNK_BYTES):
            checksum.update(chunk)
        return checksum.hexdigest()

    def _object(self, name: str) -> dict[str, str]:
        return {"Bucket": self._prefix.bucket, "Key": self._prefix.key(name)}

    def _refusal(self, problem: str) -> UserError:
        return UserError(f"{self._prefix.uri} {problem}. It is never overwritten: remove it, and run again.")


class ResumableUpload:
    def __init__(self, client: Any, bucket: str, key: str, file: Path, abandoned: set[str]):
        """`abandoned` holds the ids of uploads that must not be resumed. A conflict adds to it."""
        self._abandoned = abandoned
        self._client, self._object, self._file = client, {"Bucket": bucket, "Key": key}, file
        size = file.stat().st_size
        self._part_bytes = max(PART_BYTES, math.ceil(size / MOST_PARTS))
        self._parts = math.ceil(size / self._part_bytes)

    def run(self, pool: Executor, replacing: str | None) -> None:
        """Upload the file, only over the object with the ETag `replacing`, or where there is none."""
        condition = {"IfMatch": replacing} if replacing else {"IfNoneMatch": "*"}
        if self._parts <= 1:
            self._client.put_object(**self._object, **_body(self._file.read_bytes()), **condition)
            return
        begun = [upload for upload in self._unfinished() if upload not in self._abandoned]
        upload = begun[0] if begun else self._client.create_multipart_upload(**self._object)["UploadId"]
        stored = self._stored_parts(upload) if begun else {}
        numbers = range(1, self._parts + 1)
        parts = list(pool.map(lambda number: self._send(upload, number, stored.get(number)), numbers))
        try:
            self._client.complete_multipart_upload(
                **self._object, UploadId=upload, MultipartUpload={"Parts": parts}, **condition
            )
        except ClientError as error:
            # After a 409, AWS takes only a new upload.
            if error.response["ResponseMetadata"].get("HTTPStatusCode") == HTTPStatus.CONFLICT:
                self._abort(upload)
            raise

    def discard_leftovers(self) -> None:
        """Abort this key's unfinished multipart uploads, whose parts are stored and billed unseen."""
        for upload in self._unfinished() if self._parts > 1 else []:
            self._abort(upload)

    def _abort(self, upload: str) -> None:
        self._abandoned.add(upload)
        with suppress(ClientError):  # this has a permission of its own
            self._client.abort_multipart_upload(**self._object, UploadId=upload)

    def _unfinished(self) -> list[str]:
        bucket, key = self._object.values()
        try:
            listed = self._client.list_multipart_uploads(Bucket=bucket, Prefix=key)
        except ClientError:  # this has a permission of its own; without it, a file starts again
            return []
        return [upload["UploadId"] for upload in listed.get("Uploads", []) if upload["Key"] == key]

    def _stored_parts(self, upload: str) -> dict[int, str]:
        pages = self._client.get_paginator("list_parts").paginate(**self._object, UploadId=upload)
        with suppress(ClientError):
            return {part["PartNumber"]: part["ETag"] for page in pages for part in page.get("Parts", [])}
        return {}

    def _send(self, upload: str, number: int, etag: str | None) -> dict[str, Any]:
        with self._file.open("rb") as file:
            file.seek((number - 1) * self._part_bytes)
            content = file.read(self._part_bytes)
        # A part's ETag is its MD5. Under KMS encryption it is not, and the part is sent again.
        if not etag or etag.strip('"') != hashlib.md5(content, usedforsecurity=False).hexdigest():
            place = {**self._object, "UploadId": upload, "PartNumber": number}
            etag = self._client.upload_part(**place, **_body(content))["ETag"]
        return {"PartNumber": number, "ETag": etag}


def _body(content: bytes) -> dict[str, Any]:
    checksum = hashlib.md5(content, usedforsecurity=False).digest()
    return {"Body": content, "ContentMD5": base64.b64encode(checksum).decode()}


@contextmanager
def _outages_as_connection_errors(uri: str) -> Iterator[None]:
    try:
        yield
    except (Unreachable, HTTPClientError, IncompleteReadError, ClientError) as error:
        if isinstance(error, ClientError) and not _is_transient(error):
            raise
        raise ConnectionError(f"The upload to {uri} was cut: {error}") from None


def _is_transient(error: ClientError) -> bool:
    """Return whether a retry may help: after a server fault, or a conflict with another run's upload."""
    status = error.response["ResponseMetadata"].get("HTTPStatusCode", 0)
    return status >= HTTPStatus.INTERNAL_SERVER_ERROR or error.response["Error"].get("Code") in CONFLICTS
