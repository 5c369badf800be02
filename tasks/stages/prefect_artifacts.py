"""Shows a flow run's MLflow link, progress and summary as Prefect artifacts, and notices its cancellation.

A thread of its own does this, so a Prefect server that is slow or down holds up no job.
"""

import contextlib
import contextvars
import signal
import threading
from collections.abc import Iterator
from uuid import UUID

from prefect import get_client, states
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.exceptions import Abort
from prefect.runtime import deployment, flow_run

from omnigrpo.core.publishing.card import as_text
from omnigrpo.infra.host.interruption import Interrupted
from omnigrpo.infra.host.secrets import redacted
from omnigrpo.infra.jobs.journal import StageProgress
from omnigrpo.infra.jobs.runtime import JobStoppedError

SECONDS_BETWEEN_UPDATES = 5

type Artifact = tuple[str, str | float, str]  # type, data, description


class Cancelled(Interrupted, Abort):
    """The flow run was cancelled in the UI. As an `Abort`, this makes Prefect leave the run's state alone."""

    def __init__(self) -> None:
        super().__init__(signal.SIGTERM)
        self.state: states.State[None] = states.Cancelled(message="Its job was stopped.")


class FlowRunPage:
    def __init__(self, client: SyncPrefectClient):
        self.cancelled = False
        self._client, self._flow_run = client, UUID(flow_run.id)
        self._has_worker = deployment.id is not None  # a worker cancels a run with a signal
        self._stages: dict[str, str] = {}
        self._sections: list[str] = []
        self._wanted: dict[str, Artifact] = {}
        self._shown: dict[str, tuple[UUID, Artifact]] = {}
        self._closed = threading.Event()
        # Prefect's settings are in the context.
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=[self._sync], daemon=True)
        self._thread.start()

    def link(self, url: str) -> None:
        self._wanted["mlflow-run"] = ("markdown", f"[Open the MLflow run]({url})", "Curves, samples, model")

    def progress(self, label: str, progress: StageProgress) -> None:
        """Show a stage's progress, or raise if the flow run was cancelled."""
        if self.cancelled:
            raise JobStoppedError("The flow run was cancelled in Prefect.")
        percent = min(100 * progress.done / progress.total, 100) if progress.total else 0.0
        self._wanted["progress"] = ("progress", percent, _plain(f"{label}: {progress}"))

    def stage_ended(self, label: str, outcome: str, seconds: float, result: str, succeeded: bool) -> None:
        self._stages[label] = f"| {_plain(label)} | {_plain(outcome)} | {seconds:.0f} | {_plain(result)} |"
        if succeeded:
            self._wanted["progress"] = ("progress", 100.0, _plain(f"{label}: {outcome}"))
        self._summarise()

    def add_section(self, markdown: str) -> None:
        self._sections.append(redacted(markdown))
        self._summarise()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(SECONDS_BETWEEN_UPDATES)

    def _summarise(self) -> None:
        table = ["| Stage | Outcome | Seconds | Result |", "|---|---|---|---|", *self._stages.values()]
        text = "\n\n".join([*self._sections, "\n".join(table)])
        self._wanted["summary"] = ("markdown", text, "What each stage gave")

    def _sync(self) -> None:
        closed = False
        while not closed:
            closed = self._closed.wait(SECONDS_BETWEEN_UPDATES if self._shown else 1)
            with contextlib.suppress(Exception):  # the next round tries again
                for key, artifact in list(self._wanted.items()):
                    self._show(key, artifact)
            with contextlib.suppress(Exception):
                if not (self._has_worker or self.cancelled or closed):
                    state = self._client.read_flow_run(self._flow_run).state
                    self.cancelled = bool(state and (state.is_cancelling() or state.is_cancelled()))

    def _show(self, key: str, artifact: Artifact) -> None:
        kind, data, description = artifact
        if key not in self._shown:
            new = ArtifactCreate(
                key=key, type=kind, data=data, description=description, flow_run_id=self._flow_run
            )
            self._shown[key] = (self._client.create_artifact(new).id, artifact)
        elif (shown := self._shown[key])[1] != artifact:
            self._client.update_artifact(shown[0], ArtifactUpdate(data=data, description=description))
            self._shown[key] = (shown[0], artifact)


@contextlib.contextmanager
def open_page() -> Iterator[FlowRunPage]:
    with get_client(sync_client=True) as client:
        page = FlowRunPage(client)
        try:
            yield page
        except JobStoppedError:
            if not page.cancelled:
                raise
            cancelled = Cancelled()
            client.set_flow_run_state(flow_run.id, cancelled.state, force=True)
            raise cancelled from None
        finally:
            page.close()


def _plain(text: str) -> str:
    return as_text(redacted(text))
