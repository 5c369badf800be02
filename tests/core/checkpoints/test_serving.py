"""An export in `vllm serve`, which has none of our patches."""

import base64

import httpx
import pytest
import torch
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from omnigrpo.core.checkpoints.convert import export
from omnigrpo.core.example import Example
from omnigrpo.core.publishing.defaults import write_defaults
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.rollouts.engines.vllm.options import import_vllm
from omnigrpo.core.verification.probes import check_serving
from tests.support.models import OMNI, SMOLVLM, converted, hub_folder, image_file, model_settings, processor
from tests.support.saved_models import copy_of
from tests.support.vllm_server import vllm_serve

IMAGE_URL = "data:image/png;base64," + base64.b64encode(image_file(90, 60).data).decode()
QUESTION = {"type": "text", "text": "How many?"}
TURN = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE_URL}}, QUESTION]}]


def transformers_answer(folder):
    processor = AutoProcessor.from_pretrained(folder)
    turn = [{"role": "user", "content": [{"type": "image", "url": IMAGE_URL}, QUESTION]}]
    inputs = processor.apply_chat_template(
        turn, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return model.generate(**inputs, max_new_tokens=5, do_sample=False)[
        0, inputs["input_ids"].shape[1] :
    ].tolist()


@retry(retry=retry_if_exception_type(httpx.ConnectError), stop=stop_after_delay(600), wait=wait_fixed(1))
def served_answer(server, socket):
    assert server.poll() is None, "vllm serve exited"
    request = {"messages": TURN, "max_tokens": 5, "temperature": 0, "return_token_ids": True}
    with httpx.Client(transport=httpx.HTTPTransport(uds=str(socket)), timeout=300, trust_env=False) as client:
        reply = client.post("http://localhost/v1/chat/completions", json=request).raise_for_status()
    return reply.json()["prompt_token_ids"], reply.json()["choices"][0]["token_ids"]


def test_vllm_serve_and_transformers_see_the_scored_prompt_and_give_the_same_answer(tmp_path):
    export(converted(SMOLVLM).folder, folder := tmp_path / "model")
    write_defaults(folder, model_settings(SMOLVLM))
    scored = processor(SMOLVLM).encode(Example("row", "<image>How many?", "", (image_file(90, 60),)))
    with vllm_serve(folder, tmp_path, "--uds", tmp_path / "s") as server:
        assert served_answer(server, tmp_path / "s") == (list(scored.token_ids), transformers_answer(folder))


def test_vllm_writes_a_chat_about_an_image_as_omni_was_trained_on_it(tmp_path):
    def vllms_prompt(folder):
        config = import_vllm().EngineArgs(model=str(folder), max_model_len=512).create_model_config()
        from vllm.renderers.chat_utils import parse_chat_messages
        from vllm.renderers.hf import resolve_chat_template_content_format, safe_apply_chat_template

        tokenizer = AutoTokenizer.from_pretrained(folder)
        form = resolve_chat_template_content_format(None, None, "auto", tokenizer, model_config=config)
        chat, *_ = parse_chat_messages(TURN, config, content_format=form)
        return safe_apply_chat_template(config, tokenizer, chat, tokenize=False, add_generation_prompt=True)

    ours = processor(OMNI).render_chat(["<image>\nHow many?"])
    write_defaults(published := copy_of(OMNI, tmp_path), model_settings(OMNI))
    assert vllms_prompt(published) == ours != vllms_prompt(hub_folder(OMNI))


@pytest.mark.system
@pytest.mark.timeout(900)
def test_a_text_model_passes_the_cards_check_of_serving(tmp_path):
    write_defaults(folder := copy_of(name := "random:tiny-qwen3", tmp_path), model_settings(name))
    found = check_serving(folder, load_recipe(None, ["train.precision=fp32"]))
    assert found["tokens"] > 0 and found["tmpe"] < 1.001
