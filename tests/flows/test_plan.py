"""`omnigrpo plan`, and the same review as a run makes it."""

import json
import shutil
import socket
import time

import pytest

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.registry import random_config
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.flows.cli import checks
from omnigrpo.tasks.preflight.review import require_runnable
from omnigrpo.tasks.stages.inputs import Inputs
from omnigrpo.tasks.stages.keys import train_job
from tests.support.command import as_flags, imported_by, omnigrpo


def offline(home, *arguments, expect=0):
    """With no hub, no container engine and no GPU."""
    nothing = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(home / "hub"), "CUDA_VISIBLE_DEVICES": ""}
    return omnigrpo(home, *arguments, "--json", expect=expect, DOCKER_HOST=f"unix://{home}/none", **nothing)


def plan(*overrides):
    return checks.plan("smoke", overrides)[0]


@pytest.mark.parametrize("key", ["train.optimizer.lr", "sft.lr"])
@pytest.mark.parametrize(("rate", "warns"), [("15", True), ("0.05", True), ("1e-3", False)])
def test_a_mistyped_learning_rate_gets_a_warning(key, rate, warns):
    found = plan("sft.steps=1", f"{key}={rate}")
    named = [text.partition(" is high enough")[0] for text in found["warnings"] if "ruin" in text]
    assert found["ok"] and named == [f"{key} ({rate})"] * warns


@pytest.mark.parametrize(("name", "has_switch"), [("tiny-smolvlm", False), ("tiny-qwen3.5", True)])
@pytest.mark.parametrize("is_a_folder", [False, True])
def test_thinking_is_refused_where_the_template_has_no_switch(name, has_switch, is_a_folder):
    source = f"random:{name}"
    if is_a_folder:
        source = resolve_model(ModelSettings(source=source)).weights_folder()
    found = plan(f"model.source={source}", "model.thinking=false", "train.parallel={}")
    refusal = "The model's chat template has no enable_thinking switch. Unset model.thinking."
    assert found["problems"] == ([] if has_switch else [refusal])


@pytest.mark.parametrize(("name", "gpus"), [("omni-clevr-1n8g", 8), ("omni-mmpr-4n8g", 32)])
def test_the_omni_recipes_are_ok_offline(tmp_path, name, gpus):
    found = offline(tmp_path, "plan", name).json
    assert (found["ok"], found["problems"], found["gpus"]) == (True, [], gpus)
    assert 50 < found["memory_gib_per_gpu"] < found["needed_gib_per_gpu"] < found["gpu_gib"] == 79
    ranks = [device["rank"] for devices in found["nodes"].values() for device in devices]
    assert ranks == list(range(gpus))
    for missing in (f"needs {gpus} GPUs", "The hub did not serve nvidia/"):
        assert missing in " ".join(found["missing_here"])
    assert list(tmp_path.iterdir()) in ([], [tmp_path / "hub"])


def test_a_run_is_refused_for_what_the_plan_found_missing(tmp_path):
    error = offline(tmp_path, "run", "omni-clevr-1n8g", expect=2).json["error"]
    assert "needs 8 GPUs" in error and "The hub did not serve MMInstruction/" in error


def test_a_problem_is_printed_once(tmp_path):
    command = omnigrpo(tmp_path, "plan", "smoke", "--set", "train.stpes=3", expect=2)
    assert (command.stdout + command.stderr).count("stpes") == 1 and "Error" in command.stderr


def test_a_recipe_that_cannot_fit_exits_2_and_its_suggestion_passes(tmp_path):
    arguments = ["plan", "omni-clevr-1n8g", "--set", "train.optimizer.state=fp32"]
    command = offline(tmp_path, *arguments, expect=2)
    found = command.json
    assert (found["ok"], found["gpus"]) == (False, 8) and found["memory_gib_per_gpu"] > 79
    assert "does not fit in GPU memory" in command.stderr and "Traceback" not in command.stderr
    flags = as_flags(found["suggestion"])
    assert offline(tmp_path, *arguments, *flags).json["needed_gib_per_gpu"] < 79


def test_planning_imports_nothing_slow():
    planned = imported_by("omnigrpo.flows.cli.checks as checks; checks.plan('smoke')")
    assert not planned & {"torch", "prefect", "mlflow", "ray"}


