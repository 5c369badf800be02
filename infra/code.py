"""Whether a job runs the same omnigrpo as its flow. Results are keyed by the flow's code, so it must."""

import hashlib
import os
from pathlib import Path

import omnigrpo
from omnigrpo.core.errors import UserError

EXPECTED = "OMNIGRPO_CODE"
PACKAGES_OF_JOBS = ("core", "infra", "pipelines")


def code_fingerprint() -> str:
    root, checksum = Path(omnigrpo.__file__).parent, hashlib.sha256()
    for package in PACKAGES_OF_JOBS:
        for file in sorted((root / package).rglob("[!.]*.py")):
            checksum.update(f"{file.relative_to(root)}\0".encode() + file.read_bytes() + b"\0")
    return checksum.hexdigest()[:12]


def check_same_code() -> None:
    """Call this in a job."""
    if (expected := os.environ.get(EXPECTED)) and expected != (found := code_fingerprint()):
        raise UserError(
            f"The job's omnigrpo (code {found}, in {Path(omnigrpo.__file__).parent}) is not the flow's "
            f"(code {expected}). Build the image again with `make image`, or install the flow's version "
            "on the cluster."
        )
