"""The buffer on a real engine. tests/core/training/test_interruptions.py has it in the loop."""

import itertools
import random
import threading
from contextlib import closing
from dataclasses import replace

import pytest

from omnigrpo.core.groups import Completion, Group, Prompt, RewardedGroup
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.core.rollouts.buffer import BufferState, RolloutBuffer, ready_batch, staleness
from omnigrpo.core.rollouts.in_flight import RolloutSource
from omnigrpo.core.tracking import PhaseTimer
from tests.support.engines import new_engine, unchanged_engine
from tests.support.models import OMNI, examples, processor, ragged_omni
from tests.support.training import tiny_recipe


def test_staleness_is_that_of_the_oldest_sampled_token():
    def stale_by(*completions):
        return staleness([RewardedGroup(Group(Prompt("p", (1,)), completions))], step=7)

    fresh = Completion((7, 8, 9), (0.0,) * 3, "stop", policy_versions=(6, 6, 6))
    carried_over = replace(fresh, policy_versions=(3, 5, 6))
    assert (stale_by(fresh), stale_by(fresh, carried_over)) == (0, 3)
    assert stale_by(fresh, replace(carried_over, loss_mask=(False, True, True))) == 1


@pytest.mark.parametrize("seed", range(30))
def test_whatever_order_groups_finish_in_each_is_taken_by_its_step(seed):
    draw = random.Random(seed)
    size, carry, due, finished, rows = draw.randint(1, 4), draw.randint(1, 3), {}, set(), itertools.count()
    for step in range(1, 13):
        last = min(step + carry, 12)
        due |= {next(rows): last for _ in range((last - step + 1) * size - len(due))}
        while not (batch := ready_batch(due, finished, step, size)):
            waiting = sorted(due.keys() - finished)
            finished.add(draw.choice(waiting[-2:]))  # the oldest are the longest
        assert all(due.pop(row) >= step for row in batch)
        finished -= {*batch}
    assert not due and next(rows) == 12 * size


def test_prompts_are_made_and_groups_graded_while_the_engine_samples(monkeypatch):
    recipe = tiny_recipe(ragged_omni(), steps=2, prompts_per_step=4, group_size=2)
    recipe = changed(recipe, {"generation.max_new_tokens": 64})
    engine, own = new_engine(ragged_omni(), engine="megatron"), processor(ragged_omni())
    encoded, graded, run_round = threading.Semaphore(0), threading.Event(), engine.run_round
    finished, waited = [], []

    def watched_round(requests):
        if requests:  # the next step's four prompts too
            assert all(encoded.acquire(timeout=30) for _ in range(8))
        if finished:
            waited.append(graded.wait(30))
        finished.extend((progress := run_round(requests)).finished)
        return progress

    monkeypatch.setattr(engine, "run_round", watched_round)
    monkeypatch.setattr(own, "encode", lambda row, encode=own.encode: encoded.release() or encode(row))
    with Grader(recipe.rewards, opens_thinking=False) as grader:
        monkeypatch.setattr(
            grader, "grade_groups", lambda *a, grade=grader.grade_groups: graded.set() or grade(*a)
        )
        source = RolloutSource(recipe, examples(OMNI), {}, own, grader)
        with closing(RolloutBuffer(engine, source, BufferState())) as buffer, buffer.take(1, PhaseTimer()):
            assert waited and all(waited)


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
