"""Data sets on the Hugging Face hub, always at one commit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from omnigrpo.core.errors import UserError

HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>.+))?")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def pin(source: str) -> str:
    """`owner/name@commit`, for whatever branch or tag `source` names now."""
    import huggingface_hub as hub

    repo, _, revision = source.partition("@")
    if _COMMIT.fullmatch(revision):
        return source
    with _explained(source):
        if hub.is_offline_mode():
            return f"{repo}@{download(source).name}"
        return f"{repo}@{hub.HfApi().dataset_info(repo, revision=revision or None, timeout=20).sha}"


def download(source: str) -> Path:
    import huggingface_hub as hub

    repo, _, revision = source.partition("@")
    with _explained(source):
        return Path(hub.snapshot_download(repo, repo_type="dataset", revision=revision or None))


@contextmanager
def _explained(source: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.RevisionNotFoundError as error:
        raise UserError(
            f"The hub has no revision {source}. Name a branch, tag or commit that it has."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"{source} is neither a path here nor a data set that the hub shows you. "
            "Check the spelling; for a private or gated one, set HF_TOKEN."
        ) from error
    except UserError:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise UserError(
            f"{source} is not a path here, and getting it from the hub failed: {error}\n"
            "Check the path or the connection; HF_HUB_OFFLINE=1 uses a copy that is already cached."
        ) from error
