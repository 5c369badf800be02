"""Turns a function into a stage's program: `python -m omnigrpo.pipelines.STAGE JOB_FOLDER`."""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from omnigrpo.core.errors import UserError, WatchdogError
from omnigrpo.infra.host.code_fingerprint import check_same_code
from omnigrpo.infra.jobs.folder import JobFolder, Outcome
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import Spec, Summary

REFUSED, PAUSED = 2, 75


class Paused(Exception):
    """Raised by a program that has saved its work, as its job folder asked it to."""


def run_job[S: Spec](program: Callable[[S, Journal], Summary], kind: type[S]) -> None:
    """Call `program`. Its summary, or its UserError, goes back to the task; anything else is a crash."""
    job = JobFolder(Path(sys.argv[1]))
    try:
        check_same_code()  # first: other code may not be able to read the spec
        spec = _begin(job, kind)
        check_model(spec)
        summary = program(spec, job.journal)
        check_model(spec)
    except Paused as pause:
        job.write_outcome(Outcome(paused=str(pause)))
        sys.exit(PAUSED)
    except UserError as error:
        job.write_outcome(
            Outcome(refusal=str(_unwrapped(error)), by_watchdog=isinstance(error, WatchdogError))
        )
        sys.exit(REFUSED)
    except Exception as error:
        # The log has the traceback, but workers' output may bury it.
        cause = _unwrapped(error)
        job.write_outcome(Outcome(crash=f"{type(cause).__name__}: {cause}"))
        raise
    job.write_outcome(Outcome(summary=summary))


def check_model(spec: Spec) -> None:
    if spec.pinned_model:
        spec.pinned_model.check()


def _begin[S: Spec](job: JobFolder, kind: type[S]) -> S:
    spec = job.read_spec(kind)
    shutil.rmtree(spec.out, ignore_errors=True)
    spec.out.mkdir(parents=True)
    spec.work.mkdir(parents=True, exist_ok=True)
    job.journal.begin_attempt()
    return spec


def _unwrapped(error: Exception) -> Exception:
    """Return a worker's original error. Ray wraps it in one whose text is the whole traceback."""
    from ray.exceptions import RayTaskError  # slow, and most programs need no Ray

    while isinstance(error, RayTaskError):
        error = error.cause
    return error
