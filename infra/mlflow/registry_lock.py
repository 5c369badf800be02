"""Locks a registered model for one writer, among machines that share nothing but MLflow.

MLflow has no compare-and-set. So each writer tags the model with a claim, and goes on only if it then sees
no other: of two that claim at once, at least one sees both, and steps back.
"""

import contextlib
import os
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

CLAIM_TAG = "omnigrpo.claim."
STALE_SECONDS = 60.0  # a claim that is seen for this long was left by a writer that died

_PROCESS = secrets.token_hex(6)


class LockLapsedError(OSError):
    pass


@contextlib.contextmanager
def exclusively(client: MlflowClient, name: str) -> Iterator[Callable[[], None]]:
    """Hold the model's lock. Yield a check, for before the deciding write, that raises if it has lapsed."""
    # A retry uses the same tag, so it is not blocked by its own claim that an outage left behind.
    own = f"{CLAIM_TAG}{_PROCESS}-{os.getpid()}-{threading.get_native_id()}"
    try:
        claimed_at = _claim(client, name, own)

        def check() -> None:
            if time.monotonic() - claimed_at > STALE_SECONDS / 2:
                raise LockLapsedError(f"MLflow was too slow to change {name} safely. Try again.")

        yield check
    finally:
        with contextlib.suppress(MlflowException):
            client.delete_registered_model_tag(name, own)


def _claim(client: MlflowClient, name: str, own: str) -> float:
    first_seen: dict[tuple[str, str], float] = {}  # by our own clock, as those of machines differ
    while True:
        claimed_at = time.monotonic()
        client.set_registered_model_tag(name, own, secrets.token_hex(6))
        tags = client.get_registered_model(name).tags
        others = [claim for claim in tags.items() if claim[0].startswith(CLAIM_TAG) and claim[0] != own]
        if not others:
            return claimed_at
        client.delete_registered_model_tag(name, own)
        for claim in others:
            if time.monotonic() - first_seen.setdefault(claim, time.monotonic()) > STALE_SECONDS:
                client.delete_registered_model_tag(name, claim[0])
        time.sleep(random.uniform(0.1, 1))
