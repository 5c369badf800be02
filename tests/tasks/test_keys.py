import shutil

import pytest

from omnigrpo.core.recipes import generation
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.tasks.stages import keys
from omnigrpo.tasks.stages.inputs import Inputs, resolve_other_model
from tests.support.data import facts, json_lines, own_json_lines, own_rows, write
from tests.support.lora import saved
from tests.support.models import SMOLVLM, converted, hub_folder, new_trainer

EXPORT = keys.Weights("/export", "content")


def all_jobs(*overrides):
    inputs = Inputs.resolve(load_recipe(None, ["model.source=random:tiny-smolvlm", *overrides]))
    return [
        keys.convert_job(inputs.recipe, inputs.model),
        keys.prepare_job(inputs),
        keys.train_job(inputs),
        keys.evaluate_job(inputs, EXPORT),
        keys.publish_job(inputs.recipe, EXPORT, "card", None),
    ]


def keys_of(*overrides):
    jobs = all_jobs(*overrides)
    return {job.stage: job.key for job in jobs} | {"checkpoints": jobs[2].fields["checkpoints"]}


@pytest.mark.parametrize(
    ("override", "changed"),
    [
        ("train.steps=7", {"train"}),
        ("train.optimizer.lr=0.1", {"train", "checkpoints"}),
        ("train.emulate_precision=true", {"train", "checkpoints"}),
        ("generation.max_images=1", {"prepare", "train", "checkpoints", "evaluate"}),
        ("generation.temperature=0.5", {"train", "checkpoints"}),
        ("generation.max_new_tokens=5", {"train", "checkpoints", "evaluate"}),
        ("generation.engine=megatron", {"train", "checkpoints", "evaluate"}),
        ("evaluate.engine=megatron", {"evaluate"}),
        ("evaluate.engine=vllm", set()),
        ("rewards.weights={exact: 1}", {"train", "checkpoints", "evaluate"}),
        ("evaluate.max_rows=5", {"evaluate"}),
        ("evaluate.metric=reward", {"evaluate"}),
        ("prompt.system=Hi", {"prepare", "train", "checkpoints", "evaluate"}),
        ("prompt.instruction=off", {"prepare", "train", "checkpoints", "evaluate"}),
        ("train.optimizer.schedule=cosine", {"train", "checkpoints"}),
        ("rewards.concurrency=3", set()),
        ("run_name=mine", set()),
        ("data.synthetic.seed=1", {"prepare", "train", "checkpoints", "evaluate"}),
        ("model.source=random:tiny-omni", {"convert", "prepare", "train", "checkpoints", "evaluate"}),
        ("publish.uri=/elsewhere", {"publish"}),
        ("train.share_prompts=false", set()),
        ("train.parallel.tp=2", set()),
        ("cluster.cpu_ranks=2", set()),
    ],
)
def test_a_setting_changes_exactly_the_results_that_depend_on_it(override, changed):
    before, after = keys_of(), keys_of(override)
    assert {name for name in before if before[name] != after[name]} == changed


@pytest.mark.parametrize(
    ("here", "runtime", "used"),
    [("vllm", "local", "vllm"), ("megatron", "local", "megatron"), ("megatron", "container", "vllm")],
)
def test_auto_shares_the_results_of_the_engine_that_the_jobs_find(monkeypatch, here, runtime, used):
    monkeypatch.setattr(generation, "_default_engine", lambda: here)
    monkeypatch.delenv("RAY_ADDRESS")
    assert keys_of(f"cluster.runtime={runtime}") == keys_of(f"generation.engine={used}")


def test_a_run_shares_its_training_and_its_scores_with_the_runs_of_each_engine():
    mixed = keys_of("generation.engine=megatron", "evaluate.engine=vllm")
    assert mixed == keys_of("generation.engine=megatron") | {"evaluate": keys_of()["evaluate"]}


def test_editing_a_reward_retrains(tmp_path):
    reward = f"rewards.weights={{'{tmp_path}/mine.py:score': 1}}"
    seen = []
    for value in (0, 1):
        (tmp_path / "mine.py").write_text(f"def score(response, example): return {value}")
        seen.append(keys_of(reward))
    assert {name for name in seen[0] if seen[0][name] != seen[1][name]} == {
        "train",
        "checkpoints",
        "evaluate",
    }


def test_a_longer_run_continues_a_shorter_one_only_if_their_learning_rates_agree():
    for decay, continues in (("null", False), ("50", True)):
        schedule = ["train.optimizer.schedule=linear", f"train.optimizer.decay_steps={decay}"]
        short, long = (keys_of(*schedule, f"train.steps={it}")["checkpoints"] for it in (5, 9))
        assert (short == long) == continues


@pytest.mark.parametrize(
    ("override", "is_read"),
    [
        ("prompt.template={{ worth }}", True),
        ("rewards.weights={'./mine.py:score': 1}", True),
        ("name=a", False),
    ],
)
def test_editing_another_column_prepares_again_if_something_may_read_it(
    override, is_read, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "mine.py", "def score(response, example): return 0")
    rows, seen = own_rows(tmp_path, facts(3)), []
    for worth in (1, 2):
        write(tmp_path / "rows.jsonl", json_lines(row | {"worth": worth} for row in rows))
        seen.append(keys_of("data.source=rows.jsonl", override)["prepare"])
    assert (seen[0] != seen[1]) == is_read


