"""Prepares the data set, with its batches run as Ray tasks."""

import os
import shutil

import ray

from omnigrpo.core.data import prepare as library
from omnigrpo.core.data.source import Remote, prepare_inputs
from omnigrpo.core.errors import UserError
from omnigrpo.core.parallel import ParallelMap
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import PrepareSpec, Summary
from omnigrpo.infra.storage.offline import data_remote
from omnigrpo.pipelines.harness import run_job
from omnigrpo.pipelines.ray_map import ray_map

# One process reads the rows, and it cannot keep more workers than this busy.
_MOST_WORKERS = 64


def prepare(spec: PrepareSpec, journal: Journal) -> Summary:
    if not ray.is_initialized():
        ray.init()
    remote = data_remote(spec.work.parent)
    _check_inputs(spec, remote, journal)
    summary = library.prepare(spec.recipe, spec.work, _ray_map(), remote, journal.progress)
    _check_inputs(spec, remote, journal)
    # The work folder outlives a failed attempt, so the next one resumes there.
    spec.work.replace(spec.out)
    journal.log_metrics(0, summary.metrics())
    return {
        "kept": summary.kept,
        "dropped": summary.dropped,
        "train_rows": summary.train_rows,
        "held_out_rows": summary.held_out_rows,
        "notes": summary.notes,
    }


def _check_inputs(spec: PrepareSpec, remote: Remote, journal: Journal) -> None:
    if spec.pinned_inputs is None:
        return
    journal.progress(0, note="checking that the data is unchanged")
    found = prepare_inputs(spec.recipe, remote)
    if found != spec.pinned_inputs:
        shutil.rmtree(spec.work)  # its finished batches may be of the other data
        what = "The data" if found["data"] != spec.pinned_inputs["data"] else "The model's processor"
        raise UserError(
            f"{what} has changed since this run started, so nothing was stored. "
            "Run the command again to use it as it is now."
        )


def _ray_map() -> ParallelMap:
    # A single machine may declare more CPUs to Ray than it has.
    nodes = sum(node["Alive"] for node in ray.nodes())
    cores = min(int(ray.cluster_resources()["CPU"]), nodes * len(os.sched_getaffinity(0)))
    return ray_map(window=min(cores, _MOST_WORKERS) + 1)


if __name__ == "__main__":
    run_job(prepare, PrepareSpec)
