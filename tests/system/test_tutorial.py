"""The tutorial, exactly as written, teaches the real SmolVLM. With `-s` it prints the page's outputs."""

import re

import pytest

from tests.support.tutorial import follow_tutorial

pytestmark = [pytest.mark.system, pytest.mark.timeout(3600)]


def test_the_tutorials_model_learns_to_count(tmp_path):
    *_, run, ask, program = commands = follow_tutorial(tmp_path)
    print(*(command.stderr + command.stdout for command in commands), sep="\n")
    before, after = map(float, re.findall(r"Score (?:before|after) +right_dose ([\d.]+)", run.stdout))
    assert after > before + 0.1
    assert "Promoted to champion" in run.stdout
    assert [it.stdout.splitlines()[-1].strip(" .") for it in (ask, program)] == ["4", "4"]
