"""Lets one scheduled run of a recipe go ahead at a time, and only the newest of several late ones.

Prefect's concurrency limits are not used. Of several late runs they let the oldest through, and they
leave a dead run's slot taken until a lease expires. The kernel drops a file lock however its holder dies.
"""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from uuid import UUID

from filelock import FileLock, Timeout
from prefect import get_client, get_run_logger
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import FlowRunSort
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed

from omnigrpo.infra.host.webhook import notify
from omnigrpo.infra.storage.nights import nights_folder


class SkipError(Exception):
    """This run is skipped, because another does its work."""


@contextlib.contextmanager
def take_turn(name: str, kind: str) -> Iterator[None]:
    """Lock a recipe for this flow run. Its training and evaluation share GPUs, so they take turns."""
    context = FlowRunContext.get()
    assert context and context.flow_run
    if newer := _newer_due_run(context.flow_run):
        raise SkipError(f"This run is late, and {newer.name} is due in its place.")
    folder = nights_folder(name)
    try:
        only_one = FileLock(folder / f"{kind}.lock").acquire(blocking=False)
    except Timeout:
        reason = f"An earlier {kind} of {name} is still running."
        notify("skipped", reason, model=name)  # else a job stuck in its queue would go unnoticed
        raise SkipError(reason) from None
    with (
        only_one,
        _recording_run_id(context.flow_run, folder / f"{kind}.run"),
        _waiting_for(folder / "turn.lock"),
    ):
        yield


def _newer_due_run(run: FlowRun) -> FlowRun | None:
    if not run.auto_scheduled or run.run_count > 1:  # somebody started or retried it
        return None
    due = filters.FlowRunFilterExpectedStartTime(after_=run.expected_start_time, before_=datetime.now(UTC))
    with get_client(sync_client=True) as client:
        runs = client.read_flow_runs(
            deployment_filter=filters.DeploymentFilter(
                id=filters.DeploymentFilterId(any_=[run.deployment_id])
            ),
            flow_run_filter=filters.FlowRunFilter(expected_start_time=due),
            sort=FlowRunSort.EXPECTED_START_TIME_DESC,
        )
    newer = (it for it in runs if it.auto_scheduled and it.expected_start_time != run.expected_start_time)
    return next((it for it in newer if not (it.state and it.state.is_cancelled())), None)


@contextlib.contextmanager
def _recording_run_id(run: FlowRun, file: Path) -> Iterator[None]:
    """Keep the run's id in `file` while it runs. Mark as crashed a run that left its id there."""
    with contextlib.suppress(FileNotFoundError, ValueError, ObjectNotFound):
        if (dead := UUID(file.read_text())) != run.id:
            _mark_crashed(dead)
    file.write_text(str(run.id))
    try:
        yield
    finally:
        file.unlink(missing_ok=True)


def _mark_crashed(run_id: UUID) -> None:
    with get_client(sync_client=True) as client:
        run = client.read_flow_run(run_id)
        if run.state and (run.state.is_running() or run.state.is_cancelling()):
            message = (
                f"The process of {run.name} has ended, perhaps in a reboot. The next run resumes its work."
            )
            client.set_flow_run_state(run_id, Crashed(message=message), force=True)
            notify("failure", message, flow_run_id=str(run_id))


@contextlib.contextmanager
def _waiting_for(lock_file: Path) -> Iterator[None]:
    lock = FileLock(lock_file)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        get_run_logger().info("Waiting for this recipe's other nightly run to end")
        held = lock.acquire(poll_interval=1)
    with held:
        yield
