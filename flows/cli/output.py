"""Handles what all commands share: standard output, exit codes and signals."""

import atexit
import gc
import json
import math
import os
import re
import shlex
import shutil
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any, Self

from typer import TyperException

from omnigrpo.core.errors import UserError
from omnigrpo.infra.host.environment import VERBOSE, turn_telemetry_off
from omnigrpo.infra.host.interruption import Interrupted
from omnigrpo.infra.host.secrets import redacted
from omnigrpo.infra.jobs.runtime import JobError

type Report = tuple[dict[str, Any], str]  # a command's result as JSON values, and as text

FAILED, BAD_INPUT, SIGNALLED = 1, 2, 128


class Output:
    """Keeps standard output for the result, by sending all else that is printed to standard error."""

    def __init__(self, as_json: bool, verbose: bool = False):
        self._as_json = as_json
        self._text = ""
        if verbose:
            os.environ[VERBOSE] = "1"

    def show(self, values: dict[str, Any], text: str) -> None:
        self._text = json.dumps(_finite(values)) if self._as_json else printable(text)

    def __enter__(self) -> Self:
        self._stdout = os.dup(1)
        os.dup2(2, 1)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        sys.stdout.flush()
        if failure:
            os.dup2(self._stdout, 1)  # for `guard`
            return
        # The redirection stays, for what libraries print as the process exits.
        with os.fdopen(self._stdout, "w", errors="backslashreplace") as stdout:
            print(self._text, file=stdout)


def guard(command: Callable[[], int | None], as_json: bool) -> int:
    """Run a command and return its exit code. Only a bug in omnigrpo shows a traceback."""
    turn_telemetry_off()
    _collect_less()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would garble our progress bars
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as `nohup` leaves SIGHUP
            signal.signal(number, _interrupt)
    try:
        return command() or 0
    except TyperException as error:
        code, message = BAD_INPUT, f"{error.format_message()} See --help."
    except UserError as error:
        code, message = BAD_INPUT, str(error)
    except (JobError, OSError) as error:
        code, message = FAILED, str(error)
    except Interrupted as interruption:
        kept = " ".join(["Finished stages are kept.", *getattr(interruption, "__notes__", [])])
        code, message = SIGNALLED + interruption.args[0], f"Stopped. {kept} Run the same command to continue."
    except Exception as error:
        print(redacted(traceback.format_exc()), end="", file=sys.stderr)
        code, message = FAILED, f"{type(error).__name__}: {error}"
    message = redacted(message)
    print(message if code > SIGNALLED else f"Error: {message}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message}))
    return code


def as_yaml(summary: Mapping[str, Any]) -> Report:
    """Report a summary as YAML. The text omits its notes, which were shown when the stage ended."""
    import yaml

    shown = {name: value for name, value in summary.items() if name != "notes"}
    return dict(summary), yaml.safe_dump(shown, sort_keys=False, allow_unicode=True, width=1000).rstrip()


def labelled(rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<16} {text}".rstrip() for label, text in rows)


def printable(text: str) -> str:
    """Spell out control characters, with which a row or a response could command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def command_line(name: str) -> str:
    """Return a command as the user can type it, whether or not the environment is activated."""
    return f"{'omnigrpo' if shutil.which('omnigrpo') else shlex.quote(sys.argv[0])} {name}"


def _collect_less() -> None:
    """Collect garbage rarely. Scanning the objects of Prefect's and MLflow's imports costs two seconds."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _interrupt(number: int, _frame: FrameType | None) -> None:
    raise Interrupted(number)


def _finite(value: Any) -> Any:
    """Replace NaN and infinities with None, because JSON cannot express them."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
