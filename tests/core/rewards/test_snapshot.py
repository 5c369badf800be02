"""A reward runs as it was when the run started, with the local modules that it imports."""

import os
import shutil
import sys

import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Example
from omnigrpo.core.recipes.rewards import RewardSettings
from omnigrpo.core.rewards.custom import reward_snapshot
from omnigrpo.core.rewards.grader import Grader
from tests.support.data import write

ROW = Example("row", "?", "1")
SCORE = "def score(response, example):\n"
OWN_FOLDER = "import os, sys\nsys.path.insert(0, os.path.dirname(__file__))\n"
# The reward's name, its files, and the one of them that sets VALUE.
LAYOUTS = {
    "one file": ("{}/mine.py:score", {}, "mine.py"),
    "beside it": (
        "{}/mine.py:score",
        {"mine.py": f"import helper\n{SCORE} return helper.VALUE"},
        "helper.py",
    ),
    "by sys.path, when called": (
        "{}/mine.py:score",
        {"mine.py": f"{OWN_FOLDER}{SCORE} from helper import VALUE\n return VALUE"},
        "helper.py",
    ),
    "in a plain folder": (
        "{}/mine.py:score",
        {"mine.py": f"from lib import a\n{SCORE} return a.VALUE", "lib/a.py": "from .b import VALUE"},
        "lib/b.py",
    ),
    "in its package": (
        "team.rewards.mine:score",
        {
            "team/__init__.py": "from . import rewards",
            "team/rewards/__init__.py": "",
            "team/rewards/mine.py": f"from ..values import VALUE\n{SCORE} return VALUE",
        },
        "team/values.py",
    ),
}


def project(folder, layout, value):
    name, files, changing = LAYOUTS[layout]
    for file, text in (files | {changing: f"VALUE = {value}\n{SCORE} return VALUE"}).items():
        write(folder / file, text)
    return RewardSettings(weights={name.format(folder): 1})


def grade(settings, code):
    with Grader(settings, False, code) as grader:
        return grader.grade(["1"], ROW)[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edit_changes_the_identity_and_not_what_a_started_run_uses(layout, tmp_path, monkeypatch):
    if layout == "in its package":
        monkeypatch.syspath_prepend(tmp_path)
    settings = project(tmp_path, layout, 0.25)
    code, identity = reward_snapshot(settings), reward_snapshot(settings).rewards[0].identity
    assert set(code.sources()) == {*LAYOUTS[layout][1], LAYOUTS[layout][2]} and "team" not in sys.modules

    project(tmp_path, layout, 1)
    assert reward_snapshot(settings).rewards[0].identity != identity
    assert (grade(settings, code).reward, grade(settings, reward_snapshot(settings)).reward) == (0.25, 1)
    shutil.rmtree(tmp_path)
    assert grade(settings, code).reward == 0.25


def test_a_reward_still_finds_its_data_and_the_libraries_that_its_neighbours_are_named_after(tmp_path):
    reads = "pathlib.Path(__file__).with_name('value.yaml').read_text()"
    write(tmp_path / "mine.py", f"import pathlib, yaml\n{SCORE} return yaml.safe_load({reads})")
    write(tmp_path / "value.yaml", "0.5")
    write(tmp_path / "yaml.py", "raise SystemExit")
    settings = RewardSettings(weights={f"{tmp_path}/mine.py:score": 1})
    assert grade(settings, reward_snapshot(settings)).reward == 0.5


def test_a_module_that_no_statement_names_is_reported_and_must_not_change(tmp_path, capfd):
    write(tmp_path / "mine.py", f"{OWN_FOLDER}helper = __import__('helper')\n{SCORE} return helper.VALUE")
    helper = write(tmp_path / "helper.py", "VALUE = 0.5")
    settings = RewardSettings(weights={f"{tmp_path}/mine.py:score": 1})
    code = reward_snapshot(settings)
    assert grade(settings, code).reward == 0.5 and "edits will not make new results" in capfd.readouterr().err
    os.utime(helper, (code.taken_at + 1,) * 2)
    with pytest.raises(UserError, match=r"helper\.py was changed after the run had started"):
        grade(settings, code)


def test_two_modules_of_one_name_are_refused(tmp_path):
    both = [project(tmp_path / str(value), "beside it", value).weights for value in (0, 1)]
    with pytest.raises(UserError, match="two modules named helper"):
        reward_snapshot(RewardSettings(weights=both[0] | both[1]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_source_is_read_as_python_reads_it(encoding, tmp_path):
    declared = "# coding: latin-1\r\n" * (encoding == "latin-1")
    write(tmp_path / "mine.py", f"{declared}{SCORE} return len('é') / 2\r\n".encode(encoding))
    settings = RewardSettings(weights={f"{tmp_path}/mine.py:score": 1})
    assert grade(settings, reward_snapshot(settings)).reward == 0.5
    write(tmp_path / "mine.py", SCORE.encode("utf-16"))
    with pytest.raises(UserError, match="Save it as UTF-8"):
        reward_snapshot(settings)
