"""A stage's program that does as its spec says, and counts its runs."""

import time
from pathlib import Path

from omnigrpo.core.errors import UserError, WatchdogError
from omnigrpo.infra.jobs.specs import Spec
from omnigrpo.pipelines.harness import run_job


class ScriptedSpec(Spec):
    control: Path  # a folder; files in it named `crash`, `save`, `leak`, `refuse` or `hold` say what to do


def refuse(kind):
    raise {"": UserError, "watchdog": WatchdogError}[kind]("No rows are left. Add some.")


def main(spec, journal):
    with (spec.control / "runs").open("a") as runs:
        runs.write("x")
    attempts = len(list(spec.work.iterdir())) + 1
    (spec.work / str(attempts)).touch()
    (spec.out / f"made-by-{attempts}").write_text("data")
    journal.log_metrics(attempts, {"reward": attempts})
    journal.progress(attempts)
    print("working")
    while (spec.control / "hold").exists():
        time.sleep(0.1)
    if (spec.control / "save").exists():
        step = min(attempts, int((spec.control / "save").read_text()))
        (spec.control / f"checkpoints/step-{step:06}").mkdir(parents=True, exist_ok=True)
    if (spec.control / "crash").exists():
        raise ZeroDivisionError("a fault of ours")
    if (spec.control / "leak").exists():
        raise PermissionError((spec.control / "leak").read_text())
    if (spec.control / "refuse").exists():
        import ray

        ray.get(ray.remote(refuse).remote((spec.control / "refuse").read_text()))
    return {"attempts": attempts}


if __name__ == "__main__":
    run_job(main, ScriptedSpec)
