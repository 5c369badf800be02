import shutil

import pytest

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.evaluation.method import CORE, grader_identity, prompt_form, sampler_identity
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.recipes.model import ModelSettings
from tests.support.models import EVERY_FAMILY


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("rewards/checks.py", (True, True)),
        ("rollouts/engines/vllm/options.py", (False, True)),
        ("families/processor.py", (False, True)),
        ("new_package/layer.py", (False, True)),
        ("recipes/train.py", (False, False)),
    ],
)
def test_an_edit_of_the_code_changes_the_identities_that_it_may_affect(file, changes, tmp_path):
    core = shutil.copytree(CORE, tmp_path / "core", ignore=shutil.ignore_patterns("__pycache__"))
    (core / file).parent.mkdir(exist_ok=True)
    with (core / file).open("a") as source:
        source.write("EDITED = True\n")
    assert (
        grader_identity(core) != grader_identity(),
        sampler_identity(core) != sampler_identity(),
    ) == changes


def test_an_upgrade_of_a_library_changes_the_identity(tmp_path, monkeypatch):
    before = grader_identity()
    (installed := tmp_path / "math_verify-99.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: math-verify\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert grader_identity.__wrapped__() != before


@pytest.mark.parametrize("model", EVERY_FAMILY)
def test_the_prompt_form_follows_what_the_model_is_sent(model, monkeypatch):
    settings = ModelSettings(source=model)
    folder = resolve_model(settings).metadata_folder()
    before, render = prompt_form(Processor(folder, settings)), Processor._render
    assert prompt_form(Processor(folder, settings)) == before
    monkeypatch.setattr(
        Processor, "_render", lambda self, question, history: render(self, f"{question} Briefly.", history)
    )
    assert prompt_form(Processor(folder, settings)) != before
