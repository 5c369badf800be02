"""Reporting a failed run to the webhook."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.infra.host.webhook import notify
from omnigrpo.infra.jobs.runtime import JobError, JobPausedError, JobStoppedError

_inside: ContextVar[bool] = ContextVar("reporting", default=False)


@contextmanager
def reporting_failure(name: str) -> Iterator[None]:
    """Only the outermost reports. A pause, a cancellation and Ctrl-C were asked for, and are no failures."""
    outermost, token = not _inside.get(), _inside.set(True)
    try:
        yield
    except (JobPausedError, JobStoppedError):
        raise
    except Exception as error:
        if outermost:
            plain = isinstance(error, UserError | JobError)
            notify("failure", f"{name} failed. {error if plain else repr(error)}", model=name)
        raise
    finally:
        _inside.reset(token)


def report_crash(flow: Any, flow_run: Any, state: Any) -> None:
    """A flow's `on_crashed` hook. A worker calls it when the run's process dies and can say nothing."""
    if flow_run.deployment_id:
        text = f"The run {flow_run.name} of {flow.name} crashed. {state.message or ''}"
        notify("failure", text, flow_run_id=str(flow_run.id))
