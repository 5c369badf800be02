"""The warm-up as a user meets it: in `plan`, and through its command."""

from pathlib import Path

import pytest

from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.errors import UserError
from omnigrpo.core.planning.memory import total
from omnigrpo.core.publishing.prompting import trained_prompting
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.flows.cli import checks, runs
from omnigrpo.infra.storage.in_use_locks import holding, unless_held
from omnigrpo.infra.storage.retention import clean, unfinished
from omnigrpo.tasks.preflight import review
from omnigrpo.tasks.preflight.findings import Findings
from omnigrpo.tasks.stages.inputs import resolve_checkpoint
from omnigrpo.tasks.stages.lineage import lineage_of
from tests.support.command import as_flags, omnigrpo
from tests.support.data import json_lines, png, write
from tests.support.released import OMNI_30B
from tests.support.training import warm_up_in_process

SFT = review.FLOW_STAGES["sft"]
TAGS = ["rewards.answer_format=tags", "rewards.weights={format: 1, exact: 1}"]
NAMED = "data.columns.response=trace"


def table(folder, *cells):
    files = [write(folder / f"{seed}.png", png(seed)).name for seed in range(len(cells))]
    rows = [
        {"image": file, "question": "?", "answer": "3"} | it for file, it in zip(files, cells, strict=True)
    ]
    return f"data.source={write(folder / 'rows.jsonl', json_lines(rows))}"


def reviewed(*overrides, stages=SFT, name="smoke"):
    return review.review(load_recipe(name, ["sft.steps=2", *overrides]), stages, seconds=None)


def test_the_command_is_refused_without_steps():
    with pytest.raises(UserError, match=r"--set sft\.steps="):
        review.require_runnable(load_recipe("smoke"), SFT)


@pytest.mark.parametrize(
    ("cells", "overrides", "problem", "warning"),
    [
        ([{}], TAGS, "", ""),
        ([{}] * 20 + [{"trace": "<answer>3</answer>"}], [*TAGS, NAMED], "", ""),
        ([{"traces": "3"}], [NAMED], "'trace', which is no column; there are: image", ""),
        ([{"trace": ""}], [NAMED], "the column trace is empty", ""),
        ([{"answer": ""}], ["data.unanswered_rows=true"], "it has no answer either", ""),
        ([{"answer": "Two\nlines"}], ["rewards.weights={format: 1}"], "not in the format `bare`", ""),
        ([{"answer": "Two\nlines"}], [], "", ""),
        ([{"response": "It is 3."}], TAGS, "", "do not earn the format reward, such as 'It is 3.'"),
        ([{}], ["rewards.think=true"], "", "empty think block"),
    ],
)
def test_the_targets_are_judged_before_anything_starts(tmp_path, cells, overrides, problem, warning):
    found = reviewed(table(tmp_path, *cells), *overrides).found
    for expected, messages in ((problem, found.problems), (warning, found.warnings)):
        assert [expected in message for message in messages] == [True] * bool(expected), messages


def test_a_mixed_source_may_be_the_only_one_with_responses(tmp_path):
    worked = table(tmp_path, {"trace": "3"}).partition("=")[2]
    assert reviewed(NAMED).found.problems and not reviewed(NAMED, f"data.mix.{worked}=1").found.problems


def test_the_plan_counts_the_warm_up_only_if_there_is_one():
    (without, _), (values, text) = (checks.plan("smoke", [f"sft.steps={steps}"]) for steps in (0, 4))
    assert values["ok"] and "warm-up of 4 steps of 16 rows, at a learning rate of 0.001" in text
    assert "sft" not in without["disk_gib"] and "sft" in values["disk_gib"]


def test_the_warm_up_alone_needs_trainings_layout_memory_and_disk_but_no_engine(monkeypatch):
    monkeypatch.setattr(review, "_run_probes", lambda *_: Findings(model=OMNI_30B))

    def clevr(*overrides, stages=SFT):
        return reviewed("sft.steps=100", *overrides, stages=stages, name="omni-clevr-1n8g")

    alone, whole = clevr("generation.tp=3"), clevr("train.steps=100", stages=review.STAGES)
    assert not (alone.found.problems or whole.found.problems) and list(alone.phases) == ["sft"]
    assert total(alone.phases["sft"]) == pytest.approx(total(whole.phases["train"]), rel=0.2)
    assert alone.disk_gib["sft"] == pytest.approx(whole.disk_gib["train"], rel=0.5)
    assert "Change train.parallel" in clevr("train.parallel.tp=3").found.problems[0]
    assert "The warm-up does not fit in GPU memory" in clevr("cluster.gpu_memory_gib=40").found.problems[0]


def test_the_command_on_two_ranks_gives_one_processes_losses_and_a_model_with_its_lineage(
    prefect, mlflow, tmp_path, monkeypatch, capsys
):
    cells = [{"trace": f"I see {n}. <answer>3</answer>" * (n % 4 > 0)} for n in range(16)]
    settings = [table(tmp_path / "data", *cells), *TAGS, NAMED, "sft.steps=3", "sft.batch_size=4"]
    settings += ["name=warm", "model.check_parity=false", "train.lora.rank=4"]
    monkeypatch.setenv("OMNIGRPO_HOME", str(home := tmp_path / "home"))
    done = omnigrpo(
        home, "sft", "smoke", *as_flags(settings), "--json", PREFECT_API_URL=str(prefect.base_url)
    )
    found, recipe = done.json, load_recipe("smoke", settings)
    assert found["stages"] == dict.fromkeys(SFT, "built") and not done.left_behind

    (prepared,) = home.glob("results/prepare/*")
    one_rank = changed(recipe, {"train.parallel.tp": 1, "train.parallel.ep": 1})
    expected = warm_up_in_process(one_rank, PreparedData(prepared).train, tmp_path / "saves").history
    for name in ("loss", "grad_norm", "rows_without_response"):
        curve = sorted(
            (it.step, it.value) for it in mlflow.get_metric_history(found["mlflow_run_id"], f"sft/{name}")
        )
        assert [value for _, value in curve] == pytest.approx([it[name] for it in expected], abs=1e-4)
    assert (found["steps"], found["rows"]) == (3, 12) and found["rows_left_out"] > 0
    assert "have no response" in done.stderr and "generation.max_new_tokens cuts" in done.stderr

    lineage = lineage_of(resolve_checkpoint(found["folder"]))
    assert (list(lineage.runs[0].results), lineage.next_row) == (list(SFT), 0)
    assert len(lineage.seen) == len(PreparedData(prepared).train) < 16 and not lineage.leaks(prepared)
    assert (
        "<answer>" in trained_prompting(lineage).instruction and lineage.methods == "supervised fine-tuning"
    )

    assert "to step 3, on 12 rows" in runs.status("warm")[1]
    runs.logs("warm", stage="sft")
    assert "step 3/3" in capsys.readouterr().out
    (history,) = home.glob("training/*")
    removed = clean(changed(recipe, {"retention.optimizer_days": 0})).removed
    assert not unfinished(history) and list(removed) == [history / "checkpoints/step-000003/optimizer"]
    assert Path(found["folder"], "base/checkpoint.json").exists()

    # A save holds only adapters, so naming it must keep the converted model too.
    (converted,), save = home.glob("results/convert/*"), history / "checkpoints/step-000003"
    with holding():
        resolve_checkpoint(str(save))
        with unless_held(converted) as is_free:
            assert not is_free
