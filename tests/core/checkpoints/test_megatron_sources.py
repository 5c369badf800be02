"""Checkpoints that Megatron wrote, and Megatron reading ours."""

import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from omnigrpo.core.checkpoints.convert import convert, export
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.verification.parity import check_parity
from tests.support.megatron_fixtures import CANONICAL, bridge_tensors, save_with_megatron
from tests.support.models import OMNI, converted, hub_folder, new_trainer, same_bits

ONE_TENSOR = {"language_model.output_layer.weight": torch.ones(4, 4)}
LEGACY_TENSOR = {f"llava_model.{key}": tensor for key, tensor in ONE_TENSOR.items()}
PROVIDER = {"_target_": CANONICAL["_target_"]}


def hub_tensors():
    return load_file(hub_folder(OMNI) / "model.safetensors")


def resolve(folder):
    return resolve_model(ModelSettings(source=str(folder), hf_config=str(hub_folder(OMNI))))


@pytest.mark.parametrize("stacked_tower", [True, False], ids=["stacked-tower", "tower-by-layer"])
def test_a_bridge_checkpoint_gives_back_the_hub_tensors(stacked_tower, tmp_path):
    source = resolve(save_with_megatron(tmp_path / "bridge", bridge_tensors(hub_tensors(), stacked_tower)))
    convert(source, tmp_path / "ours")
    export(tmp_path / "ours", tmp_path / "hf")
    assert same_bits(hub_folder(OMNI), tmp_path / "hf")
    assert check_parity(source, tmp_path / "ours") < 1e-4


def test_a_bridge_checkpoint_without_a_weight_is_refused_by_its_key(tmp_path):
    tensors = bridge_tensors(hub_tensors())
    del tensors["language_model.decoder.layers.0.mixer.in_proj.weight.dt"]
    with pytest.raises(UserError, match=r"layers\.0\.mixer\.in_proj\.weight\.dt is missing\."):
        convert(resolve(save_with_megatron(tmp_path / "bridge", tensors)), tmp_path / "ours")


def test_megatrons_own_loader_reads_our_checkpoint():
    from megatron.core import dist_checkpointing, parallel_state

    language = new_trainer(converted(OMNI)).policy.language
    expected = {name: value.clone() for name, value in language.state_dict().items() if value is not None}
    for value in language.state_dict().values():
        if value is not None:
            value.zero_()
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    wanted = language.sharded_state_dict("language_model.", metadata=metadata)
    wanted = {name: entry for name, entry in wanted.items() if not name.endswith("_extra_state")}
    loaded = dist_checkpointing.load(wanted, converted(OMNI).folder)
    assert all(
        torch.equal(loaded[f"language_model.{name}"].float(), value) for name, value in expected.items()
    )


@pytest.mark.parametrize(
    ("tensors", "model_config", "sign"),
    [
        (LEGACY_TENSOR, None, "keys start with llava_model"),
        (LEGACY_TENSOR, CANONICAL, "keys start with llava_model"),
        (ONE_TENSOR, PROVIDER | {"nemotron_omni_contract": "llava_collapse_expand_v1"}, "llava_collapse"),
        (ONE_TENSOR, PROVIDER | {"nemotron_omni_contract": None}, "is null"),
        (ONE_TENSOR, PROVIDER, "has no nemotron_omni_contract"),
    ],
)
def test_a_legacy_checkpoint_is_refused_by_either_sign(tensors, model_config, sign, tmp_path):
    with pytest.raises(UserError, match=rf"legacy LLaVA layout .*{sign}.*omnigrpo convert \S+ --out"):
        resolve(save_with_megatron(tmp_path, tensors, model_config))


def test_a_config_style_save_needs_no_contract_but_does_need_its_hub_config(tmp_path):
    save_with_megatron(tmp_path, ONE_TENSOR, {"_target_": "bridge.NemotronOmniModelConfig"})
    assert resolve(tmp_path).layout == "bridge"
    with pytest.raises(UserError, match="--hf-config"):
        resolve_model(ModelSettings(source=str(tmp_path)))


@pytest.mark.parametrize("command", ["convert", "train"])
def test_the_commands_refuse_a_legacy_checkpoint_with_no_torch_and_no_weights(command, tmp_path):
    legacy = save_with_megatron(tmp_path / "legacy", LEGACY_TENSOR)
    for weights in legacy.glob("*/*.distcp"):
        weights.unlink()
    arguments = {
        "convert": ["convert", legacy, "--out", tmp_path / "out"],
        "train": ["train", "smoke", "--set", f"model.source={legacy}"],
    }
    without_torch = "import sys; sys.modules['torch'] = None; from omnigrpo.flows.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", without_torch, *arguments[command]], capture_output=True, text=True
    )
    assert done.returncode == 2, done.stderr
    assert done.stderr.count("legacy LLaVA layout") == 1 and "Traceback" not in done.stderr


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_reading_an_index_runs_nothing_from_its_pickle(tmp_path):
    index = save_with_megatron(tmp_path / "bridge", ONE_TENSOR) / "iter_0000007" / ".metadata"
    metadata = pickle.loads(index.read_bytes())
    metadata.planner_data = MakesAFile(tmp_path / "ran")
    index.write_bytes(pickle.dumps(metadata))
    assert resolve(tmp_path / "bridge").layout == "bridge"
    assert not (tmp_path / "ran").exists()
    pickle.loads(index.read_bytes()).planner_data.close()
    assert (tmp_path / "ran").exists()
