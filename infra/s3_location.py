"""A published model in a bucket. S3 has no rename, so the manifest, written last, is what commits it."""

import hashlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path

from botocore.exceptions import ClientError, HTTPClientError, IncompleteReadError
from botocore.exceptions import ConnectionError as Unreachable

from omnigrpo.core.errors import UserError
from omnigrpo.core.results.manifest import MANIFEST, DamagedManifestError, Manifest
from omnigrpo.infra.s3 import TRANSFERS_AT_ONCE, Prefix
from omnigrpo.infra.s3_upload import Upload

CHUNK_BYTES = 1 << 20
WRITE_CHECK = ".write-check"
CLASHES = ("ConditionalRequestConflict", "InvalidPart", "NoSuchUpload", "PreconditionFailed")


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
                if error.response["Error"].get("Code") not in CLASHES:  # which only a writer is told of
                    raise
            with suppress(self._client.exceptions.NoSuchKey):  # another node's check has removed it
                self._client.get_object(**probe)["Body"].close()
            with suppress(ClientError):
                self._client.delete_object(**probe)

    def read_manifest(self) -> Manifest | None:
        with self._prefix.refusing_errors():
            return self._read_manifest()

    def holds(self, key: str) -> bool:
        """Checks names alone. The bytes were read back when they were put, and are again by `fetch`."""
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
        """`etag` is that of what an attempt that was cut short left under this name."""
        upload = Upload(self._client, self._prefix.bucket, self._prefix.key(name), file, self._abandoned)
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


@contextmanager
def _outages_as_connection_errors(uri: str) -> Iterator[None]:
    try:
        yield
    except (Unreachable, HTTPClientError, IncompleteReadError, ClientError) as error:
        if isinstance(error, ClientError) and not _may_pass(error):
            raise
        raise ConnectionError(f"The upload to {uri} was cut: {error}") from None


def _may_pass(error: ClientError) -> bool:
    """The server's own faults, and a clash with another run that uploads the same file."""
    status = error.response["ResponseMetadata"].get("HTTPStatusCode", 0)
    return status >= HTTPStatus.INTERNAL_SERVER_ERROR or error.response["Error"].get("Code") in CLASHES
