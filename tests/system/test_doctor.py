"""`omnigrpo doctor` on healthy clusters, and each of its checks against the fault that it is for."""

import shlex
import shutil
import subprocess
import sys

import pytest
import ray

from omnigrpo.core.families.processor import Processor
from omnigrpo.core.recipes.loading import shipped_recipes
from omnigrpo.pipelines.doctor.checks import DoctorChecks
from omnigrpo.pipelines.doctor.main import shrunken_checkpoint
from omnigrpo.pipelines.doctor.report import Fault
from omnigrpo.pipelines.workers.launch import start_workers
from omnigrpo.pipelines.workers.worker_group import ActorError
from tests.support.command import omnigrpo
from tests.support.doctor import doctor_spec

pytestmark = pytest.mark.system

STEPS = {
    "storage",
    "mlflow",
    "link",
    "collectives",
    "wake",
    "refit",
    "sleep",
    "tmpe",
    "save",
    "tmpe again",
    "resume",
}


@pytest.mark.parametrize(
    ("arguments", "processes"),
    [
        ("smoke", "2 trainer and 1 engine"),
        pytest.param(
            "gpt-oss-120b-math --cpu --set cluster={} --set train.parallel={} "
            "--set cluster.cpu_ranks=2 --set generation.tp=1 "
            "--set train.precision=nvfp4 --set train.emulate_precision=true",
            "the engine is vllm",
            id="low-precision",
        ),
        ("omni-clevr-1n8g --cpu --set generation.engine=vllm", "8 trainer and 2 engine"),
        *((f"{name} --cpu", "8 trainer and") for name in shipped_recipes() if name.endswith("-math")),
    ],
)
def test_a_healthy_machine_passes_every_step(tmp_path, arguments, processes):
    command = omnigrpo(
        tmp_path,
        "doctor",
        *arguments.split(),
        "--json",
        HF_HUB_OFFLINE="1",
        DOCKER_HOST=f"unix://{tmp_path}/none",
    )
    print(*command.json["checks"], sep="\n")
    assert (command.json["ok"], command.json["problems"], command.json["warnings"]) == (True, [], [])
    details = {check["step"]: check["detail"] for check in command.json["checks"]}
    assert details.keys() >= STEPS and processes in details["start"]
    assert not command.left_behind and not any((tmp_path / "doctor").iterdir())


def test_a_node_with_storage_of_its_own_is_named(tmp_path, ray_cluster, mlflow_server):
    """The second node has a name of its own, and an empty disk where the others have OMNIGRPO_HOME."""
    node = [
        sys.executable,
        "-m",
        "omnigrpo.infra.ray_node",
        "--host=127.0.0.1",
        f"--join={ray_cluster.wait()}",
    ]
    script = f"hostname stray && mount -t tmpfs none {shlex.quote(str(tmp_path))} && exec {shlex.join(node)}"
    stray = subprocess.Popen(["unshare", "--map-root-user", "--mount", "--uts", "sh", "-c", script])
    try:
        cluster = {
            "RAY_ADDRESS": ray_cluster.jobs_url,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": ray_cluster.token,
        }
        arguments = ["doctor", "smoke", "--set", "cluster.nodes=2", "--json"]
        found = omnigrpo(tmp_path, *arguments, expect=1, MLFLOW_TRACKING_URI=mlflow_server, **cluster).json
    finally:
        stray.terminate()
        stray.wait()
    print(*found["checks"], sep="\n")
    (problem,) = found["problems"]
    assert problem.startswith("storage on stray (127.0.0.1): It does not share OMNIGRPO_HOME")
    assert sum(check["step"] == "mlflow" and check["status"] == "ok" for check in found["checks"]) == 3


def test_each_check_finds_its_fault(ray_driver, tmp_path):
    def spoil(actor):
        for parameter in actor.trainer.policy.parameters():
            parameter.data.mul_(1.5)

    spec = doctor_spec(tmp_path, "train.parallel.tp=1", "train.parallel.ep=1", "train.precision=bf16")
    recipe, checkpoint = spec.rehearsal, shrunken_checkpoint(spec)
    with start_workers(recipe, checkpoint, None) as (engine, trainer):
        checks = DoctorChecks(recipe, Processor(checkpoint.metadata_folder, recipe.model), engine, trainer)
        checks.refit(0)
        print(checks.check_agreement(groups := checks.generate(0)))

        checks.save(early := tmp_path / "early")
        print(checks.update(groups))
        with pytest.raises(Fault, match="replica 0 disagrees with every trainer rank"):
            checks.check_agreement(checks.generate(1))  # with no refit
        checks.refit(1)
        print(checks.check_agreement(groups := checks.generate(1)))

        checks.save(save := tmp_path / "save")
        checks.resume(save, groups)
        shutil.rmtree(save / "optimizer")
        shutil.copytree(early / "optimizer", save / "optimizer")
        with pytest.raises(Fault, match=r"rank 0 on .* did not get its .*optimizer state back"):
            checks.resume(save, groups)

        ray.get([actor.call.remote("resume", early) for actor in trainer.actors])
        checks.refit(2)
        ray.get(trainer.actors[1].__ray_call__.remote(spoil))
        with pytest.raises(Fault, match=r"^The trainer's rank 1 on .* disagrees with the engine[^R]*$"):
            checks.check_agreement(checks.generate(2))

        checks.check_collectives(seconds=30)
        ray.kill(trainer.actors[1])
        with pytest.raises(ActorError, match=r"rank 1 on .* died"):
            checks.check_collectives(seconds=30)
