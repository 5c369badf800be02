"""Wraps Prefect's `flow` and `task`, so that their failures are easy to read and they find a server.

Given an exception, Prefect logs its traceback three times, pickles it into PREFECT_HOME, and calls a
cancelled task Crashed. So these return a final state instead. Callers still get the exception.
"""

import contextlib
import functools
import logging
import traceback
from collections.abc import Callable
from typing import Any, cast

from prefect import Flow, State, Task, get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext, TaskRunContext
from prefect.events.worker import EventsWorker
from prefect.exceptions import TerminationSignal
from prefect.logging.handlers import APILogWorker
from prefect.results import ResultRecord
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings
from prefect.states import Cancelled, Failed

from omnigrpo.core.errors import UserError
from omnigrpo.core.publishing.card import as_text
from omnigrpo.infra.host.environment import turn_telemetry_off
from omnigrpo.infra.host.interruption import Interrupted
from omnigrpo.infra.host.secrets import redacted
from omnigrpo.infra.jobs.runtime import JobError, JobStoppedError
from omnigrpo.infra.services.servers import SERVERS, servers

DRAIN_SECONDS = 10
STOPS = (JobStoppedError, TerminationSignal, Interrupted, KeyboardInterrupt)
_LOGGED = "_omnigrpo_logged"  # set on an exception once it is logged


def flow[**P, R](**options: Any) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """Make a flow whose failure has its cause in its state, its log and the artifact `failure`."""

    def decorate(function: Callable[P, R]) -> Flow[P, R]:
        @functools.wraps(function)
        def run(*arguments: P.args, **keywords: P.kwargs) -> Any:
            context = FlowRunContext.get()
            if not (context and context.flow and context.flow.fn is run):  # called as `.fn`
                return function(*arguments, **keywords)
            try:
                return function(*arguments, **keywords)
            except Exception as error:
                _log_once(error)
                _add_artifact(error)
                if context.flow_run and context.flow_run.empirical_policy.retries:
                    raise  # Prefect retries only a flow that raises
                return Failed(data=error, message=cause_of(error))

        return _FlowWithServers(run, **options)

    return decorate


def task[**P, R](
    run_name: str, retry_on: type[Exception] | None = None
) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Make a task that Prefect neither caches nor stores. An error of exactly `retry_on` is retried once."""

    def should_retry(_task: Any, _run: Any, state: State) -> bool:
        return isinstance(state.data, State) and type(state.data.data) is retry_on

    def decorate(function: Callable[P, R]) -> Task[P, R]:
        @functools.wraps(function)
        def run(*arguments: P.args, **keywords: P.kwargs) -> Any:
            context = TaskRunContext.get()
            if not (context and context.task.fn is run):  # called as `.fn`
                return function(*arguments, **keywords)
            try:
                return function(*arguments, **keywords)
            except STOPS as stop:
                return Cancelled(data=stop, message="It was stopped.")
            except Exception as error:
                _log_once(error)
                return Failed(data=error, message=cause_of(error).partition("\n")[0])

        return _RaisingTask(
            run,
            task_run_name=run_name,
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=1 if retry_on else 0,
            retry_condition_fn=should_retry,
        )

    return decorate


def cause_of(error: Exception) -> str:
    """Return an error's message without secrets. An unexpected error also names its type."""
    return redacted(str(error) if _is_expected(error) else f"{type(error).__name__}: {error}")


class _FlowWithServers[**P, R](Flow[P, R]):
    """A flow that starts the embedded servers, as the command line does, if Prefect has none configured."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if FlowRunContext.get() or get_current_settings().api.url:
            return super().__call__(*arguments, **keywords)
        turn_telemetry_off()
        with (
            servers("prefect", "mlflow"),
            temporary_settings({PREFECT_API_URL: SERVERS["prefect"].configured}),
        ):
            try:
                return super().__call__(*arguments, **keywords)
            finally:
                drain_prefect()


def drain_prefect() -> None:
    """Wait for the task states and logs that Prefect sends in the background, before its server stops."""
    EventsWorker.drain_all(timeout=DRAIN_SECONDS)
    APILogWorker.drain_all(timeout=DRAIN_SECONDS)


class _RaisingTask[**P, R](Task[P, R]):
    """A task that raises the error in a state that it returns. Prefect would give the caller the state."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        outcome = super().__call__(*arguments, **keywords)
        if isinstance(outcome, State) and not keywords.get("return_state"):
            raise cast("ResultRecord[BaseException]", outcome.data).result
        return outcome


def _is_expected(error: Exception) -> bool:
    return isinstance(error, UserError | JobError | OSError)


def _log_once(error: Exception) -> None:
    if not getattr(error, _LOGGED, False):
        setattr(error, _LOGGED, True)
        details = [] if _is_expected(error) else [redacted("".join(traceback.format_exception(error)))]
        get_run_logger().error("%s", "\n".join([cause_of(error), *details]))


def _add_artifact(error: Exception) -> None:
    lines = [as_text(line) for line in cause_of(error).splitlines() if line.strip()] or ["It failed."]
    with contextlib.suppress(Exception):  # the flow's own error is the one to report
        create_markdown_artifact("\n\n".join(lines), key="failure", description=lines[0][:300])


def _is_not_logged_yet(record: logging.LogRecord) -> bool:
    """Filter out the repeat of an error that a worker's process logs as it exits."""
    return not (record.exc_info and getattr(record.exc_info[1], _LOGGED, False))


logging.getLogger("prefect.flow_runs").addFilter(_is_not_logged_yet)
