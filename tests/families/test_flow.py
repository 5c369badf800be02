"""Every family through the whole flow, by the real command: no stage finds a process that a test prepared."""

import json

import pytest

from tests.support.command import as_flags, omnigrpo
from tests.support.models import EVERY_FAMILY, processor
from tests.support.real_runs import ONE_RANK

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200)]


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_a_family_is_converted_trained_scored_and_published(name, tmp_path):
    settings = [f"model.source={name}", *ONE_RANK, "train.steps=2"]
    if not processor(name).family.tower:
        rows = [json.dumps({"question": f"What is {n} + 1?", "answer": str(n + 1)}) for n in range(24)]
        (table := tmp_path / "sums.jsonl").write_text("\n".join(rows))
        settings += [f"data.source={table}", "data.text_only_rows=true"]
    summary = omnigrpo(tmp_path / "home", "run", "smoke", *as_flags(settings), "--json").json
    assert set(summary["stages"].values()) == {"built"} and "publish" in summary["stages"]
    assert summary["training"]["median_tmpe"] < 1.001
    [converted] = tmp_path.glob("home/results/convert/*/manifest.json")
    assert json.loads(converted.read_text())["summary"]["logprob_gap"] < 1e-4
