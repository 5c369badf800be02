"""A published model in a bucket. S3 has no rename, so the manifest, written last, is what commits it."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from botocore.exceptions import ClientError

from omnigrpo.core.errors import UserError
from omnigrpo.core.results.manifest import MANIFEST, DamagedManifestError, Manifest
from omnigrpo.infra.s3 import TRANSFERS_AT_ONCE, Prefix

CHUNK_BYTES = 1 << 20


class S3Location:
    def __init__(self, uri: str):
        self._prefix = Prefix(uri)
        self._client = self._prefix.client

    def check_writable(self) -> None:
        """Only that the bucket answers to our credentials: proving more would leave an object behind."""
        with self._prefix.refusing_errors():
            self._client.list_objects_v2(Bucket=self._prefix.bucket, Prefix=self._prefix.key(), MaxKeys=1)

    def read_manifest(self) -> Manifest | None:
        with self._prefix.refusing_errors():
            try:
                text = self._client.get_object(**self._object(MANIFEST))["Body"].read()
            except self._client.exceptions.NoSuchKey:
                return None
        return Manifest.parse(text, self._prefix.uri)

    def holds(self, key: str) -> bool:
        """Checks names alone. The bytes were read back when they were put, and are again by `fetch`."""
        try:
            manifest = self.read_manifest()
        except DamagedManifestError as error:
            raise self._refusal(f"is damaged: {error}") from None
        if manifest is None:
            return False
        if manifest.key != key:
            raise self._refusal("already holds another model")
        if missing := sorted(manifest.files.keys() - self._prefix.listing().keys()):
            raise self._refusal(f"is damaged: {', '.join(missing[:3])} went missing")
        return True

    def put(self, files: Mapping[str, Path], manifest: Manifest) -> None:
        if self.holds(manifest.key):
            return
        present = self._prefix.listing()

        def upload(name: str) -> None:
            if name in present and self._checksum(name) == manifest.files[name]:
                return  # from an attempt that was cut short
            self._client.upload_file(str(files[name]), self._prefix.bucket, self._prefix.key(name))
            # Read back, because some servers accept a wrong checksum header.
            if self._checksum(name) != manifest.files[name]:
                raise OSError(f"{name} reads back from {self._prefix.uri} with another checksum")

        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            list(pool.map(upload, manifest.files))
        try:
            self._client.put_object(**self._object(MANIFEST), Body=manifest.to_bytes(), IfNoneMatch="*")
        except ClientError:
            if not self.holds(manifest.key):  # else another run published the same model first
                raise

    def download(self, name: str, file: Path) -> None:
        with self._prefix.refusing_errors():
            self._prefix.download(name, file)

    def _checksum(self, name: str) -> str:
        checksum = hashlib.sha256()
        for chunk in self._client.get_object(**self._object(name))["Body"].iter_chunks(CHUNK_BYTES):
            checksum.update(chunk)
        return checksum.hexdigest()

    def _object(self, name: str) -> dict[str, str]:
        return {"Bucket": self._prefix.bucket, "Key": self._prefix.key(name)}

    def _refusal(self, problem: str) -> UserError:
        return UserError(f"{self._prefix.uri} {problem}. It is never overwritten: remove it, and run again.")
