"""Stopping a training from the terminal: the first Ctrl-C saves it, and every stop says what is kept."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from omnigrpo.infra.host.interruption import Interrupted, first_ctrl_c_deferred
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.tasks.stages.job_monitor import Listener
from omnigrpo.tasks.stages.keys import StageJob

SAVING = "Saving after this step. Press Ctrl-C again to stop at once, without that save."


@contextmanager
def saving_at_ctrl_c(
    plan: StageJob, folder: JobFolder, listener: Listener, say: Callable[[str], None]
) -> Iterator[Listener]:
    """Yield the listener to follow the job with. A job with no unsaved step is stopped at once."""
    has_unsaved_steps = False
    notices: list[str] = []

    def running(folder: JobFolder, seconds: float) -> None:
        nonlocal has_unsaved_steps
        has_unsaved_steps = folder.journal.read_progress().done > plan.saved_step()
        if notices:  # a signal's handler may have cut into a write to the terminal
            say(notices.pop())
        listener.running(folder, seconds)

    def pause() -> bool:
        if has_unsaved_steps:
            folder.request_pause("Ctrl-C was pressed")
            notices.append(SAVING)
        return has_unsaved_steps

    if not plan.history:
        yield listener
        return
    try:
        with first_ctrl_c_deferred(pause):
            yield dataclasses.replace(listener, running=running)
    except Interrupted as interruption:
        step = plan.saved_step()
        interruption.add_note(
            f"Training is saved at step {step}." if step else "Training has no save, and will start again."
        )
        raise
