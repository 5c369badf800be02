"""Shows the stages' progress on standard error: bars in a terminal, and plain lines in a log."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column

from omnigrpo.infra.host.environment import VERBOSE
from omnigrpo.infra.host.secrets import redacted
from omnigrpo.infra.jobs.journal import StageProgress

SECONDS_BETWEEN_LINES = 10


class Bar:
    def __init__(self, display: "Display", label: str, task: TaskID, also: Callable[[StageProgress], None]):
        self._also = also
        self._display, self._label, self._task = display, label, task
        self._started = time.monotonic()
        self._last_line = ("", float("-inf"))

    def update(self, progress: StageProgress) -> None:
        self._also(progress)
        note = str(progress)
        self._display.bars.update(self._task, completed=progress.done, total=progress.total, note=note)
        last_note, last_time = self._last_line
        if note and note != last_note and time.monotonic() - last_time > SECONDS_BETWEEN_LINES:
            self._line(note)

    def end(self, note: str, succeeded: bool) -> None:
        self._display.bars.update(self._task, completed=int(succeeded), total=1, note=note)
        self._display.bars.stop_task(self._task)
        self._line(f"{note} ({time.monotonic() - self._started:.0f} s)")

    def _line(self, note: str) -> None:
        self._last_line = (note, time.monotonic())
        if self._display.bars.disable:
            self._display.say(f"{self._label}: {note}")


class Display:
    def __init__(self) -> None:
        console = Console(stderr=True)
        self.bars = Progress(
            SpinnerColumn(finished_text="[green]✓"),
            TextColumn("{task.description}", markup=False, table_column=Column(min_width=17)),
            BarColumn(bar_width=20),
            TimeElapsedColumn(),
            TextColumn("{task.fields[note]}", markup=False, table_column=Column(ratio=1, no_wrap=True)),
            console=console,
            expand=True,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )

    def bar(self, label: str, also: Callable[[StageProgress], None] = lambda progress: None) -> Bar:
        """Add a progress bar. `also` is called with each of its updates."""
        return Bar(self, label, self.bars.add_task(label, total=None, note=""), also)

    def say(self, text: str) -> None:
        self.bars.console.print(redacted(text), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def job_log(self, text: str) -> None:
        if os.environ.get(VERBOSE):
            self.say(text.rstrip("\n"))


@contextmanager
def open_display() -> Iterator[Display]:
    display = Display()
    with display.bars:
        yield display
