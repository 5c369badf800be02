"""Hub tensors that are stored in another form than ours: transposed, interleaved, or in block FP8."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from omnigrpo.core.errors import UserError
from omnigrpo.core.hub.folder import HubWeights
from omnigrpo.core.hub.tensors import HubTensor, Interleave, Transpose, interleaved_regions, whole_region
from omnigrpo.core.verification.parity import check_parity
from tests.support.models import edited, hub_folder, round_trip, same_bits, source, with_each_tensor

MOE = "random:tiny-qwen3-moe"


def as_stored(pieces):
    return SimpleNamespace(read=dict(pieces).__getitem__)


def test_transposed_experts_with_alternating_columns_become_gate_rows_then_up_rows():
    hub = torch.arange(2 * 3 * 8).view(2, 3, 8)  # [experts, hidden, gate and up alternating]
    region = whole_region("fc1", (2, 8, 3))
    tensor = HubTensor("gate_up", (2, 3, 8), (region,), "language_model", (Transpose(), Interleave(1)))
    [(_, stored)] = pieces = tensor.split(hub)
    assert torch.equal(stored, torch.cat([hub[..., ::2].mT, hub[..., 1::2].mT], dim=1))
    assert torch.equal(tensor.assemble(as_stored(pieces)), hub)


@pytest.mark.parametrize("seed", range(20))
def test_any_chain_of_transforms_is_undone(seed):
    draw = random.Random(seed)
    hub = stored = torch.arange(6 * 12 * 18).view(6, 12, 18)
    choices = [Transpose(), *(Interleave(axis, parts) for axis in range(3) for parts in (2, 3))]
    transforms = tuple(draw.choices(choices, k=draw.randint(1, 4)))
    for transform in transforms:
        stored = transform.to_stored(stored)
    regions, _ = interleaved_regions("fused", [6, 12], draw.choice([1, 2, 3]), stored.shape[1:])
    tensor = HubTensor("any", hub.shape, regions, "language_model", transforms)
    assert torch.equal(tensor.assemble(as_stored(tensor.split(hub))), hub)


def in_fp8(scratch, block=128):
    """Write the model with a scale for each block of its projections. Return it, and what it stands for."""
    folder = shutil.copytree(hub_folder(MOE), scratch / "fp8")
    tensors = load_file(folder / "model.safetensors")
    meant = {name: tensor.clone() for name, tensor in tensors.items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight, values = tensors[name].float(), torch.empty_like(tensors[name], dtype=torch.float8_e4m3fn)
        scales = torch.empty([-(-size // block) for size in weight.shape])
        for row, column in torch.ones_like(scales).nonzero().tolist():
            own = slice(row * block, (row + 1) * block), slice(column * block, (column + 1) * block)
            scales[row, column] = scale = weight[own].abs().max() / 448 * (1 + row + 2 * column)
            values[own] = (weight[own] / scale).to(values.dtype)
            meant[name][own] = (values[own].float() * scale).bfloat16()
        tensors |= {name: values, f"{name}_scale_inv": scales}
    save_file(tensors, folder / "model.safetensors")
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [block, block]}
    config = json.loads((folder / "config.json").read_bytes()) | {"quantization_config": method}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, meant


def test_block_fp8_is_dequantised_and_exported_as_a_plain_model(tmp_path):
    folder, meant = in_fp8(tmp_path)
    weights = HubWeights(exported := round_trip(folder, tmp_path))
    assert weights.shapes.keys() == meant.keys()
    assert [name for name in meant if not torch.equal(weights.read(name), meant[name])] == []
    assert "quantization_config" not in json.loads((exported / "config.json").read_bytes())
    assert source(exported).is_servable and not source(folder).is_servable
    assert check_parity(source(folder), tmp_path / "ours") < 1e-4


def test_scales_in_e8m0_give_what_they_give_in_fp32(tmp_path):
    def exported(dtype):
        def change(name, tensor):
            return tensor.to(torch.float8_e8m0fnu).to(dtype) if name.endswith("_scale_inv") else tensor

        return round_trip(with_each_tensor(release, own := tmp_path / str(dtype), change), own)

    release = in_fp8(tmp_path)[0]
    assert same_bits(exported(torch.float8_e8m0fnu), exported(torch.float32))


def test_fp8_in_other_blocks_is_refused(tmp_path):
    with pytest.raises(UserError, match="a scale for each 128 x 128 block"):
        round_trip(in_fp8(tmp_path, block=64)[0], tmp_path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors, name: tensors.pop(f"{name}_scale_inv"), "is in FP8, but has no"),
        (lambda tensors, name: tensors.update({name: tensors[name].bfloat16()}), "is not part of this model"),
    ],
)
def test_an_fp8_weight_without_its_scale_or_a_scale_without_its_weight_is_refused(spoil, message, tmp_path):
    name = "model.layers.0.self_attn.o_proj.weight"
    with pytest.raises(UserError, match=message):
        round_trip(edited(in_fp8(tmp_path)[0], tmp_path, lambda tensors: spoil(tensors, name)), tmp_path)
