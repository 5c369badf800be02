"""The shipped four-node recipes get RDMA devices in each runtime, and a host without them still runs."""

import os
import subprocess

import pytest

from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.runtime import JobRequest, Resources
from omnigrpo.infra.jobs.specs import Spec
from omnigrpo.infra.runtimes.choice import open_runtime
from omnigrpo.infra.runtimes.slurm.script import batch_script
from omnigrpo.tasks.preflight.review import review
from tests.support.docker_api import address_of, docker_api
from tests.support.kubernetes_api import kubernetes_api

RECIPES = ("omni-mmpr-4n8g", "omni-mmpr-32k-4n8g")
TRAINING = Resources(4, 8)
GPU_NODE = {"nvidia.com/gpu": "8", "rdma/ib": "63"}
NODES = [GPU_NODE | {"rdma/spare": "1"}, GPU_NODE | {"rdma/spare": "0"}, {"cpu": "4"}]


def submit(recipe, folder, needs=TRAINING):
    job = JobFolder(folder)
    job.write_spec(Spec(recipe=recipe, out=job.out, work=job.work))
    with open_runtime(recipe.cluster) as runtime:
        runtime.submit(JobRequest("train", "module", folder, resources=needs))


def warns(*overrides):
    recipe = load_recipe(RECIPES[0], ["model.source=random:tiny-omni", "model.revision=null", *overrides])
    return any("RDMA" in warning for warning in review(recipe, ["train"], seconds=20).found.warnings)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("devices", [["/dev/infiniband"], []])
def test_containers_get_the_devices_that_their_host_has(name, devices, tmp_path, capsys):
    with docker_api(devices) as engine:
        submit(load_recipe(name, [f"cluster.container.hosts={[address_of(engine)] * 4}"]), tmp_path)
    started = [made["HostConfig"].get("Devices") or [] for made in engine.containers.values() if made]
    assert [[device["PathOnHost"] for device in own] for own in started] == [devices] * 4
    assert ("NCCL will use TCP" in capsys.readouterr().err) == (not devices)


@pytest.mark.parametrize(("nodes", "asked"), [(NODES, {"rdma/ib": "1"}), (NODES[2:], {}), (None, {})])
def test_pods_ask_for_what_every_gpu_node_offers_or_plan_warns(nodes, asked, tmp_path, monkeypatch):
    volume = f"cluster.kuberay.volumes={{{tmp_path}: {{hostPath: {{path: /shared}}}}}}"
    overrides = ["cluster.runtime=kuberay", "cluster.image=image", volume]
    with kubernetes_api(tmp_path, monkeypatch) as api:
        api.nodes = nodes and [{"status": {"allocatable": amounts}} for amounts in nodes]
        submit(load_recipe(RECIPES[0], overrides), tmp_path)
        assert warns(*overrides) == (not asked)
        assert not warns(*overrides, "cluster.kuberay.rdma={vpc.amazonaws.com/efa: 32}")
    [ray] = api.job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    assert {name: count for name, count in ray["resources"]["limits"].items() if "rdma" in name} == asked


@pytest.mark.parametrize(("driver", "visible"), [("mlx5_core", "all"), ("efa", ""), (None, "")])
def test_enroot_is_asked_for_mellanox_cards_only_where_there_are_some(driver, visible, tmp_path):
    if driver:
        (tmp_path / f"sys/bus/pci/drivers/{driver}/0000:19:00.0/infiniband_verbs").mkdir(parents=True)
        (tmp_path / "dev/infiniband/rdma_cm").mkdir(parents=True)
    (tmp_path / "srun").write_text('#!/bin/sh\nprintf %s "$MELLANOX_VISIBLE_DEVICES" > seen')
    (tmp_path / "srun").chmod(0o755)
    cluster = load_recipe(RECIPES[0], ["cluster.runtime=slurm", "cluster.image=/image.sqsh"]).cluster
    script = batch_script(cluster, TRAINING, tmp_path, [])
    for path in ("/dev/infiniband", "/sys/"):
        script = script.replace(path, f"{tmp_path}{path}")
    subprocess.run(["bash", "-c", script], cwd=tmp_path, env={"PATH": f"{tmp_path}:{os.defpath}"})
    assert (tmp_path / "seen").read_text() == visible


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], False),
        (["cluster.rdma=false"], True),
        (["cluster.rdma=false", "cluster.container.devices=[/dev/infiniband]"], False),
        (["cluster.rdma=false", "cluster.nodes=1"], False),
        (["cluster.rdma=false", "cluster.runtime=slurm"], True),
        (["cluster.rdma=false", "cluster.runtime=slurm", "cluster.slurm.container=none"], False),
    ],
)
def test_plan_warns_where_training_would_cross_nodes_without_rdma(overrides, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))  # no Slurm, and no engine
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    assert warns(*overrides) == expected
