"""Runs on each node of an allocation. The head runs the stage, and decides whether to requeue it."""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path

from omnigrpo.infra.host.processes import end_child, start_child
from omnigrpo.infra.jobs.folder import PAUSE_FILE, JobFolder, Outcome
from omnigrpo.infra.runtimes.slurm import allocation as files
from omnigrpo.infra.runtimes.slurm.allocation import AllocationFolder, AllocationSpec

TIME_LIMIT, PREEMPTION = "Slurm's time limit is near", "Slurm is taking the nodes back"
MOST_WITHOUT_SAVE = 5  # allocations in a row that preemption or a failed node ends before anything is saved
POLL_SECONDS = 0.5
FAILED = "1"


def main(folder: AllocationFolder) -> int:
    # With a grace time, Slurm announces a preemption by SIGTERM to the tasks alone. Apptainer repeats it at
    # once, so the handler takes no lock.
    warnings: list[str] = []
    signal.signal(signal.SIGTERM, lambda *_: warnings.append(PREEMPTION))
    spec = AllocationSpec.model_validate_json(folder.read(files.SPEC))
    os.environ.update(spec.environment)
    if os.environ["SLURM_PROCID"] != "0":
        return _run_worker(folder, spec)
    folder.write(files.EXIT_STATUS, _run_head(folder, spec, warnings))
    return 0  # else srun kills the other nodes before they have cleaned up


def _run_head(folder: AllocationFolder, spec: AllocationSpec, warnings: list[str]) -> str:
    job, before = folder.job, saved_work(folder.job)
    if job.read_outcome().summary is not None:  # it was requeued as it finished
        return "0"
    _withdraw_pause(job)
    job.write_outcome(Outcome())
    marks = folder.read(files.MARKS).split()
    if marks[-MOST_WITHOUT_SAVE:] == [before] * MOST_WITHOUT_SAVE:
        return _refuse(
            job,
            f"{MOST_WITHOUT_SAVE} allocations in a row ended before anything was saved. "
            "Lower train.checkpoints.every, or use a partition or QoS that is preempted less.",
        )
    folder.write(files.MARKS, "\n".join([*marks, before]))
    code, reason = _run_stage(folder, spec, warnings)
    outcome = job.read_outcome()
    if outcome.summary is not None:
        return "0"
    _withdraw_pause(job)
    if not reason or outcome.refusal or (outcome.paused and job.pause_reason()):
        return str(code) if code > 0 else FAILED
    if reason == TIME_LIMIT and saved_work(job) == before:
        return _refuse(
            job,
            "The job reached Slurm's time limit and had saved nothing new, so another allocation would not "
            "help. Raise cluster.slurm.time_limit_minutes, or save_seconds if a step and a save take longer.",
        )
    job.write_outcome(Outcome())
    return files.CONTINUE


def saved_work(job: JobFolder) -> str:
    """Return a mark that changes whenever the job saves work that its next attempt can resume from."""
    if checkpoints := job.spec_values().get("checkpoints"):
        return ",".join(sorted(save.name for save in Path(checkpoints).glob("step-*"))) or "nothing"
    # Files are written under a hidden name, and renamed when whole.
    return str(sum(not file.name.startswith(".") for file in job.work.rglob("*")))


def _run_stage(folder: AllocationFolder, spec: AllocationSpec, warnings: list[str]) -> tuple[int, str | None]:
    """Run the stage, and return its exit code and why it was asked to stop, if it was."""
    reason, deadline = None, float("inf")

    def must_end() -> bool:
        nonlocal reason, deadline
        if not reason and (warnings or folder.has(files.WARNED)):
            reason = PREEMPTION if warnings else TIME_LIMIT
            deadline = time.monotonic() + spec.save_seconds
            print(f"{reason}: the job has {spec.save_seconds:.0f} s to save or finish.", flush=True)
            if not folder.job.pause_reason():
                folder.job.request_pause(reason)
        return folder.has(files.ENDING) or time.monotonic() > deadline

    stage = [sys.executable, "-m", spec.module, str(folder.job.path)]
    options = [f"--address-file={folder.path / files.ADDRESS}", f"--nodes={spec.nodes}", "--", *stage]
    code = _run_ray(spec, options, must_end)
    return code, reason or (PREEMPTION if warnings else None)


def _run_worker(folder: AllocationFolder, spec: AllocationSpec) -> int:
    def over() -> bool:
        return folder.has(files.EXIT_STATUS) or folder.has(files.ENDING)

    code = _run_ray(spec, [f"--join={folder.path / files.ADDRESS}"], over)
    return 0 if over() else code


def _run_ray(spec: AllocationSpec, options: list[str], must_end: Callable[[], bool]) -> int:
    command = [sys.executable, "-P", "-m", "omnigrpo.infra.ray_node", f"--gpus={spec.gpus_per_node}"]
    command += [f"--wait-seconds={spec.wait_seconds}", *_host_option(spec)]
    node = start_child([*command, *options])
    while node.poll() is None and not must_end():
        time.sleep(POLL_SECONDS)
    return end_child(node)


def _host_option(spec: AllocationSpec) -> list[str]:
    """Return `--host` with the address that reaches the head. An offline node may lack a default route."""
    if spec.nodes == 1:
        return ["--host=127.0.0.1"]
    first = os.environ.get("SLURM_LAUNCH_NODE_IPADDR", "127.0.0.1")
    if first.startswith("127.") or ":" in first:
        return []
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((first, 1))  # this picks a route, and sends nothing
        return [f"--host={probe.getsockname()[0]}"]


def _withdraw_pause(job: JobFolder) -> None:
    """Remove a pause that we requested for Slurm's sake, but not one from a budget or a user."""
    if job.pause_reason() in (TIME_LIMIT, PREEMPTION):
        (job.path / PAUSE_FILE).unlink()


def _refuse(job: JobFolder, message: str) -> str:
    print(message, flush=True)
    job.write_outcome(Outcome(refusal=message))
    return FAILED


if __name__ == "__main__":
    sys.exit(main(AllocationFolder(Path(sys.argv[1]))))
