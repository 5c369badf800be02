"""The commits that a run comes from, as MLflow tags."""

import json
import os
from importlib.metadata import distribution
from pathlib import Path

import omnigrpo
from omnigrpo.core.git import git

OWN = "mlflow.source.git."  # MLflow's UI shows this commit beside the run


def commit_tags() -> dict[str, str]:
    """omnigrpo's own, and that of the working directory, where recipes and rewards usually live."""
    package = Path(omnigrpo.__file__).resolve().parent
    # An environment inside somebody's repository is not a checkout of omnigrpo.
    is_checkout = bool(git(package, "ls-files", "__init__.py"))
    own = _tags(OWN, package) if is_checkout else _installed_commit()
    return own | _tags("project.", Path())


def _tags(prefix: str, folder: Path) -> dict[str, str]:
    commit = git(folder, "rev-parse", "--verify", "HEAD")
    if not commit or (changes := git(folder, "status", "--porcelain")) is None:
        return {}
    return {f"{prefix}commit": commit, f"{prefix}dirty": str(bool(changes)).lower()}


def _installed_commit() -> dict[str, str]:
    """As the installer noted it, or the image's build."""
    origin = json.loads(distribution("omnigrpo").read_text("direct_url.json") or "{}")
    noted = origin.get("vcs_info", {}).get("commit_id") or os.environ.get("OMNIGRPO_COMMIT", "")
    commit, dirty, _ = noted.partition("-dirty")  # as `git describe` marks it
    tags = {f"{OWN}commit": commit} if commit else {}
    return tags | ({f"{OWN}dirty": "true"} if dirty else {})
