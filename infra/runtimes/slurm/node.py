"""Runs on each node of an allocation. The first runs the stage, and judges whether it needs another."""

import json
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
from omnigrpo.infra.runtimes.slurm.allocation import AllocationFolder, Order

TIME_LIMIT, PREEMPTION = "Slurm's time limit is near", "Slurm is taking the nodes back"
MOST_FRUITLESS = 5  # allocations in a row that preemption or a failed node ends before anything is saved
POLL_SECONDS = 0.5
FAILED = "1"


def main(folder: AllocationFolder) -> int:
    # With a grace time, Slurm announces a preemption by SIGTERM to the tasks alone. Apptainer repeats it at
    # once, so the handler takes no lock.
    warnings: list[str] = []
    signal.signal(signal.SIGTERM, lambda *_: warnings.append(PREEMPTION))
    order = Order.model_validate_json(folder.read(files.ORDER))
    os.environ.update(order.environment)
    if os.environ["SLURM_PROCID"] != "0":
        return _work(folder, order)
    folder.write(files.VERDICT, lead(folder, order, warnings))
    return 0  # else srun kills the other nodes before they have cleaned up


def lead(folder: AllocationFolder, order: Order, warnings: list[str]) -> str:
    job, before = folder.job, saved_work(folder.job)
    if job.read_outcome().summary is not None:  # it was requeued as it finished
        return "0"
    _withdraw_pause(job)
    job.write_outcome(Outcome())
    marks = folder.read(files.MARKS).split()
    if marks[-MOST_FRUITLESS:] == [before] * MOST_FRUITLESS:
        return _refuse(
            job,
            f"{MOST_FRUITLESS} allocations in a row ended before anything was saved. "
            "Lower train.checkpoints.every, or use a partition or QoS that is preempted less.",
        )
    folder.write(files.MARKS, "\n".join([*marks, before]))
    code, reason = _run_stage(folder, order, warnings)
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
    """A mark that changes when the job keeps something that its next attempt need not do again."""
    if checkpoints := json.loads((job.path / "spec.json").read_bytes()).get("checkpoints"):
        return ",".join(sorted(save.name for save in Path(checkpoints).glob("step-*"))) or "nothing"
    # Files are written under a hidden name, and renamed when whole.
    return str(sum(not file.name.startswith(".") for file in job.work.rglob("*")))


def _run_stage(folder: AllocationFolder, order: Order, warnings: list[str]) -> tuple[int, str | None]:
    """Its exit code, and why it was asked to stop, if it was."""
    reason, deadline = None, float("inf")

    def must_end() -> bool:
        nonlocal reason, deadline
        if not reason and (warnings or folder.has(files.WARNED)):
            reason = PREEMPTION if warnings else TIME_LIMIT
            deadline = time.monotonic() + order.save_seconds
            print(f"{reason}: the job has {order.save_seconds:.0f} s to save or finish.", flush=True)
            if not folder.job.pause_reason():
                folder.job.request_pause(reason)
        return folder.has(files.ENDING) or time.monotonic() > deadline

    stage = [sys.executable, "-m", order.module, str(folder.job.path)]
    options = [f"--address-file={folder.path / files.ADDRESS}", f"--nodes={order.nodes}", "--", *stage]
    code = _run_ray(order, options, must_end)
    return code, reason or (PREEMPTION if warnings else None)


def _work(folder: AllocationFolder, order: Order) -> int:
    def over() -> bool:
        return folder.has(files.VERDICT) or folder.has(files.ENDING)

    code = _run_ray(order, [f"--join={folder.path / files.ADDRESS}"], over)
    return 0 if over() else code


def _run_ray(order: Order, options: list[str], must_end: Callable[[], bool]) -> int:
    command = [sys.executable, "-P", "-m", "omnigrpo.infra.ray_node", f"--gpus={order.gpus_per_node}"]
    command += [f"--wait-seconds={order.wait_seconds}", *_host_option(order)]
    node = start_child([*command, *options])
    while node.poll() is None and not must_end():
        time.sleep(POLL_SECONDS)
    return end_child(node)


def _host_option(order: Order) -> list[str]:
    """The address by which this node reaches the first. An offline node may have no default route."""
    if order.nodes == 1:
        return ["--host=127.0.0.1"]
    first = os.environ.get("SLURM_LAUNCH_NODE_IPADDR", "127.0.0.1")
    if first.startswith("127.") or ":" in first:
        return []
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((first, 1))  # this picks a route, and sends nothing
        return [f"--host={probe.getsockname()[0]}"]


def _withdraw_pause(job: JobFolder) -> None:
    """Ours, but not one that a budget or a user asked for."""
    if job.pause_reason() in (TIME_LIMIT, PREEMPTION):
        (job.path / PAUSE_FILE).unlink()


def _refuse(job: JobFolder, message: str) -> str:
    print(message, flush=True)
    job.write_outcome(Outcome(refusal=message))
    return FAILED


if __name__ == "__main__":
    sys.exit(main(AllocationFolder(Path(sys.argv[1]))))
