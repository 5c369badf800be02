import math
import subprocess
import sys
import threading

import numpy as np
import pytest

from omnigrpo.core.recipes.train import TrainSettings, WatchdogSettings
from omnigrpo.core.training.guards import (
    StallAlarm,
    StallError,
    find_alarm,
    health_problems,
    under_tmpe_limit,
)

HEALTHY = {"loss": 0.0, "reward": 0.5, "tmpe": 1.02, "grad_norm": 1.0, "teaching_groups_share": 0.5}
HEALTHY |= dict.fromkeys(("grader_failures", "mismatched_completions", "skipped_updates"), 0)


def history_of(name, values):
    return [HEALTHY | {name: value} for value in values]


def first_alarm(name, values, **settings):
    history, settings = history_of(name, values), WatchdogSettings(**settings)
    for step in range(1, len(history) + 1):
        if alarm := find_alarm(history[:step], settings):
            return step, alarm.reason
    return None, None


def noisy_rewards(draw, accuracies):
    """Eight prompts a step, most of which the model always or never gets right."""
    return [draw.beta(0.5 * mean, 0.5 * (1 - mean), 8).mean() for mean in accuracies]


@pytest.mark.parametrize("name", ["loss", "reward", "tmpe"])
def test_a_metric_that_is_not_finite_stops_the_run_at_once(name):
    step, reason = first_alarm(name, [1.0, 1.0, math.nan])
    assert step == 3 and reason.startswith(f"{name} is nan")


def test_a_high_tmpe_stops_the_run_only_when_it_lasts():
    assert first_alarm("tmpe", [1.5, 1.5, 1.5, 1.5, 1.0] * 3) == (None, None)
    step, reason = first_alarm("tmpe", [1.0] * 3 + [1.3] * 9)
    assert step == 8 and "1.300" in reason


def test_noisy_healthy_runs_are_left_alone_and_collapses_are_caught():
    draw = np.random.default_rng(0)
    healthy = [noisy_rewards(draw, [level] * 100) for level in (0.02, 0.1, 0.3, 0.6) for _ in range(50)]
    false_alarms = sum(first_alarm("reward", rewards)[0] is not None for rewards in healthy)
    collapsed = [noisy_rewards(draw, [0.6] * 40 + [0.02] * 10) for _ in range(100)]
    caught = sum(40 < (first_alarm("reward", rewards)[0] or 0) <= 46 for rewards in collapsed)
    print(f"{false_alarms} false alarms in {len(healthy)} runs; {caught} of 100 collapses caught")
    assert false_alarms <= 1 and caught >= 95


def test_the_check_for_a_collapse_can_be_turned_off():
    rewards = [0.9] * 20 + [0.0] * 5
    assert "the reward fell" in first_alarm("reward", rewards)[1]
    assert first_alarm("reward", rewards, reward_drop=None) == (None, None)


def test_a_stall_ends_a_wait_for_a_worker_that_hangs(ray_driver):
    import ray

    hanging = ray.remote(lambda: threading.Event().wait(300)).remote()
    with pytest.raises(StallError, match="since step 3"), StallAlarm(minutes=0.02) as alarm:
        alarm.reset("step 3")
        ray.get(hanging)
    ray.cancel(hanging, force=True)


@pytest.mark.parametrize(
    ("name", "tolerated", "too_many", "problem"),
    [
        ("grader_failures", 1, 2, "could not be graded"),
        ("mismatched_completions", 1, 2, "disagreed"),
        ("skipped_updates", 0, 1, "not finite"),
        ("tmpe", 1.1, 1.3, "median TMPE"),
        ("teaching_groups_share", 0.1, 0, "nothing was learnt"),
    ],
)
def test_a_finished_run_is_healthy_within_limits(name, tolerated, too_many, problem):
    assert health_problems(history_of(name, [tolerated] * 3), TrainSettings()) == []
    assert problem in health_problems(history_of(name, [too_many] * 3), TrainSettings())[0]


def test_raising_the_tmpe_limit_lifts_only_that_problem():
    history = [step | {"skipped_updates": 1} for step in history_of("tmpe", [1.3] * 3)]
    skipped, too_high = problems = health_problems(history, TrainSettings())
    assert under_tmpe_limit(problems, 1.3, limit=1.5) == [skipped]
    assert under_tmpe_limit(problems, 1.3, limit=1.25) == [skipped, too_high]


def test_the_guards_load_no_torch():
    program = "import sys, omnigrpo.core.training.guards; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
