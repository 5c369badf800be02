"""Reads S3 and compatible stores, with boto3's usual settings (AWS_ENDPOINT_URL, profiles, roles)."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from omnigrpo.core.errors import UserError
from omnigrpo.core.results.files import inside
from omnigrpo.core.results.manifest import digest
from omnigrpo.infra.host.environment import adopt_aws_region
from omnigrpo.infra.host.home import home
from omnigrpo.infra.storage.in_use_locks import hold

TRANSFERS_AT_ONCE = 8


@dataclass(frozen=True)
class Prefix:
    """The objects under one `s3://bucket/prefix`, by their names below it."""

    uri: str

    @property
    def bucket(self) -> str:
        return self.uri.removeprefix("s3://").partition("/")[0]

    def key(self, name: str = "") -> str:
        prefix = self.uri.removeprefix("s3://").partition("/")[2].strip("/")
        return f"{prefix}/{name}" if prefix else name

    @cached_property
    def client(self) -> Any:
        import boto3  # slow, and most runs touch no bucket
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError

        adopt_aws_region()
        config = Config(
            connect_timeout=10,
            max_pool_connections=2 * TRANSFERS_AT_ONCE,
            request_checksum_calculation="when_required",  # we send MD5s, which every server takes
            retries={"mode": "standard"},
        )
        try:
            return boto3.client("s3", config=config)
        except (BotoCoreError, ValueError) as error:
            raise UserError(
                f"Cannot use {self.uri}: {error}. Check AWS_PROFILE, and that AWS_ENDPOINT_URL starts with "
                "http:// or https://."
            ) from None

    def listing(self) -> dict[str, tuple[str, int]]:
        """Return each object's ETag and size, by name."""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=self.key())
        return {
            item["Key"].removeprefix(self.key()): (item["ETag"], item["Size"])
            for page in pages
            for item in page.get("Contents", [])
            if not item["Key"].endswith("/")
        }

    def download(self, name: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self.client.download_file(self.bucket, self.key(name), str(file))

    @contextmanager
    def refusing_errors(self) -> Iterator[None]:
        """Turn boto3's errors into UserErrors. At first contact, most mean a wrong address or key."""
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (BotoCoreError, ClientError) as error:
            raise UserError(
                f"Cannot use {self.uri}: {error}. Check the bucket, AWS_ENDPOINT_URL and your credentials."
            ) from None


class S3Remote:
    """Mirrors data sources from a bucket under OMNIGRPO_HOME."""

    def identity(self, uri: str) -> str:
        return digest(self._listing(Prefix(uri)))

    def fetch(self, uri: str) -> Path:
        prefix = Prefix(uri)
        listing = self._listing(prefix)
        # Named by content, so a file that is there is the right one: boto3 renames it into place.
        mirror = home() / "mirrors" / digest(listing)
        hold(mirror)
        files = {name: inside(mirror, name) for name in listing}
        mirror.mkdir(parents=True, exist_ok=True)
        with FileLock(mirror.with_suffix(".lock")), ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            missing = {name: file for name, file in files.items() if not file.exists()}
            list(pool.map(prefix.download, missing.keys(), missing.values()))
        return mirror

    def _listing(self, prefix: Prefix) -> dict[str, tuple[str, int]]:
        with prefix.refusing_errors():
            listing = prefix.listing()
        if not listing:
            raise UserError(f"There is nothing under {prefix.uri}. Check the prefix.")
        return listing
