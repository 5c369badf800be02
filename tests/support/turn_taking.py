"""Runs scheduled flow runs as a worker's processes do. A program, as Prefect reads its address on import."""

import sys

from prefect import flow
from prefect.flow_engine import load_flow_run, run_flow
from prefect.states import Completed

from omnigrpo.tasks.nightly.locking import SkipError, take_turn


@flow
def night():
    try:
        with take_turn("vision", "training"):
            print("training", flush=True)
            sys.stdin.readline()
    except SkipError as reason:
        return Completed(name="Skipped", message=str(reason))
    return Completed()


if __name__ == "__main__":
    for run_id in sys.argv[1:]:
        run_flow(night, flow_run=load_flow_run(run_id))
