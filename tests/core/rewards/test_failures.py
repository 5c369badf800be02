import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Example
from omnigrpo.core.recipes.rewards import RewardSettings
from omnigrpo.core.rewards.custom import reward_snapshot
from omnigrpo.core.rewards.expressions import quick_verdict
from omnigrpo.core.rewards.grader import FailureWatch, Grader
from tests.support import rewards
from tests.support.colours import coloured_squares
from tests.support.data import write
from tests.support.training import ListSink, tiny_recipe, train_in_process

ROW = Example("row-7", "?", "0.5")
MINE = """
import os, signal, time

def moody(response, example):
    if response == "hang":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)
    if response == "die":
        os._exit(1)
    return float(response) / float(example.answer)
"""


def grading_processes():
    return [
        it for it in psutil.Process().children(recursive=True) if "rewards.sandbox" in " ".join(_command(it))
    ]


def _command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def test_math_works_in_worker_threads_and_an_endless_answer_is_stopped_and_shown(caplog):
    responses = [
        r"\boxed{1/2}",
        r"\boxed{\sqrt{1/4}}",
        r"\boxed{(10^{9})!}",
        r"\boxed{\sqrt{2}}",
        r"\boxed{2^{-1}}",
    ]
    with Grader(RewardSettings(weights={"math": 1}), False) as grader, ThreadPoolExecutor(3) as pool:
        grades = [grade for (grade,) in pool.map(lambda response: grader.grade([response], ROW), responses)]
    assert [grade.reward for grade in grades] == [1, 1, 0, 0, 1]
    assert [grade.failure for grade in grades] == ["", "", "math: timed out after 2 s", "", ""]
    assert "row-7: timed out" in caplog.text


@pytest.mark.parametrize("answer", ["9^9^9^9", "9^{9^{9^{9}}}", "9**9**9**9", "7", "1/3", "a cat", "3 cubes"])
def test_power_towers_numbers_and_words_are_settled_without_evaluating_anything(answer):
    assert quick_verdict(answer, "0.5") is False


def test_a_reward_of_ones_own_is_weighed_and_its_failures_are_counted(tmp_path):
    name = f"{write(tmp_path / 'mine.py', MINE)}:moody"
    settings = RewardSettings(
        answer_format="bare", weights={"format": 1, name: 3}, accuracy=name, timeout_s=1
    )
    before = grading_processes()
    with Grader(settings, False) as grader:
        grades = grader.grade(["0.25", "hang", "die", "words", "nan", "0.5"], ROW)
        started = [process for process in grading_processes() if process not in before]
    assert [(it.reward, it.correct) for it in grades] == [(0.625, False), *[(0.25, False)] * 4, (1, True)]
    causes = [it.failure.removeprefix(f"{name}: ").split(":")[0] for it in grades if it.failed]
    assert causes == ["timed out after 1 s", "crashed its process", "ValueError", "ValueError"]
    assert len(started) == 2 and not any(process.is_running() for process in started)


def test_a_reward_is_found_by_its_import_path():
    settings = RewardSettings(weights={"omnigrpo.core.rewards.examples:letter_share": 1})
    with Grader(settings, False) as grader:
        assert [(it.reward, it.correct) for it in grader.grade(["ab??", "0.5"], ROW)] == [
            (0.5, False),
            (2 / 3, True),
        ]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no.such.module:f", "No module named"),
        ("math:nope", "no function"),
        ("re:sub", r"missing a required argument: 'string'. Name a function of \(response, example\)"),
    ],
)
def test_a_reward_that_cannot_be_loaded_is_refused_at_once(name, cause):
    with pytest.raises(UserError, match=cause):
        Grader(RewardSettings(weights={name: 1}), False)


def test_editing_a_reward_changes_its_identity(tmp_path):
    settings = RewardSettings(weights={f"{tmp_path}/mine.py:moody": 1})
    with pytest.raises(UserError, match="Cannot find"):
        reward_snapshot(settings)
    write(tmp_path / "mine.py", MINE)
    first = reward_snapshot(settings).rewards[0].identity
    write(tmp_path / "mine.py", MINE.replace("/", "*"))
    assert reward_snapshot(settings).rewards[0].identity != first


STARTS_CHILDREN = """
import pathlib, subprocess, time

server = subprocess.Popen(["sleep", "600"])

def slow(response, example):
    detached = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)
    pids = [server.pid, subprocess.Popen(["sleep", "600"]).pid, int(detached)]
    pathlib.Path(response).write_text(" ".join(map(str, pids)))
    time.sleep(600)
"""


def test_what_a_timed_out_call_has_started_is_killed_with_it(tmp_path):
    name, note = f"{write(tmp_path / 'mine.py', STARTS_CHILDREN)}:slow", tmp_path / "pids"
    with Grader(RewardSettings(weights={name: 1}), False) as grader:
        assert "timed out" in grader.grade([str(note)], ROW)[0].failure
        pids = list(map(int, note.read_text().split()))
        assert list(map(psutil.pid_exists, pids)) == [True, False, False]  # later calls need the server
    assert not psutil.pid_exists(pids[0])


@pytest.mark.parametrize("answer_format", ["tags", "boxed"])
def test_nested_boxes_take_memory_in_proportion_to_their_text(answer_format):
    response = "\\boxed{" * 5000 + "0.5" + "}" * 5000
    with Grader(RewardSettings(answer_format=answer_format), False) as grader:
        tracemalloc.start()
        (grade,) = grader.grade([response], ROW)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert not grade.formatted and peak < 100 * len(response)


def test_training_stops_at_its_first_step_if_a_reward_always_raises(tmp_path):
    settings = {"weights": {"exact": 1, f"{rewards.__file__}:crashes": 1}}
    recipe, sink = tiny_recipe(rewards=settings, generation={"engine": "megatron"}, steps=2), ListSink()
    line = rewards.crashes.__code__.co_firstlineno + 1
    cause = rf"(?s)every response of step 1 .*ConnectionError: the judge is away \(rewards.py, line {line}\)"
    with pytest.raises(UserError, match=cause):
        train_in_process(recipe, coloured_squares(False), tmp_path, sink=sink)
    assert sink.metrics == {}


def test_a_reward_that_has_worked_is_given_up_on_its_third_failed_batch_in_a_row(tmp_path):
    settings = RewardSettings(weights={f"{write(tmp_path / 'mine.py', MINE)}:moody": 1})
    with Grader(settings, False) as grader:
        good, bad = grader.grade(["0.5", "words"], ROW)
    watch = FailureWatch(settings)
    for batch in ([bad, good], [bad], [bad], [good], [bad], [bad]):
        watch.check(batch, "of a step")
    with pytest.raises(UserError, match=r"ValueError: .* \(mine.py, line 10\)"):
        watch.check([bad], "of a step")
