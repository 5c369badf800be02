"""Hugging Face folders to our checkpoint and back."""

import json
import math
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from omnigrpo.core.checkpoints.convert import convert, export
from omnigrpo.core.checkpoints.random_models import write_random_model
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.reference import reference_logprobs
from omnigrpo.core.families.registry import family_of, random_config
from omnigrpo.core.hub import folder as hf_folder
from omnigrpo.core.rollouts.engine import Request, Sampling
from omnigrpo.core.verification.parity import check_parity
from tests.support.engines import new_engine
from tests.support.lora import saved
from tests.support.meta_models import megatron_regions, transformers_shapes
from tests.support.models import (
    HYBRID,
    OMNI,
    SMOLVLM,
    converted,
    edited,
    examples,
    hub_folder,
    new_trainer,
    recorded_groups,
    round_trip,
    same_bits,
    source,
)

SOUND = {
    "model_type": "parakeet",
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "intermediate_size": 64,
    "subsampling_conv_channels": 8,
    "convolution_bias": False,
    "num_mel_bins": 16,
    "projection_hidden_size": 64,
    "projection_bias": False,
    "sampling_rate": 16000,
}


@pytest.fixture(scope="module")
def released_omni(tmp_path_factory):
    """The tiny Omni in the released form: remote code, the old key names, a sound tower and buffers."""
    config = random_config("tiny-omni") | {"sound_config": SOUND}
    folder = write_random_model(config, tmp_path_factory.mktemp("released"))
    config = json.loads((folder / "config.json").read_text())
    del config["attribute_map"]
    for native, old in [
        ("text_config", "llm_config"),
        ("vision_hidden_size", "vit_hidden_size"),
        ("image_token_id", "img_context_token_id"),
    ]:
        config[old] = config.pop(native)
    label = "NemotronH_Nano_Omni_Reasoning_V3"
    config |= {
        "model_type": label,
        "architectures": [label],
        "auto_map": {"AutoConfig": "configuration.Config"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    extras = {
        "vision_model.radio_model.input_conditioner.norm_mean": torch.rand(3, 1, 1),
        "vision_model.radio_model.model.patch_generator.video_embedder.weight": torch.rand(
            64, 1536
        ).bfloat16(),
        "sound_encoder.encoder.feature_extractor.featurizer.window": torch.rand(400),
        "sound_encoder.encoder.layers.0.conv.norm.num_batches_tracked": torch.tensor(2**40 + 1),
    }
    return edited(folder, tmp_path_factory.mktemp("released"), lambda tensors: tensors.update(extras))


def test_sharded_folders_are_written_and_read(tmp_path, monkeypatch):
    monkeypatch.setattr(hf_folder, "_SHARD_BYTES", 300_000)
    export(converted(OMNI).folder, tmp_path / "sharded")
    assert len(hf_folder.weight_files(tmp_path / "sharded")) > 3
    assert same_bits(hub_folder(OMNI), round_trip(tmp_path / "sharded", tmp_path))


@pytest.mark.parametrize("hub_names", [True, False], ids=["hub-names", "in-memory-names"])
def test_a_native_save_converts(hub_names, released_omni, tmp_path):
    model = converted(str(released_omni)).family.load_reference(released_omni, torch.bfloat16)
    model.save_pretrained(native := tmp_path / "native", save_original_format=hub_names)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(released_omni / name, native)
    exported, released = (
        hf_folder.HubWeights(round_trip(native, tmp_path)),
        hf_folder.HubWeights(released_omni),
    )
    for name in released.shapes:
        if name.endswith(("weight", "bias")):
            assert torch.equal(exported.read(name), released.read(name)), name
    assert check_parity(source(native), tmp_path / "ours") < 1e-4
    assert [source(folder).is_servable for folder in (released_omni, native, tmp_path / "hf")] == [
        False,
        False,
        True,
    ]


def test_the_released_form_trains_and_its_export_loads_in_transformers_and_vllm(released_omni, tmp_path):
    assert same_bits(released_omni, round_trip(released_omni, tmp_path))
    trainer = new_trainer(converted(str(released_omni)))
    trainer.train(recorded_groups(OMNI), 1)
    trainer.save(tmp_path / "trained")
    trainer.finish_save()
    export(tmp_path / "trained", published := tmp_path / "published")

    before, after = hf_folder.HubWeights(released_omni), hf_folder.HubWeights(published)
    changed = {name for name in before.shapes if not torch.equal(before.read(name), after.read(name))}
    assert "mlp1.1.weight" in changed and changed <= {name for name, _ in trainer.weights()}

    engine = new_engine(str(published))
    (group,) = engine.generate([Request(engine.processor.encode(examples(OMNI)[0]), 0)], Sampling(1, 6))
    model = AutoModelForImageTextToText.from_pretrained(published, dtype=torch.float32)
    assert torch.equal(
        model.embed_audio.linear_1.weight, before.read("sound_projection.linear1.weight").float()
    )
    theirs = reference_logprobs(model, group.prompt, group.completions[0])
    # vLLM's are a little higher, as it leaves the banned tokens out.
    torch.testing.assert_close(theirs, torch.tensor(group.completions[0].logprobs), atol=0.1, rtol=0)


@pytest.mark.parametrize("name", [SMOLVLM, OMNI])
def test_an_fp32_trainings_export_keeps_changes_that_are_far_smaller_than_a_step_of_bf16(name, tmp_path):
    trainer = new_trainer(converted(name), optimizer={"lr": 1e-6, "weight_decay": 0}, freeze=["tower"])
    trainer.train(recorded_groups(name), 1)
    export(saved(trainer).folder, tmp_path)
    before, after = hf_folder.HubWeights(hub_folder(name)), hf_folder.HubWeights(tmp_path)
    trained = {key: weight for key, weight in trainer.weights() if weight.ndim > 1}

    def change(read):
        return torch.cat([(read(key).float() - before.read(key).float()).flatten() for key in trained])

    def share_kept(read):
        return (change(read) @ change(trained.get) / change(trained.get).square().sum()).item()

    assert share_kept(lambda key: trained[key].bfloat16()) < 0.1
    assert share_kept(after.read) == pytest.approx(1, abs=0.15)
    frozen = before.shapes.keys() - dict(trainer.weights()).keys()
    assert frozen and all(torch.equal(before.read(key), after.read(key)) for key in frozen)


def test_an_exports_processor_loads(tmp_path):
    export(converted(SMOLVLM).folder, tmp_path)
    assert AutoProcessor.from_pretrained(tmp_path).image_seq_len == 4


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop("mlp1.1.weight"), r"mlp1\.1\.weight is missing"),
        (lambda t: t.pop("sound_projection.norm.weight"), r"sound_projection\.norm\.weight is missing"),
        (lambda t: t.update(stray=torch.ones(1)), "stray is not part of this model"),
        (
            lambda t: t.update({"mlp1.0.weight": torch.ones(3)}),
            r"mlp1\.0\.weight has shape \[3\], not \[256\]",
        ),
        (
            lambda t: t.update(
                {"vision_model.radio_model.model.blocks.0.layer_scale1.lambda1": torch.zeros(64)}
            ),
            "vLLM ignores RADIO's LayerScale",
        ),
    ],
)
def test_a_wrong_tensor_is_named(edit, message, released_omni, tmp_path):
    with pytest.raises(UserError, match=message):
        convert(source(edited(released_omni, tmp_path, edit)), tmp_path / "ours")


