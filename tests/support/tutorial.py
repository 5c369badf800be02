"""Follows docs/tutorial.md as a reader does: saves its files, and runs its commands in order."""

import os
import re
import shlex
from pathlib import Path

from tests.support.command import PROGRAM, Command

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"


def follow_tutorial(folder, swaps=()):
    """Return each shell block's finished command. `swaps` are (old, new) texts to replace in the page."""
    steps = PAGE.read_text().partition("\n## 1.")[2]  # the install comes before the first step
    for old, new in swaps:
        assert steps.count(old) == 1, old
        steps = steps.replace(old, new)
    (project := folder / "project").mkdir()
    path, commands = f"{PROGRAM.parent}{os.pathsep}{os.environ['PATH']}", []
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```$", steps, re.DOTALL | re.MULTILINE):
        if language == "sh":
            script = f"cd {shlex.quote(str(project))}\n{text}"
            commands.append(Command(folder / "home", script, program=("bash", "-ec"), PATH=path).finish())
            assert commands[-1].code == 0, commands[-1].stderr
        elif language != "text":  # a file, which its first line names
            (project / text.splitlines()[0].removeprefix("# ")).write_text(text)
    return commands
