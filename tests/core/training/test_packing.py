from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omnigrpo.core.errors import UserError
from omnigrpo.core.groups import Completion, Prompt
from omnigrpo.core.kernels.segments import ROOT
from omnigrpo.core.model.context_parallel import cp_slice
from omnigrpo.core.training.objectives import Sample
from omnigrpo.core.training.packing import GroupChunk, Packer

IMAGE = 3
tokens = st.lists(st.integers(10, 99), min_size=1, max_size=12).map(tuple)


def chunk(prompt, *completions):
    samples = tuple(Sample(Completion(ids, (0.0,) * len(ids), "stop"), 1.0) for ids in completions)
    return GroupChunk(Prompt("p", prompt), samples)


def predictions(row):
    """Each target's label, with every token that it sees, worked out from the row alone."""
    ids, segments = row.token_ids.tolist(), row.segments
    for at, label in zip(row.targets.indices.tolist(), row.targets.labels.tolist(), strict=True):
        run = max(index for index, start in enumerate(segments.starts) if start <= at)
        seen, parent = ids[segments.starts[run] : at + 1], segments.parents[run]
        if parent != ROOT:
            seen = ids[segments.starts[parent] :][: segments.lengths[parent]] + seen
        assert row.positions[at] == len(seen) - 1
        yield (*seen, label)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(tokens, st.lists(tokens, min_size=1, max_size=5)), min_size=1, max_size=6),
    st.builds(
        Packer,
        st.sampled_from([8, 24, 400]),
        st.sampled_from([1, 8]),
        st.integers(1, 3),
        st.booleans(),
        st.just(IMAGE),
    ),
)
def test_every_token_is_predicted_once_from_exactly_its_own_past(groups, packer):
    shares = packer.pack([chunk(prompt, *completions) for prompt, completions in groups])
    rows = [row for share in shares for row in share]
    expected = [
        prompt + ids[: end + 1]
        for prompt, completions in groups
        for ids in completions
        for end in range(len(ids))
    ]
    assert sorted(found for row in rows for found in predictions(row)) == sorted(expected)
    assert len({len(share) for share in shares}) == 1
    for row in rows:
        assert len(row.token_ids) % packer.multiple == 0 and row.segments.total == len(row.token_ids)
        assert len(row.token_ids) <= packer.row_tokens or len(row.targets.loss_weights) == 1


def test_a_shared_prompt_is_held_once():
    group = chunk(tuple(range(10, 60)), *[(70, 71)] * 8)
    lengths = [len(Packer(1000, 1, 1, share, IMAGE).pack([group])[0][0].token_ids) for share in (True, False)]
    assert lengths == [49 + 8 * 2, 8 * 51]


@pytest.mark.parametrize(
    ("share", "expected"), [(True, [0, 5, 1, 2, 6, 7, 2, 6]), (False, [0, 5, 1, 2, 6, 7, 0, 5, 1, 2, 6])]
)
def test_a_row_has_its_prompts_own_positions_and_completions_count_on_from_the_highest(share, expected):
    group = chunk((10, 11, 12, 13), (20, 21, 22), (30, 31))
    group = replace(group, prompt=replace(group.prompt, positions=(0, 5, 1, 2)))
    ((row,),) = Packer(64, 1, 1, share, IMAGE).pack([group])
    assert row.positions.tolist() == expected


def test_replicas_get_nearly_equal_tokens():
    groups = [chunk((10, 11), (12,) * length) for length in (90, 10, 60, 40, 55, 45, 30, 70)]
    loads = [sum(len(row.token_ids) for row in rows) for rows in Packer(256, 1, 4, True, IMAGE).pack(groups)]
    assert loads == [102] * 4


def test_three_tokens_are_padded_for_sixteen_ranks_and_their_stretches_join_up():
    ((row,),) = Packer(64, 2 * 8, 1, True, IMAGE).pack([chunk((10, 11), (12, 13))])
    parts = [row.token_ids[cp_slice(len(row.token_ids), rank, 8)] for rank in range(8)]
    assert [len(part) for part in parts] == [2] * 8
    assert torch.cat(parts).tolist() == [10, 11, 12] + [0] * 13


def test_image_tokens_without_features_are_refused():
    with pytest.raises(UserError, match="2 image tokens for 0 image features"):
        Packer(64, 1, 1, True, IMAGE).pack([chunk((10, IMAGE, IMAGE, 11), (12,))])
