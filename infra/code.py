"""Whether a job runs the same omnigrpo as its flow. Results are keyed by the flow's code, so it must."""

import hashlib
import os
from pathlib import Path

import omnigrpo
from omnigrpo.core.errors import UserError

EXPECTED = "OMNIGRPO_CODE"
INSTALLED = Path(omnigrpo.__file__).parent
PACKAGES_OF_JOBS = ("core", "infra", "pipelines")


def code_fingerprint(root: Path = INSTALLED) -> str:
    checksum = hashlib.sha256()
    for package in PACKAGES_OF_JOBS:
        for file in sorted((root / package).rglob("[!.]*.py")):
            checksum.update(f"{file.relative_to(root)}\0".encode() + file.read_bytes() + b"\0")
    return checksum.hexdigest()[:12]


def check_same_code() -> None:
    """Call this in a job."""
    if (expected := os.environ.get(EXPECTED)) and expected != (found := code_fingerprint()):
        raise UserError(
            f"The job's omnigrpo (code {found}, in {INSTALLED}) is not the flow's "
            f"(code {expected}). Build the image again with `make image`, or install the flow's version "
            "on the cluster."
        )


def check_not_shadowed() -> None:
    """For jobs that start in our working directory, where Python and Ray look first."""
    here = Path("omnigrpo")
    is_another = (here / "__init__.py").is_file() and not here.samefile(INSTALLED)
    if is_another and code_fingerprint(here) != code_fingerprint():
        raise UserError(
            f"Jobs would run the omnigrpo in {here.resolve()}, which differs from this one, in {INSTALLED}. "
            "Run from another folder, or use that checkout's own .venv/bin/omnigrpo."
        )
