"""Identifies the code that runs: a hash of the package, and the commits that it comes from."""

import hashlib
import json
import os
from importlib.metadata import distribution
from pathlib import Path

import omnigrpo
from omnigrpo.core.errors import UserError
from omnigrpo.core.git import git

CODE_VARIABLE = "OMNIGRPO_CODE"
INSTALLED = Path(omnigrpo.__file__).parent
PACKAGES_OF_JOBS = ("core", "infra", "pipelines")
GIT_TAGS = "mlflow.source.git."  # MLflow's UI shows this commit beside the run


def code_fingerprint(root: Path = INSTALLED) -> str:
    checksum = hashlib.sha256()
    for package in PACKAGES_OF_JOBS:
        for file in sorted((root / package).rglob("[!.]*.py")):
            checksum.update(f"{file.relative_to(root)}\0".encode() + file.read_bytes() + b"\0")
    return checksum.hexdigest()[:12]


def check_same_code() -> None:
    """Refuse to run a job whose code differs from that of the flow that submitted it."""
    if (expected := os.environ.get(CODE_VARIABLE)) and expected != (found := code_fingerprint()):
        raise UserError(
            f"The job's omnigrpo (code {found}, in {INSTALLED}) is not the flow's "
            f"(code {expected}). Build the image again with `make image`, or install the flow's version "
            "on the cluster."
        )


def check_not_shadowed() -> None:
    """Refuse a different omnigrpo in the working directory, which local jobs would import first."""
    here = Path("omnigrpo")
    is_another = (here / "__init__.py").is_file() and not here.samefile(INSTALLED)
    if is_another and code_fingerprint(here) != code_fingerprint():
        raise UserError(
            f"Jobs would run the omnigrpo in {here.resolve()}, which differs from this one, in {INSTALLED}. "
            "Run from another folder, or use that checkout's own .venv/bin/omnigrpo."
        )


def commit_tags() -> dict[str, str]:
    """Return MLflow tags for omnigrpo's commit and the working directory's, where recipes usually live."""
    package = Path(omnigrpo.__file__).resolve().parent
    # An environment inside somebody's repository is not a checkout of omnigrpo.
    is_checkout = bool(git(package, "ls-files", "__init__.py"))
    own = _tags(GIT_TAGS, package) if is_checkout else _installed_commit()
    return own | _tags("project.", Path())


def _tags(prefix: str, folder: Path) -> dict[str, str]:
    commit = git(folder, "rev-parse", "--verify", "HEAD")
    if not commit or (changes := git(folder, "status", "--porcelain")) is None:
        return {}
    return {f"{prefix}commit": commit, f"{prefix}dirty": str(bool(changes)).lower()}


def _installed_commit() -> dict[str, str]:
    """Return the tags for the commit that the installer or the image's build recorded."""
    origin = json.loads(distribution("omnigrpo").read_text("direct_url.json") or "{}")
    noted = origin.get("vcs_info", {}).get("commit_id") or os.environ.get("OMNIGRPO_COMMIT", "")
    commit, dirty, _ = noted.partition("-dirty")  # as `git describe` marks it
    tags = {f"{GIT_TAGS}commit": commit} if commit else {}
    return tags | ({f"{GIT_TAGS}dirty": "true"} if dirty else {})
