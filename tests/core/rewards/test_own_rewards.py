"""What a user's reward may be, and how its calls share the machine."""

import pytest

from omnigrpo.core.example import Columns, Example
from omnigrpo.core.recipes.rewards import RewardSettings
from omnigrpo.core.rewards import grader as grading
from omnigrpo.core.rewards.grader import Grader, Responses
from omnigrpo.core.rewards.means import reward_means
from tests.support.data import write

ROW = Example("row", "?", "1", columns=Columns(unit_price=3))
MINE = """
import asyncio, fcntl, os, threading, time

def parts(response, example):
    return {"overall": example.columns["Unit Price"], "long": len(response) > 1, "found": "text"}

def untotalled(response, example):
    return {"a": 1, "b": 0}

def misspelt(response, example):
    return example.columns["unit_prize"]

loops = set()

async def waits(response, example):
    await asyncio.sleep(0)
    loops.add(asyncio.get_running_loop())
    return len(loops)

class Loads:
    def __init__(self):
        time.sleep(1.5)
        self.thread = threading.Thread(target=time.sleep, args=[60], daemon=True)
        self.thread.start()

    def __call__(self, response, example):
        return {"score": self.thread.is_alive(), "process": os.getpid()}

class Breaks:
    def __init__(self):
        raise OSError("no weights")

class FitsOnce:
    def __init__(self):
        os.mkdir(f"{os.path.dirname(__file__)}/the only GPU")

    def __call__(self, response, example):
        time.sleep(0.02)
        return 1

def sleeps(response, example):
    started = time.monotonic()
    time.sleep(0.1)
    return {"score": float(response), "from": started, "to": time.monotonic()}

def queues(response, example):
    with open(__file__) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        time.sleep(0.03)
    return 1

def computes(response, example):
    end = time.process_time() + 0.02
    while time.process_time() < end:
        pass
    return {"score": 1, "process": os.getpid()}

def hangs(response, example):
    with open(f"{os.path.dirname(__file__)}/calls", "a") as calls:
        calls.write(".")
    time.sleep(600)
"""


@pytest.fixture
def graded(tmp_path):
    def run(function, responses, **settings):
        weights = {f"{write(tmp_path / 'mine.py', MINE)}:{function}": 1}
        with Grader(RewardSettings(weights=weights, **settings), False) as grader:
            return grader.grade(list(map(str, responses)), ROW)

    return run


def test_named_parts_get_means_of_their_own_also_by_question_type(graded):
    short, long = graded("parts", ["1", "22"])
    assert (short.reward, short.scores) == (3, {"parts": 3, "parts/long": 0, "exact": 1})
    means = reward_means([("bar chart", short), ("pie", long)])
    assert (means["rewards/parts/long"], means["rewards_by_type/bar_chart/parts/long"]) == (0.5, 0)
    assert graded("untotalled", ["1"])[0].reward == 0.5


def test_a_misspelt_column_is_named_with_those_that_there_are(graded):
    assert (
        "no column unit_prize; it has unit_price' (mine.py, line 11)" in graded("misspelt", ["1"])[0].failure
    )


def test_an_async_reward_keeps_its_event_loop(graded):
    assert [it.reward for it in graded("waits", range(5), concurrency=1)] == [1] * 5


def test_a_class_loads_once_outside_the_time_limit_and_may_keep_threads(graded):
    grades = graded("Loads", range(30), timeout_s=1)
    assert {it.reward for it in grades} == {1} and len({it.scores["Loads/process"] for it in grades}) == 1
    assert all("no weights" in it.failure for it in graded("Breaks", range(30)))


def test_calls_go_to_the_workers_that_have_loaded_if_no_more_can(graded):
    assert {it.reward for it in graded("FitsOnce", range(40), concurrency=4)} == {1}


def most_at_once(grades):
    spans = [(it.scores["sleeps/from"], it.scores["sleeps/to"]) for it in grades]
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


def test_calls_that_wait_overlap_up_to_the_limit_and_keep_their_order(graded):
    grades = graded("sleeps", range(120), concurrency=12, timeout_s=10)
    assert [it.reward for it in grades] == list(range(120))
    assert 6 < most_at_once(grades) <= 12
    assert most_at_once(graded("sleeps", range(4), concurrency=1)) == 1


def test_calls_that_queue_for_one_server_are_not_crowded_past_the_time_limit(graded):
    assert not any(it.failed for it in graded("queues", range(150), timeout_s=1.5))


def test_calls_that_compute_get_about_a_process_a_core(graded):
    assert len({it.scores["computes/process"] for it in graded("computes", range(100))}) < 50


def test_a_reward_that_always_hangs_is_given_up_without_waiting_for_every_call(graded, tmp_path):
    assert all("timed out" in it.failure for it in graded("hangs", range(1000), timeout_s=0.1))
    assert (tmp_path / "calls").stat().st_size <= 16


def test_an_expression_is_compared_once_however_many_responses_and_batches_hold_it(monkeypatch):
    compared, compare = [], Grader._compare
    monkeypatch.setattr(
        Grader, "_compare", lambda self, pairs: compared.extend(pairs) or compare(self, pairs)
    )
    monkeypatch.setattr(grading, "_CACHED_VERDICTS", 2)
    texts = [f"Try {it}: \\boxed{{\\sqrt{{{value}}}}}" for it in range(3) for value in (1, 2)]
    with Grader(RewardSettings(timeout_s=30), False) as grader:
        for _ in range(2):
            grades = grader.grade_groups([Responses(texts, ROW)] * 2)
            assert [it.correct for it in grades[1]] == [True, False] * 3
        assert len(compared) == 2
        grader.grade([r"\boxed{\sqrt{3}}"], ROW)
        assert len(grader._verdicts) == 2


def test_a_reward_that_only_the_metric_names_is_not_called_in_training(tmp_path):
    name = f"{write(tmp_path / 'mine.py', MINE)}:untotalled"
    with Grader(RewardSettings(weights={"exact": 1, name: 0}), False, also=name) as grader:
        ((trained,),), ((scored,),) = (
            grader.grade_groups([Responses(["1"], ROW)], it) for it in (True, False)
        )
    assert (trained.scores, scored.score("untotalled/a"), scored.reward) == ({"exact": 1}, 1, 1)
