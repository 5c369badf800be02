"""Copies of the tiny models, as people's scripts leave them."""

import json
import shutil

from tokenizers import Tokenizer

from tests.support.models import hub_folder

TURN_END = "<end_of_utterance>"


def copy_of(name, scratch):
    return shutil.copytree(hub_folder(name), scratch / "saved")


def edit_json(file, **values):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | values))


def keep_batching(folder, truncation=None, padding=None):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if truncation:
        tokenizer.enable_truncation(truncation)
    if padding:
        tokenizer.enable_padding(length=padding, pad_token="<pad>")
    tokenizer.save(str(folder / "tokenizer.json"))


def end_turns(folder, ending=TURN_END):
    file = folder / "chat_template.jinja"
    file.write_text(file.read_text().replace("{{ '\\n' }}", ending + "{{ '\\n' }}"))
