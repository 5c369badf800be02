"""Pins and downloads hub repositories, and waits out the hub's rate limit."""

import contextlib
import sys
from collections.abc import Sequence
from functools import partial
from http import HTTPStatus
from pathlib import Path

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

QUICK_ATTEMPTS = 3  # three seconds in all, so that `plan` still gets an answer from the cache
MAX_ATTEMPTS = 12  # six minutes in all: the hub counts requests in windows of five


def resolve_commit(repo: str, revision: str | None, repo_type: str) -> str:
    """Return the commit that `revision` names, or the cached one if the hub cannot be asked."""
    from huggingface_hub import HfApi, errors

    resolve = partial(HfApi().resolve_revision, repo, repo_type=repo_type, revision=revision)
    try:
        return _retrying(QUICK_ATTEMPTS)(resolve).resolved
    except errors.HfHubHTTPError as error:
        if not _is_rate_limit(error):  # in an outage, the client falls back to the cache by itself
            raise
    with contextlib.suppress(errors.RevisionResolutionError):
        commit = resolve(local_files_only=True).resolved
        print(f"The hub is rate-limiting, so {repo} stays at its cached commit {commit}.", file=sys.stderr)
        return commit
    return _retrying(MAX_ATTEMPTS)(resolve).resolved


def download(repo: str, commit: str, repo_type: str, patterns: Sequence[str] | None = None) -> Path:
    """Return the cache's folder for a commit, with every file that matches `patterns` in it."""
    from huggingface_hub import HfApi, snapshot_download

    where = {"repo_id": repo, "repo_type": repo_type, "revision": commit}
    fetch = partial(snapshot_download, **where, allow_patterns=patterns and list(patterns))

    def attempt() -> Path:
        folder = Path(fetch())
        # If it cannot list the commit's files, the client returns whichever of them it has.
        if not (folder.parents[1] / "trees" / f"{folder.name}.json").exists():
            try:
                list(HfApi().list_repo_tree(repo, repo_type=repo_type, revision=commit))
            except Exception as error:  # the hub's client lets its HTTP library's errors through
                if _is_rate_limit(error):
                    raise
                return folder  # offline, the cache is all there is
            fetch()
        return folder

    return _retrying(MAX_ATTEMPTS)(attempt)


def download_file(repo: str, name: str, revision: str | None) -> Path:
    """Return one file of a model. Under a rate limit, the client takes a cached one by itself."""
    from huggingface_hub import hf_hub_download

    return Path(_retrying(MAX_ATTEMPTS)(hf_hub_download, repo, name, revision=revision))


def _retrying(attempts: int) -> Retrying:
    return Retrying(
        retry=retry_if_exception(_is_rate_limit),
        stop=stop_after_attempt(attempts),
        wait=wait_exponential(max=60),
        reraise=True,
    )


def _is_rate_limit(error: BaseException | None) -> bool:
    """Return whether an error was caused by HTTP 429, which the hub's client may wrap in other errors."""
    if error is None:
        return False
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status == HTTPStatus.TOO_MANY_REQUESTS or _is_rate_limit(error.__cause__)
