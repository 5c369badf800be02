"""A stage's program that reports where it runs, and is careless with its secret."""

import hashlib
import os
import shutil
import time

import ray

from omnigrpo.pipelines.harness import run_job
from tests.support.scripted_stage import ScriptedSpec


def main(spec, journal):
    secret = os.environ.get("HF_TOKEN") or os.environ["RAY_AUTH_TOKEN"]
    print(f"the token is {secret}", flush=True)
    ray.init()
    nodes = sorted(node["NodeManagerAddress"] for node in ray.nodes())
    with (spec.control / "runs").open("a") as runs:
        runs.write("x")
    print("working", flush=True)
    while (spec.control / "hold").exists():
        time.sleep(0.1)
    if (spec.control / "crash").exists():
        raise PermissionError(f"{secret} was refused")
    (spec.out / "made").write_text("data")
    return {
        "nodes": nodes,
        "secret_hash": hashlib.sha256(secret.encode()).hexdigest(),
        "shared_memory": shutil.disk_usage("/dev/shm").total,
    }


if __name__ == "__main__":
    run_job(main, ScriptedSpec)