def test_the_parity_check_catches_swapped_tensors(tmp_path):
    def swap(tensors):
        k, v = (f"language_model.backbone.layers.2.mixer.{name}_proj.weight" for name in "kv")
        tensors[k], tensors[v] = tensors[v], tensors[k]

    convert(source(edited(hub_folder(OMNI), tmp_path, swap)), tmp_path / "ours")
    with pytest.raises(UserError, match="does not compute what transformers does"):
        check_parity(source(hub_folder(OMNI)), tmp_path / "ours")


def test_a_cut_off_source_and_a_flipped_or_newer_checkpoint_are_refused(tmp_path):
    cut_off = Path(shutil.copytree(hub_folder(HYBRID), tmp_path / "cut")) / "model.safetensors"
    cut_off.write_bytes(cut_off.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        convert(source(cut_off.parent), tmp_path / "none")
    ours = Path(shutil.copytree(converted(HYBRID).folder, tmp_path / "ours"))
    with (ours / "__0_0.distcp").open("r+b") as file:
        file.seek(5000)
        file.write(b"flipped")
    with pytest.raises(UserError, match="fails its checksum"):
        export(ours, tmp_path / "hf")
    (ours / "checkpoint.json").write_text('{"format_version": 3}')
    with pytest.raises(UserError, match="Upgrade omnigrpo"):
        export(ours, tmp_path / "hf")


def test_the_real_30b_config_maps_every_tensor_of_transformers_and_of_megatron():
    path = Path(__file__).parents[4] / "shared/data/omni-30b-config.json"
    if not path.exists():
        pytest.skip("the 30B config is not in ../shared/data")
    family = family_of(json.loads(path.read_text()))
    mapped = {tensor.name: tensor.shape for tensor in family.model_tensors + family.unused_tensors()}
    theirs = transformers_shapes(family)
    optional = {name: shape for name, shape in theirs.items() if name not in mapped}
    assert theirs == mapped | optional and all(
        re.fullmatch(family.optional_tensors, name) for name in optional
    )

    stored = Counter()
    for tensor in family.model_tensors:
        for region in tensor.regions:
            stored[region.key, region.stored_shape] += region.box.size
    assert stored == megatron_regions(family)

    # The released checkpoint also holds the video embedder, and four buffers for its inputs.
    released = mapped | {name: shape for name, shape in optional.items() if "video_embedder" in name}
    buffers = ("correction_bias", "running_mean", "running_var", "num_batches_tracked")
    parameters = Counter()
    for name, shape in released.items():
        parameters[name[:4]] += 0 if name.endswith(buffers) else math.prod(shape)
    assert len(released) + 4 == 7349
    assert parameters == {
        "lang": 31_577_937_344,
        "visi": 653_611_520,
        "mlp1": 159_912_960,
        "soun": 624_084_992,
    }
    assert parameters.total() == 33_015_546_816
