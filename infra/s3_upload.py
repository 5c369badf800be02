"""Uploads one file in parts. After a cut, the parts that the server already has are not sent again."""

import base64
import contextlib
import hashlib
import math
from concurrent.futures import Executor
from http import HTTPStatus
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError

PART_BYTES = 8 << 20
MOST_PARTS = 10_000


class Upload:
    def __init__(self, client: Any, bucket: str, key: str, file: Path, abandoned: set[str]):
        """`abandoned` has the uploads that must not be continued, and gains this one if it clashes."""
        self._abandoned = abandoned
        self._client, self._object, self._file = client, {"Bucket": bucket, "Key": key}, file
        size = file.stat().st_size
        self._part_bytes = max(PART_BYTES, math.ceil(size / MOST_PARTS))
        self._parts = math.ceil(size / self._part_bytes)

    def run(self, pool: Executor, replacing: str | None) -> None:
        """Writes only over the object with the ETag `replacing`, or where there is none."""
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
        """The parts of an upload that is never completed are stored, and billed, unseen."""
        for upload in self._unfinished() if self._parts > 1 else []:
            self._abort(upload)

    def _abort(self, upload: str) -> None:
        self._abandoned.add(upload)
        with contextlib.suppress(ClientError):  # this has a permission of its own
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
        with contextlib.suppress(ClientError):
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