def test_editing_a_reward_that_only_the_metric_names_does_not_retrain(tmp_path):
    recipe, seen = (
        [f"rewards.weights={{exact: 1, '{tmp_path}/mine.py:score': 0}}", "evaluate.metric=score"],
        [],
    )
    for value in (0, 1):
        write(tmp_path / "mine.py", f"def score(response, example): return {value}")
        seen.append(keys_of(*recipe))
    assert [name for name in seen[0] if seen[0][name] != seen[1][name]] == ["evaluate"]


def test_only_evaluation_reserves_gpus_for_its_own_program():
    on_gpus = all_jobs("cluster.gpus_per_node=8", "generation.tp=2")
    assert {job.stage: job.gpus for job in on_gpus if job.gpus} == {"evaluate": 2}
    assert not any(job.gpus for job in all_jobs("generation.tp=2"))


@pytest.mark.parametrize(("engine", "gpus"), [("null", 8), ("vllm", 2)])
def test_evaluation_reserves_the_gpus_that_its_own_engine_uses(engine, gpus):
    layout = ["cluster.gpus_per_node=8", "generation.engine=megatron", "generation.tp=2", "generation.ep=8"]
    job = all_jobs(*layout, f"evaluate.engine={engine}")[3]
    assert job.gpus == job.fields["recipe"].for_evaluation().generation.replica_size == gpus


def test_an_evaluation_across_nodes_asks_for_them_and_leaves_the_gpus_to_its_actors():
    layout = ["cluster.nodes=8", "cluster.gpus_per_node=4", "generation.tp=8"]
    alone, across = (all_jobs(*layout, f"evaluate.across_nodes={it}")[3] for it in (False, True))
    assert [(it.gpus, it.resources.nodes, it.resources.gpus) for it in (alone, across)] == [
        (4, 1, 4),
        (0, 2, 8),
    ]
    assert alone.key == across.key


@pytest.mark.parametrize(
    ("model", "released", "reused"),
    [
        ("smolvlm", ["48780fc0e3af346f6837", "44cb95ec277bd4f07a2d"], True),
        ("nemotron-h", ["ebc1219bcdf2329fd5bd", "3a81d58eba696484b80a"], True),
        ("omni", ["e2f38457870b4315da3c", "beaacc13d0949a4bdcca"], False),
    ],
)
def test_results_of_the_first_release_are_reused_unless_the_prompt_has_changed(model, released, reused):
    found = keys_of(f"model.source=random:tiny-{model}")
    now = [found[stage] for stage in ("prepare", "train")]
    assert [old == new for old, new in zip(released, now, strict=True)] == [reused] * 2


@pytest.mark.parametrize("part", ["grader_identity", "sampler_identity"])
def test_other_scoring_code_repeats_the_scores_and_nothing_else(part, monkeypatch):
    before = keys_of()
    monkeypatch.setattr(keys, part, lambda: "upgraded")
    assert [name for name, key in keys_of().items() if key != before[name]] == ["evaluate"]


def test_a_job_is_told_the_engine_that_its_key_names(monkeypatch):
    monkeypatch.setattr(generation, "_default_engine", lambda: "vllm")
    *_, train, evaluate, _ = all_jobs("evaluate.engine=auto")
    monkeypatch.setattr(generation, "_default_engine", lambda: "megatron")  # the cluster has no vLLM
    assert train.fields["recipe"].generation.chosen_engine == "vllm"
    assert evaluate.fields["recipe"].for_evaluation().generation.chosen_engine == "vllm"


def test_no_key_changes_when_the_project_and_the_home_move(tmp_path, monkeypatch):
    def inputs_at(folder):
        monkeypatch.setenv("OMNIGRPO_HOME", str(folder / "home"))
        mine = f"{folder}/mine.py:score"
        places = [f"model.source={folder}/model", f"data.source={folder}/data", f"rewards.accuracy={mine}"]
        return [job.inputs for job in all_jobs(*places, f"rewards.weights={{'{mine}': 1}}")]

    write((old := tmp_path / "old") / "mine.py", "from helper import score")
    write(old / "helper.py", "def score(response, example): return 0")
    own_json_lines(old / "data", facts(3))
    shutil.copytree(hub_folder("random:tiny-smolvlm"), old / "model")
    before = inputs_at(old)
    assert inputs_at(old.rename(tmp_path / "new")) == before and str(tmp_path) not in str(before)


def test_rewards_of_one_file_name_keep_their_own_weights(tmp_path):
    a, b = (write(tmp_path / it / "mine.py", f"def score(response, example): return {it}") for it in "01")
    one, other = (keys_of(f"rewards.weights={{'{x}:score': 1, '{y}:score': 3}}") for x, y in ((a, b), (b, a)))
    assert one["train"] != other["train"]


def test_a_score_names_the_prompt_form_of_the_model_that_is_scored():
    inputs = Inputs.resolve(load_recipe(None, ["model.source=random:tiny-smolvlm"]))
    omni = keys.Weights.of_source(resolve_other_model(inputs.recipe, "random:tiny-omni"))
    assert keys.evaluate_job(inputs, omni).inputs["settings"]["prompt_version"] == 2


@pytest.mark.parametrize(("precision", "added"), [("bf16", {}), ("fp32", {"rounding": "stochastic"})])
def test_only_an_export_that_is_rounded_loses_the_first_releases_key(precision, added):
    checkpoint = saved(new_trainer(converted(SMOLVLM), precision=precision))
    job = keys.export_job(load_recipe("smoke"), checkpoint.folder, "content")
    assert job.inputs == {"code_version": 1, "checkpoint": "content", **added}
