"""A stage's program that tells what it sees of its cluster, then waits, and saves when it is asked to."""

import json
import os
import time
from pathlib import Path

import ray

from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.specs import Spec
from omnigrpo.pipelines.harness import Paused, run_job


class PausingSpec(Spec):
    control: Path  # a folder; it waits while a file `hold` is there, and with `deaf` never saves


def main(spec, journal):
    ray.init()
    nodes = {node["NodeManagerAddress"]: node["Resources"].get("GPU", 0) for node in ray.nodes()}
    with (spec.control / "starts").open("a") as starts:
        starts.write(json.dumps({"nodes": nodes, "environment": dict(os.environ)}) + "\n")
    print("working")
    saves = len(list(spec.work.iterdir()))
    while (spec.control / "hold").exists():
        if (reason := JobFolder(spec.work.parent).pause_reason()) and not (spec.control / "deaf").exists():
            ray.get(ray.remote(lambda: None).remote())  # a save needs the cluster
            (spec.work / f"save-{saves}").touch()
            raise Paused(reason)
        time.sleep(0.1)
    (spec.out / "result").write_text("data")
    return {"saves": saves}


if __name__ == "__main__":
    run_job(main, PausingSpec)
