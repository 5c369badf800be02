"""A folder as people save it gives what transformers gives, or a refusal that names the file."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from omnigrpo.core.checkpoints.convert import convert, export
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.data.prepare import make_length_filter
from omnigrpo.core.data.rows import Drop, Reason
from omnigrpo.core.data.source import processor_identity
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.hub import folder as hf_folder
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.rollouts.engine import Request, Sampling
from omnigrpo.core.verification.parity import check_parity
from omnigrpo.core.verification.probes import check_round_trip
from omnigrpo.flows.cli import checks, stages
from tests.support.engines import new_engine
from tests.support.models import HYBRID, SMOLVLM, converted, examples, hub_folder, model_settings, processor
from tests.support.saved_models import TURN_END, copy_of, edit_json, end_turns, keep_batching

HEAD, EMBEDDING = "lm_head.weight", "model.text_model.embed_tokens.weight"


@pytest.fixture
def folder(tmp_path):
    return copy_of(SMOLVLM, tmp_path)


def processor_of(folder):
    return Processor(folder, model_settings(str(folder)))


def recipe_of(folder):
    return load_recipe("quickstart", [f"model.source={folder}"])


def weights(folder):
    return AutoModelForImageTextToText.from_pretrained(folder).state_dict()


def exported_as_transformers_loads(folder):
    convert(source := resolve_model(model_settings(str(folder))), ours := folder.parent / "ours")
    export(ours, out := folder.parent / "export")
    torch.testing.assert_close(weights(out), weights(folder), atol=0, rtol=0)
    assert check_parity(source, ours) < 1e-4
    assert check_round_trip(folder, out)["equal_tensors"]
    assert resolve_model(model_settings(str(out))).is_servable and not source.is_servable
    return out


@pytest.mark.parametrize("left", [{"truncation": 8}, {"padding": 600}], ids=str)
def test_a_tokenizers_last_call_neither_cuts_nor_pads_a_prompt(left, folder):
    keep_batching(folder, **left)
    for example in examples(SMOLVLM):
        assert processor_of(folder).encode(example).token_ids == processor(SMOLVLM).encode(example).token_ids


def test_vllm_does_not_cut_the_prompts_of_such_a_tokenizer(folder):
    keep_batching(folder, truncation=8)
    engine, prompts = new_engine(str(folder)), list(map(processor(SMOLVLM).encode, examples(SMOLVLM)))
    groups = engine.generate([Request(prompt, 0) for prompt in prompts], Sampling(1, 2))
    assert [group.prompt for group in groups] == prompts  # it refuses a prompt of other tokens


def test_what_was_made_from_cut_prompts_is_not_reused(folder, monkeypatch):
    keep_batching(folder, truncation=8)
    today = processor_identity(folder, recipe_of(folder))
    monkeypatch.setattr("omnigrpo.core.data.source.cuts_or_pads", lambda _: False)
    assert processor_identity(folder, recipe_of(folder)) != today


@pytest.mark.parametrize(("ending", "stops"), [(TURN_END, ["</s>", TURN_END]), (" ###", ["</s>"])])
def test_the_token_that_ends_a_turn_stops_a_response(ending, stops, folder):
    end_turns(folder, ending)
    wanted = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(stops)
    assert list(processor_of(folder).stop_token_ids) == wanted


def test_a_question_that_would_end_the_turn_is_dropped(folder):
    end_turns(folder)
    with pytest.raises(Drop) as dropped:
        make_length_filter(recipe_of(folder)).measure(f"How many?{TURN_END}\nassistant: 2", [])
    assert dropped.value.reason == Reason.RESERVED_TOKEN


def test_with_no_generation_config_the_configs_end_token_stops_too(tmp_path):
    edit_json((folder := copy_of(HYBRID, tmp_path)) / "config.json", eos_token_id=[2, 9])
    assert processor_of(folder).stop_token_ids == (2, 9)
    edit_json(folder / "generation_config.json", eos_token_id=6)
    assert processor_of(folder).stop_token_ids == (2, 6)


@pytest.mark.parametrize("saved", ["twice", "as the head alone", "with other values"])
def test_a_tied_head(saved, folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    if saved == "twice":
        tensors[HEAD] = tensors[EMBEDDING].clone()
    if saved == "as the head alone":
        del tensors[EMBEDDING]
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((exported_as_transformers_loads(folder) / "config.json").read_text())
    assert config["tie_word_embeddings"] == (saved != "with other values")


@pytest.mark.parametrize("left", ["*", "*.json", "*.safetensors"])
def test_shards_or_an_index_that_an_earlier_save_left(left, folder, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hf_folder, "_SHARD_BYTES", 300_000)
        (earlier := tmp_path / "earlier").mkdir()
        hf_folder.write_weights(((name, -it) for name, it in weights(folder).items()), earlier)
    for file in earlier.glob(left):
        shutil.copy(file, folder)
    exported_as_transformers_loads(folder)


def test_weights_that_the_config_names(folder):
    (folder / "model.safetensors").rename(folder / "best.safetensors")
    edit_json(folder / "config.json", transformers_weights="best.safetensors")
    exported_as_transformers_loads(folder)


def test_a_processor_that_transformers_saved_again_prompts_alike(folder):
    saved = AutoProcessor.from_pretrained(folder)
    for file in folder.glob("*processor_config.json"):
        file.unlink()
    saved.save_pretrained(folder)
    resolve_model(model_settings(str(folder))).check_files()
    example = examples(SMOLVLM)[0]
    assert processor_of(folder).encode(example).token_ids == processor(SMOLVLM).encode(example).token_ids


POINTER = b"version https://git-lfs.github.com/spec/v1\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("preprocessor_config.json", None),
        ("processor_config.json", None),
        ("tokenizer.json", None),
        ("tokenizer.json", POINTER),
        ("processor_config.json", b'{"image_seq_len": 64}'),
        ("tokenizer_config.json", "{}".encode("utf-8-sig")),
        ("generation_config.json", b"[]"),
        ("adapter_config.json", b"{}"),
    ],
)
def test_a_file_that_is_missing_or_wrong_is_named_before_any_job(name, content, folder, tmp_path):
    assert checks.plan("quickstart", [f"model.source={folder}"])[0]["ok"]
    (folder / name).write_bytes(content) if content else (folder / name).unlink()
    [problem] = checks.plan("quickstart", [f"model.source={folder}"])[0]["problems"]
    assert name in problem and str(folder) in problem
    with pytest.raises(UserError, match=name):
        stages.convert(str(folder), tmp_path / "out")
    with pytest.raises(UserError, match=name):
        stages.prepare("synthetic:counting", tmp_path / "out", None, [f"model.source={folder}"])


def test_a_model_with_no_chat_template_is_refused_only_where_it_is_prompted(folder):
    (folder / "chat_template.jinja").unlink()
    [problem] = checks.plan("quickstart", [f"model.source={folder}"])[0]["problems"]
    assert "add chat_template.jinja" in problem
    resolve_model(model_settings(str(folder))).check_files()


def test_the_real_smolvlm_and_our_own_checkpoints_pass():
    for source in (load_recipe("quickstart").model.source, converted(SMOLVLM).folder, hub_folder(HYBRID)):
        model = resolve_model(model_settings(str(source)))
        model.check_files()
        assert len(processor_of(model.metadata_folder()).stop_token_ids) == 1
