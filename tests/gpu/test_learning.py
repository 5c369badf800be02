"""`omnigrpo train` teaches tiny Omni its colours in TP2 EP2 with vLLM TP2, whichever process is killed."""

import json
from statistics import fmean

import pytest

from tests.support.colours import coloured_squares
from tests.support.gpus import TMPE_LIMIT, needs_cuda_vllm, on_gpus
from tests.support.real_runs import RealRun

pytestmark = [pytest.mark.gpu, needs_cuda_vllm, pytest.mark.timeout(1800)]

STEPS = 30
SETTINGS = [
    "data.held_out_share=0.05",
    "rewards.weights={'tests.support.rewards:names_the_colour': 1}",
    "generation.engine=vllm",
    "generation.tp=2",
    "generation.max_new_tokens=1",
    f"train.steps={STEPS}",
    "train.prompts_per_step=8",
    "train.group_size=8",
    "train.checkpoints.every=4",
]


def start_training(folder, name, mlflow, shuffled):
    with (table := folder / "rows.jsonl").open("w") as rows:
        for row in coloured_squares(shuffled):
            (folder / f"{row.id}.png").write_bytes(row.images[0].data)
            print(json.dumps({"image": f"{row.id}.png", "question": "?", "answer": row.answer}), file=rows)
    run = RealRun(folder / "home", name, [*on_gpus(2), *SETTINGS, f"data.source={table}"], mlflow, {})
    run.start("train")
    return run


def first_and_last_rewards(run):
    rewards, tmpes = ([value for _, value in run.curve(f"train/{name}")] for name in ("reward", "tmpe"))
    print(f"reward {rewards[0]:.2f} to {fmean(rewards[-5:]):.2f}; TMPE {[round(it, 3) for it in tmpes]}")
    run.assert_told_once(STEPS)
    assert fmean(tmpes) < TMPE_LIMIT
    return rewards[0], fmean(rewards[-5:])


@pytest.mark.parametrize("victim", ["trainer", "engine"])
def test_reward_rises_though_a_process_is_killed(victim, mlflow, tmp_path, request):
    run = start_training(tmp_path, f"killed-{victim}", mlflow, shuffled=False)
    request.addfinalizer(run.stop)
    run.await_step(10)
    run.kill(run.find(victim)[-1], in_save=False)
    summary = run.summary()
    print(f"resumed from step {summary['resumed_from']}")
    assert 0 < summary["resumed_from"] < STEPS
    first, last = first_and_last_rewards(run)
    assert first < 0.65 and last > 0.85


def test_reward_stays_low_when_the_images_are_shuffled(mlflow, tmp_path):
    run = start_training(tmp_path, "shuffled", mlflow, shuffled=True)
    run.summary()
    assert max(first_and_last_rewards(run)) < 0.65
