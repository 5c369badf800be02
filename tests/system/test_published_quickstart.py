"""The published quickstart model, asked by its card's own program, scores what its card says."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.example import IMAGE_PLACEHOLDER
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.rewards.grader import Grader
from tests.support.command import omnigrpo
from tests.support.published import program_text

pytestmark = [pytest.mark.system, pytest.mark.timeout(3600)]

ASK_ALL = """
import json, sys
from ask import ask

print(json.dumps([ask(*row) for row in json.load(sys.stdin)]))
assert "omnigrpo" not in sys.modules
"""


def test_plain_transformers_scores_within_three_points_of_the_card(tmp_path):
    summary = omnigrpo(tmp_path, "run", "quickstart", "--json").json
    card = (folder := Path(summary["published_uri"])).joinpath("README.md").read_text()
    [prepared] = tmp_path.glob("results/prepare/[0-9a-f]*")
    examples, rows = list(PreparedData(prepared).held_out["val"]), []
    for number, example in enumerate(examples):
        (image := tmp_path / f"{number}.png").write_bytes(example.images[0].data)
        rows.append([example.question.removeprefix(IMAGE_PLACEHOLDER).rpartition("\n")[0], str(image)])
    (tmp_path / "ask.py").write_text(program_text(card))
    command, variables = [sys.executable, "-c", ASK_ALL], {"PYTHONPATH": str(tmp_path)}
    answers = json.loads(
        subprocess.check_output(command, cwd=folder, env=variables, input=json.dumps(rows).encode())
    )
    with Grader(load_recipe("quickstart").rewards, opens_thinking=False) as grader:
        right = [grader.grade([answer], it)[0].correct for answer, it in zip(answers, examples, strict=True)]
    measured, stated = 100 * sum(right) / len(right), float(re.search(r"\| trained \| ([\d.]+)%", card)[1])
    print(f"On {len(right)} rows the card says {stated}%, and plain transformers scores {measured:.1f}%.")
    assert abs(measured - stated) <= 3
    assert measured > 100 * summary["baseline"]["accuracy"] + 3  # so the base model would not have passed
