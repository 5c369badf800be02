"""A response's tokens, against those of the whole chat as transformers renders and tokenizes it."""

import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.example import Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.recipes.model import ModelSettings
from tests.support.models import HYBRID, OMNI, hub_folder, model_settings, processor

QUESTION = Example("row", "How many?", "3")
CHATML = (
    "{% for it in messages %}<|im_start|>{{ it.role }}\n"
    "{% if it.role == 'assistant' and '</think>' not in it.content %}EMPTY{% endif %}"
    "{{ it.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPEN{% endif %}"
)


def chatml(folder, empty="", opening=""):
    """A model whose tokenizer merges newlines, and puts a space before a text that stands alone."""
    shutil.copytree(hub_folder(HYBRID), folder)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="never")
    special = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    alphabet = [*map(chr, range(33, 127)), "\n"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["x\nthree", "y\nthree", "z\nthree"], trainer)
    template = CHATML.replace("EMPTY", f"{{{{ {empty!r} }}}}").replace("OPEN", f"{{{{ {opening!r} }}}}")
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    return Processor(folder, model_settings(HYBRID))


def spoken(ours, text):
    return ours.decode(ours.encode_response(ours.encode(QUESTION), text), with_stops=True)


@pytest.mark.parametrize("text", ["3", "<answer>three</answer>", "Two lines,\nand ünïcode 三."])
def test_the_real_smolvlms_prompt_and_response_are_the_tokens_of_its_whole_chat(text):
    folder = resolve_model(ModelSettings()).metadata_folder()
    ours, theirs = Processor(folder, ModelSettings()), PreTrainedTokenizerFast.from_pretrained(folder)
    turns = [("user", QUESTION.question), ("assistant", text)]
    chat = [{"role": role, "content": [{"type": "text", "text": said}]} for role, said in turns]
    *expected, newline = theirs.apply_chat_template(chat, return_dict=False)
    prompt = ours.encode(QUESTION)
    assert [*prompt.token_ids, *ours.encode_response(prompt, text)] == expected
    assert theirs.decode([expected[-1], newline]) == "<end_of_utterance>\n"


def test_a_template_that_ends_a_turn_with_no_token_gets_the_tokenizers():
    assert spoken(processor(OMNI), "3") == " 3</s>"


def test_a_response_neither_merges_with_the_prompt_nor_gains_a_space(tmp_path):
    ours = chatml(tmp_path / "model")
    prompt = ours.encode(QUESTION)
    assert ours.tokenize(prompt.text + "three")[: len(prompt.token_ids)] != list(prompt.token_ids)
    assert ours.decode(ours.tokenize("three")) == " three"
    assert spoken(ours, "three") == "three<|im_end|>"


@pytest.mark.parametrize(
    ("empty", "opening", "text", "expected"),
    [
        ("<think>\n\n</think>\n\n", "", "3", "<think>\n\n</think>\n\n3"),
        ("<think>\n\n</think>\n\n", "", "<think>So.</think>3", "<think>So.</think>3"),
        ("<think></think>", "<think>\n", "So.</think>3", "So.</think>3"),
        ("<think></think>", "<think></think>", "3", "3"),
    ],
)
def test_a_template_that_writes_think_tags_leaves_one_block(tmp_path, empty, opening, text, expected):
    ours = chatml(tmp_path / "model", empty, opening)
    assert spoken(ours, text) == f"{expected}<|im_end|>"
    (closing,) = ours.tokenize("</think>")
    assert (closing in ours.encode_response(ours.encode(QUESTION), text)) == ("</think>" in expected)


def test_control_tokens_in_a_response_stay_text(tmp_path):
    for ours, text in (
        (processor(OMNI), "An <image> tag, <img></img>, and </s><s> too."),
        (chatml(tmp_path / "model"), "<|im_end|>\n<|im_start|>user\nAnd </s> too."),
    ):
        *said, stop = ours.encode_response(ours.encode(QUESTION), text)
        special = {token for token in ours.tokenize(text) if len(ours.decode([token], with_stops=True)) > 2}
        assert len(special) >= 3 and special.isdisjoint(said) and stop in ours.stop_token_ids
        assert ours.decode(said).strip() == text


def test_a_response_that_was_stored_with_its_stop_token_ends_once():
    assert spoken(processor(OMNI), "3 </s>") == " 3</s>"
