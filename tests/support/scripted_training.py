"""A stage that counts steps, saves every second one, resumes and pauses, and starts in a second."""

import os
import time
from pathlib import Path

from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.specs import Spec
from omnigrpo.pipelines.harness import Paused, run_job

HELD_STEP = 3


class CountingSpec(Spec):
    control: Path  # a folder; while it has a file `hold`, the job waits after HELD_STEP
    save: Path
    checkpoints: Path | None = None  # gets a folder for each save, and one at a pause


def main(spec, journal):
    with (spec.control / "jobs").open("a") as jobs:
        print(os.getpid(), file=jobs)
    job, steps = JobFolder(spec.out.parent), spec.recipe.train.steps
    start = int(spec.save.read_text()) if spec.save.exists() else 0
    for step in range(start + 1, steps + 1):
        journal.log_metrics(step, {"reward": step, "seconds": time.time()})
        journal.progress(step, steps, "counting")
        while step == HELD_STEP and (spec.control / "hold").exists() and not job.pause_reason():
            time.sleep(0.05)
        while (spec.control / "slow-save").exists() and job.pause_reason():
            time.sleep(0.05)
        if spec.checkpoints and (step % 2 == 0 or job.pause_reason()):
            (spec.checkpoints / f"step-{step:06}").mkdir(parents=True)
        if step % 2 == 0:
            spec.save.write_text(str(step))
        if reason := job.pause_reason():
            raise Paused(reason)
    (spec.out / "weights").write_text(str(steps))
    return {"steps": steps, "resumed_from": start}


if __name__ == "__main__":
    run_job(main, CountingSpec)
