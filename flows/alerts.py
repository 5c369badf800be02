"""Reports a failed run to the webhook. Only a run's entry point does so, so that it is reported once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.infra.host.webhook import notify
from omnigrpo.infra.jobs.runtime import JobError, JobPausedError, JobStoppedError


@contextmanager
def reporting_failure(name: str) -> Iterator[None]:
    """Send an error raised inside to the webhook. A pause, a cancellation and Ctrl-C are not failures."""
    try:
        yield
    except (JobPausedError, JobStoppedError):
        raise
    except Exception as error:
        cause = error if isinstance(error, UserError | JobError) else repr(error)
        notify("failure", f"{name} failed. {cause}", model=name)
        raise


def report_crash(flow: Any, flow_run: Any, state: Any) -> None:
    """Report a run whose process died. A worker calls this as the flow's `on_crashed` hook."""
    if flow_run.deployment_id:
        text = f"The run {flow_run.name} of {flow.name} crashed. {state.message or ''}"
        notify("failure", text, flow_run_id=str(flow_run.id))
