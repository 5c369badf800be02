"""The buffer on a real engine. tests/core/training/test_interruptions.py has it in the loop."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from omnigrpo.core.groups import Completion, Prompt, RewardedGroup
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.core.rollouts.buffer import BufferState, RolloutBuffer, RolloutSource, staleness
from omnigrpo.core.rollouts.engine import Request, as_groups
from omnigrpo.core.tracking import PhaseTimer
from tests.support.engines import unchanged_engine
from tests.support.models import OMNI, examples, processor
from tests.support.training import tiny_recipe


def test_staleness_is_that_of_the_oldest_sampled_token():
    def stale_by(*completions):
        (group,) = as_groups([Request(Prompt("p", (1,)), 0)], [{0: completions}], version=6)
        return staleness([RewardedGroup(group)], step=7)

    fresh = Completion((7, 8, 9), (0.0,) * 3, "stop")
    carried_over = replace(fresh, policy_versions=(3, 5, 6))
    assert (stale_by(fresh), stale_by(fresh, carried_over)) == (0, 3)
    assert stale_by(fresh, replace(carried_over, loss_mask=(False, True, True))) == 1


def test_a_group_keeps_the_routed_experts_that_its_engine_gave():
    routed = Completion((7, 8), (0.0, 0.0), "stop", routed_experts=np.ones((2, 3, 2)))
    (group,) = as_groups([Request(Prompt("p", (1,)), 0)], [{0: (routed,)}], version=1)
    assert group.completions[0].routed_experts is routed.routed_experts


@pytest.mark.parametrize("overlap", [False, True])
def test_a_buffer_made_from_anothers_state_gives_its_next_batch_though_that_was_in_flight(overlap):
    generation = {"colocated": False, "overlap": overlap}
    recipe = tiny_recipe(steps=3, generation=generation, loss={"importance_cap": 2})

    def take(buffer, step):
        with buffer.take(step, PhaseTimer()) as batch:
            return [(it.group.prompt.id, it.group.completions, it.rewards) for it in batch.groups]

    with Grader(recipe.rewards, opens_thinking=False) as grader:
        engine = unchanged_engine("megatron")
        source = RolloutSource(recipe, examples(OMNI), {}, processor(OMNI), grader)
        with closing(RolloutBuffer(engine, source, BufferState())) as buffer:
            first, saved, second = take(buffer, 1), buffer.state, take(buffer, 2)
        with closing(RolloutBuffer(engine, source, saved)) as resumed:
            assert saved == BufferState(rows_drawn=2) and take(resumed, 2) == second != first
