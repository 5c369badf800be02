import numpy as np
import pytest

from omnigrpo.core.groups import Completion, Prompt


def test_a_prompts_positions_count_up_unless_it_is_given_its_own():
    plain, own = Prompt("p", (7, 8, 9)), Prompt("p", (7, 8, 9), positions=(0, 4, 1))
    assert (plain.positions, plain.next_position, own.next_position) == ((0, 1, 2), 3, 5)
    with pytest.raises(ValueError, match="2 positions for 3 tokens"):
        Prompt("p", (7, 8, 9), positions=(0, 1))


@pytest.mark.parametrize(
    "wrong",
    [
        {"logprobs": (0.0,)},
        {"loss_mask": (True,)},
        {"policy_versions": (0,)},
        {"routed_experts": np.zeros((1, 2, 2))},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_completion_needs_one_value_for_each_token(wrong):
    with pytest.raises(ValueError, match="1 values for 2 tokens"):
        Completion(**{"token_ids": (7, 8), "logprobs": (), "finish_reason": "stop"} | wrong)


def test_a_completion_without_a_sampled_token_is_refused():
    with pytest.raises(ValueError, match="hides all of its tokens"):
        Completion((7, 8), (), "stop", loss_mask=(False, False))
