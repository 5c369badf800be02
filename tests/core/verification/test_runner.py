"""A real run with only the library, in a tree with no git, and its record taken into a clone."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from omnigrpo.core.errors import UserError
from omnigrpo.core.verification.checkout import Checkout
from omnigrpo.core.verification.probes import check_round_trip
from tests.support.cards import commit_all, copy_of_the_project
from tests.support.command import omnigrpo
from tests.support.models import OMNI, hub_folder

WITHOUT_ORCHESTRATION = """
import runpy, sys
sys.modules.update(dict.fromkeys(["ray", "prefect", "mlflow", "vllm", "boto3", "typer"]))
runpy.run_module("omnigrpo.core.cards", run_name="__main__")
"""


def test_a_library_only_run_fills_its_items(tmp_path):
    root, record = copy_of_the_project(tmp_path / "project"), tmp_path / "record.json"
    arguments = ["tiny-omni", "library", "--out", record]
    subprocess.run([sys.executable, "-c", WITHOUT_ORCHESTRATION, *arguments], cwd=root, check=True)

    def there(*arguments, expect=0):
        return omnigrpo(tmp_path / "home", *arguments, "--json", expect=expect, PYTHONPATH=str(root)).json

    assert "git cannot read a history" in there("cards", "fill", record, expect=2)["error"]
    commit = commit_all(root)
    filled = there("cards", "fill", record)["verified"]
    assert list(filled) == ["convert", "round_trip", "forward_parity", "train", "resume", "evaluate"]
    assert filled["round_trip"]["equal_tensors"] == filled["convert"]["tensors"] > 0
    assert filled["resume"] == {"resumed_from": 10, "compared_steps": 2, "largest_difference": 0}
    assert {item.commit for item in Checkout(root).setup("tiny-omni", "library").verified.values()} == {
        commit
    }

    assert "runs without the flow" in there("verify", "tiny-omni", "library", expect=2)["error"]
    assert not (tmp_path / "home/servers").exists()
    (root / "docs/support.md").write_text("Everything works.")
    assert "docs/support.md is not what" in there("cards", "check", expect=2)["error"]


@pytest.mark.parametrize("change", ["one bit", "dtype", "missing"])
def test_a_round_trip_must_be_exact(tmp_path, change):
    tensors = load_file(hub_folder(OMNI) / "model.safetensors")
    name = next(name for name, tensor in tensors.items() if tensor.dtype == torch.bfloat16)
    if change == "one bit":
        tensors[name] = tensors[name].clone()
        tensors[name].view(torch.int16).view(-1)[-1] ^= 1
    elif change == "dtype":
        tensors[name] = tensors[name].float()
    else:
        del tensors[name]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="1 tensors did not come back"):
        check_round_trip(hub_folder(OMNI), tmp_path)
