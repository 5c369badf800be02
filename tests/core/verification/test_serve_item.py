"""How a server's reply is judged. transformers' own pipeline stands in for `vllm serve`."""

import json
import shutil
from functools import partial

import httpx
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from omnigrpo.core.errors import UserError
from omnigrpo.core.publishing.defaults import write_defaults
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.verification import probes
from tests.support.models import SMOLVLM, hub_folder


def reply_to(folder, request):
    image, question = json.loads(request.content)["messages"][0]["content"]
    turn = [{"role": "user", "content": [{"type": "image", "url": image["image_url"]["url"]}, question]}]
    inputs = AutoProcessor.from_pretrained(folder).apply_chat_template(
        turn, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    logprob, token = model(**inputs).logits[0, -1].log_softmax(-1).max(0)
    choice = {"token_ids": [token.item()], "logprobs": {"content": [{"logprob": logprob.item()}]}}
    return {"prompt_token_ids": inputs["input_ids"][0].tolist(), "choices": [choice]}


def check_folder(folder, monkeypatch, spoil=lambda reply: None, status=200):
    def answer(request):
        spoil(reply := reply_to(folder, request))
        return httpx.Response(status, json=reply)

    client = httpx.Client(transport=httpx.MockTransport(answer), base_url="http://localhost")
    monkeypatch.setattr(probes, "_server", lambda *_: client)
    return probes.check_serving(folder, load_recipe(None, ["train.precision=fp32"]))


@pytest.fixture
def check(tmp_path, monkeypatch):
    write_defaults(folder := shutil.copytree(hub_folder(SMOLVLM), tmp_path / "model"), ModelSettings())
    return partial(check_folder, folder, monkeypatch)


def test_a_model_that_by_default_gets_more_tiles_than_in_training_is_refused(monkeypatch):
    with pytest.raises(UserError, match="other tokens of a prompt"):
        check_folder(hub_folder(SMOLVLM), monkeypatch)


def test_a_server_that_answers_as_transformers_does_passes(check):
    assert check() == {"tokens": 1, "tmpe": pytest.approx(1, abs=1e-4)}


@pytest.mark.parametrize(
    ("spoil", "status", "reason"),
    [
        (lambda reply: reply["prompt_token_ids"].pop(), 200, "other tokens of a prompt"),
        (lambda reply: reply["choices"][0]["logprobs"]["content"][0].update(logprob=-20), 200, "disagree"),
        (dict.clear, 400, "refused a question"),
    ],
)
def test_one_that_does_not_is_refused(check, spoil, status, reason):
    with pytest.raises(UserError, match=reason):
        check(spoil, status)
