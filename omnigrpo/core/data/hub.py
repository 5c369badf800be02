"""Data sets on the Hugging Face hub, always at one commit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from omnigrpo.core import hub_client
from omnigrpo.core.errors import UserError

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(?:@.+)?")


def pin(source: str) -> str:
    """`owner/name@commit`, for whatever branch or tag `source` names now, or named when last online."""
    repo, _, revision = source.partition("@")
    with _explained(source):
        return f"{repo}@{hub_client.resolve_commit(repo, revision or None, 'dataset')}"


def download(source: str) -> Path:
    repo, _, commit = pin(source).partition("@")
    with _explained(source):
        return hub_client.download(repo, commit, "dataset")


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
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise UserError(
            f"{source} is not a path here, and getting it from the hub failed: {error}\n"
            "Check the path and the connection."
        ) from error
