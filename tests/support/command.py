"""Runs `omnigrpo` as a user does, and watches every process that it starts."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import addresses, alive, descendants

PROGRAM = Path(sys.executable).with_name("omnigrpo")


class Command:
    def __init__(self, home, *arguments, program=(PROGRAM,), **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment |= {"OMNIGRPO_HOME": str(home), **variables}
        self._streams = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115
        self.process = subprocess.Popen(
            [*program, *map(str, arguments)],
            env=environment,
            stdout=self._streams[0],
            stderr=self._streams[1],
        )
        self._running = set()
        self.started, self.programs, self.addresses = set(), set(), set()

    def watch(self, until=lambda: False):
        while self.process.poll() is None and not until():
            self._look()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(timeout=1)

    def finish(self):
        try:
            self.watch()
        finally:
            self.process.kill()
        self.code, self.left_behind = self.process.wait(), alive(self.started)
        self.stdout, self.stderr = (stream.seek(0) or stream.read() for stream in self._streams)
        return self

    @property
    def json(self):
        return json.loads(self.stdout)

    def _look(self):
        running = descendants(self.process.pid)
        if running != self._running:  # looking at sockets is slow
            self.addresses |= addresses(running)
        self._running = running
        self.started |= running
        self.programs |= {word for process in alive(running) for word in _words(process)}


def omnigrpo(home, *arguments, expect=0, **variables):
    command = Command(home, *arguments, **variables).finish()
    assert command.code == expect, command.stderr
    return command


def _words(process):
    try:
        return Path(f"/proc/{process.pid}/cmdline").read_text().split("\0")
    except OSError:  # it has just ended
        return []


def as_flags(overrides):
    return [word for override in overrides for word in ("--set", override)]


def imported_by(module):
    program = f"import sys, {module}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
