"""Runs the program in a published model's card, as a user who has only transformers would."""

import re
from types import SimpleNamespace


def program_text(card):
    return re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]


def cards_program(folder, monkeypatch):
    """Return its `ask` and `model`. After a question, `inputs` and `output` are those of `generate`."""

    def generate(**arguments):
        program.inputs, program.output = arguments, original(**arguments)
        return program.output

    monkeypatch.chdir(folder)
    exec(program_text((folder / "README.md").read_text()), names := {"__name__": "ask"})
    program = SimpleNamespace(ask=names["ask"], model=names["model"])
    original, program.model.generate = program.model.generate, generate
    return program