def test_every_problem_is_listed_at_once(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "empty").mkdir()
    (tmp_path / "headless.csv").write_text("photo,q,a\n")
    wrong = {
        f"data.held_out.test={tmp_path}/headless.csv": "no header line",
        f"data.source={tmp_path}/nothing": "There is no data at",
        f"data.held_out.val={tmp_path}/empty": "Found no data in",
        f"publish.uri={tmp_path}/file": "not a folder that you can write to",
        "rewards.accuracy=no_such_module:reward": "Cannot find 'no_such_module'",
        "model.context=300000": "more than the model's 262144",
        "data.max_prompt_tokens=4": "the smallest image is 4 tokens",
        "train.parallel.ep=3": "ep (3) must divide the experts",
        "generation.tp=3": "generation.tp (3) must divide",
        "train.freeze=[tower, projector, router, language_model]": "leaves nothing",
    }
    found = plan(*wrong)
    assert [cause for cause in wrong.values() if cause not in " ".join(found["problems"])] == []
    assert not found["ok"] and plan()["ok"]


def test_a_recipe_that_cannot_be_read_has_the_same_keys():
    found = plan("train.stesp=1", "train.group_size=1")
    assert (found["ok"], len(found["problems"]), found["gpus"], found["memory_gib_per_gpu"]) == (
        False,
        2,
        None,
        None,
    )


def test_a_config_is_enough_to_plan_but_not_to_run(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(random_config("tiny-omni")))
    assert plan(f"model.source={tmp_path}")["ok"]
    with pytest.raises(UserError, match=r"lacks model\.safetensors"):
        require_runnable(load_recipe("smoke", [f"model.source={tmp_path}"]))
    (tmp_path / "model.safetensors").write_text("cut short")
    assert "is damaged" in plan(f"model.source={tmp_path}")["problems"][0]


def test_a_flow_is_refused_only_for_its_own_stages(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS")
    (tmp_path / "file").touch()
    for override, stage in [
        ("train.parallel.tp=3", "train"),
        ("cluster.gpus_per_node=512", "train"),
        (f"data.source={tmp_path}/nothing", "prepare"),
        (f"publish.uri={tmp_path}/file", "publish"),
    ]:
        recipe = load_recipe("smoke", [override])
        require_runnable(recipe, {"convert", "prepare", "export", "publish"} - {stage})
        with pytest.raises(UserError):
            require_runnable(recipe, [stage])


def test_buckets_are_looked_at(bucket):
    import boto3

    boto3.client("s3").put_object(Bucket=bucket, Key="data/rows.jsonl", Body=b"{}")
    for source in ("data", "data/rows.jsonl"):
        assert plan(f"data.source=s3://{bucket}/{source}", f"publish.uri=s3://{bucket}/models")["ok"]
    problems = plan(f"data.source=s3://{bucket}/other", f"publish.uri=s3://{bucket}-not/models")["problems"]
    assert "There is nothing under" in problems[0] and f"Cannot use s3://{bucket}-not" in problems[1]


def test_a_server_that_never_answers_is_not_waited_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        s3 = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        s3 |= {"AWS_ACCESS_KEY_ID": "any", "AWS_SECRET_ACCESS_KEY": "any"}
        started = time.monotonic()
        command = omnigrpo(
            tmp_path, "plan", "smoke", "--set", "publish.uri=s3://models", "--json", expect=2, **s3
        )
    assert "did not answer in time" in command.json["problems"][0]
    assert time.monotonic() - started < 50  # boto3 waits a minute for each of its tries


def test_a_full_disk_refuses_a_run_unless_it_is_already_trained(tmp_path, monkeypatch):
    monkeypatch.setenv("OMNIGRPO_HOME", str(tmp_path))
    usage = shutil.disk_usage(tmp_path)._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    recipe = load_recipe("smoke")
    with pytest.raises(UserError, match="under OMNIGRPO_HOME"):
        require_runnable(recipe)
    train_job(Inputs.resolve(recipe)).slot.folder.mkdir(parents=True)
    require_runnable(recipe)


def test_what_pods_would_lack_is_a_problem(tmp_path, session_home, monkeypatch):
    def problems(*folders, memory=128):
        volumes = {str(folder): {"hostPath": {"path": str(folder)}} for folder in folders}
        pods = json.dumps({"volumes": volumes, "memory_gib": memory})
        cluster = ["cluster.runtime=kuberay", "cluster.image=omnigrpo", f"cluster.kuberay={pods}"]
        return plan(*cluster, f"publish.uri={tmp_path}")["problems"]

    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert problems(session_home, tmp_path) == []
    assert "cannot see publish.uri" in problems(session_home)[0]
    assert "Raise cluster.kuberay.memory_gib." in problems(session_home, tmp_path, memory=1)[0]
