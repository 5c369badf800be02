"""The command line's promises, where no flow is needed to see them."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import typer
from safetensors.torch import load_file

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.flows.cli import app
from omnigrpo.infra.services.service import free_port
from tests.support.command import imported_by, omnigrpo

TINY = "random:tiny-smolvlm"


def test_help_imports_nothing_slow():
    assert not imported_by("omnigrpo.flows.cli") & {"torch", "prefect", "mlflow", "ray", "pydantic", "numpy"}


def test_the_version_is_the_installed_one(tmp_path):
    assert omnigrpo(tmp_path, "--version").stdout == f"omnigrpo {version('omnigrpo')}\n"


def test_flows_tasks_and_recipes_import_no_torch():
    modules = "omnigrpo.flows.grpo, omnigrpo.flows.cli.launch"
    assert not imported_by(modules) & {"torch", "transformers", "vllm", "megatron"}


def commands_in(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_in(command, f"{name} ")
        else:
            yield prefix + name, command


def test_the_manual_lists_every_command_and_option():
    lines = (Path(__file__).parents[2] / "docs/command-line.md").read_text().splitlines()
    usages = [line.split("`")[1] for line in lines if line.startswith("| `")]
    shared = {usage.split()[0] for usage in usages if usage.startswith("--")}
    for name, command in commands_in(typer.main.get_command(app)):
        usage = next((it for it in usages if f"{it} ".startswith(f"{name} ")), None)
        assert usage, name
        options = {it.opts[0] for it in command.params if it.opts[0].startswith("--")}
        assert all(option in usage for option in options - shared), name


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run", "Missing argument"),
        ("run smoke --set train.stesp=1", "Did you mean train.steps"),
        ("run smoke --set data.source={tmp}/nothing", "There is no data at"),
        ("run smoke --set model.source={tmp}/gpt2", "gpt2"),
        ("run smoke --set publish.uri={tmp}/gpt2/config.json", "not a folder that you can write to"),
        ("train smoke --set cluster.nodes=2", "the local runtime is one machine"),
        ("train smoke --set cluster.gpus_per_node=512", "needs 512 GPUs"),
        ("train smoke --set cluster.runtime=ray", "Set cluster.address or RAY_ADDRESS"),
        ("train smoke --set cluster.cpu_ranks=3", "cannot train in this layout"),
        ("evaluate smoke {tmp}/nothing", "not a model folder"),
        ("publish smoke", "has not been trained"),
        ("export {tmp}/gpt2 --out {tmp}/out", "not a whole omnigrpo checkpoint"),
        ("export models:/smoke/1 --out {tmp}/out", "`omnigrpo fetch` downloads it"),
        (f"convert {TINY} --out {{tmp}}/gpt2", "never overwritten"),
        ("fetch {tmp}/gpt2 --out {tmp}/out", "no published model"),
        ("rollback models:/smoke@champion", "name: use only"),
        ("clean --set retention.days=-1", "retention.days"),
        ("grade {tmp}/nothing.jsonl", "nothing.jsonl"),
        ("grade {tmp}/gpt2/rows.csv", "names `response` and `answer`"),
        ("bench nothing", "no benchmark"),
    ],
)
def test_bad_input_exits_2_with_one_message_before_any_server_starts(tmp_path, arguments, cause):
    (tmp_path / "gpt2").mkdir()
    (tmp_path / "gpt2/config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "gpt2/rows.csv").write_text("image,question,answer\n")
    command = omnigrpo(tmp_path / "home", *arguments.format(tmp=tmp_path).split(), "--json", expect=2)
    assert cause in command.json["error"]
    assert command.stderr.endswith(f"Error: {command.json['error']}\n")
    assert "Traceback" not in command.stderr
    assert not (tmp_path / "home/servers").exists()
    assert not (tmp_path / "out").exists()


def test_an_unreachable_cluster_is_refused(tmp_path):
    address = f"http://127.0.0.1:{free_port()}"
    command = omnigrpo(
        tmp_path,
        "convert",
        TINY,
        "--out",
        tmp_path / "out",
        expect=2,
        RAY_ADDRESS=address,
        RAY_AUTH_TOKEN="any",
    )
    assert f"Cannot reach Ray at {address}" in command.stderr


def test_grade(tmp_path):
    rows = [{"response": "<answer>two</answer>", "answer": "2"}, {"response": "3", "answer": "2"}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    graded = omnigrpo(tmp_path, "grade", tmp_path / "rows.jsonl", "--json").json
    assert (graded["verdicts"], graded["failed"]) == ([True, False], 0)
    (tmp_path / "mine.py").write_text("def score(response, example):\n    return example.label\n")
    broken = ["--set", f"rewards.accuracy={tmp_path}/mine.py:score"]
    refused = omnigrpo(tmp_path, "grade", tmp_path / "rows.jsonl", *broken, expect=2)
    assert "has no attribute 'label' (mine.py, line 2)" in refused.stderr.splitlines()[-2]


def test_convert_and_export_give_the_source_back_on_an_existing_cluster(tmp_path, ray_cluster):
    def run(*arguments):
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": ray_cluster.token}
        command = omnigrpo(tmp_path / "home", *arguments, "--json", RAY_ADDRESS=ray_cluster.jobs_url, **token)
        assert "omnigrpo.infra.services.supervisor" not in command.programs
        return command.json

    source = resolve_model(ModelSettings(source=TINY)).weights_folder()
    out = tmp_path / "a folder's name"
    converted = run("convert", source, "--out", out / "ours", "--set", "model.check_parity=false")
    exported = run("export", out / "ours", "--out", out / "hf")
    before, after = (
        {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
        for folder in (source, out / "hf")
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert converted["tensors"] == exported["tensors"] == len(before)
    assert sorted(path.name for path in out.iterdir()) == ["hf", "ours"]
