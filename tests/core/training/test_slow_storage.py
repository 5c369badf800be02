"""NCCL ends a process that waits in a collective for ten minutes, so none may wait there for storage."""

import pickle

import pytest

from tests.support import rank_programs
from tests.support.models import OMNI, converted, recorded_groups
from tests.support.ranks import on_ranks


@pytest.mark.parametrize("background", [True, False], ids=["background", "foreground"])
def test_no_rank_waits_in_a_collective_while_another_reads_or_writes(background, tmp_path):
    arguments = converted(OMNI).folder, pickle.dumps(recorded_groups(OMNI)), tmp_path / "save"
    (_, delays), (collectives, _) = on_ranks(
        2, rank_programs.time_slow_storage, *arguments, checkpoints={"background": background}
    )
    assert len(delays) == 8 and collectives
    waited_for = [
        what
        for what, start, end in delays
        if any(entered < (start + end) / 2 and end < left for entered, left in collectives)
    ]
    assert waited_for == []
