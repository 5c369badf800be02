import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.loading import load_recipe, shipped_recipes

CLEAN = "name: nightly\ntrain:\n  steps: 10\n  optimizer:\n    lr: 1e-5\n"


def load(tmp_path, content, *overrides):
    file = tmp_path / "recipe.yaml"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_recipe(file, overrides)


def refusal(tmp_path, content, *overrides):
    with pytest.raises(UserError) as error:
        load(tmp_path, content, *overrides)
    return str(error.value)


def test_every_shipped_recipe_loads_under_its_own_name():
    assert {"quickstart", "smoke"} <= set(shipped_recipes())
    assert [load_recipe(name).name for name in shipped_recipes()] == shipped_recipes()


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        ("---\n# a comment\n" + CLEAN + "\n\nevaluate:\n  # seed: 1\n").encode(),
        CLEAN.replace("10", "010").encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, saved):
    recipe = load(tmp_path, saved)
    assert (recipe.name, recipe.train.steps, recipe.train.optimizer.lr) == ("nightly", 10, 1e-5)


def test_text_that_looks_like_something_else_stays_text(tmp_path):
    recipe = load(tmp_path, "name: no\nmodel:\n  revision: 0123456\n")
    assert (recipe.name, recipe.model.revision) == ("no", "0123456")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("train:\n\tsteps: 3\n", "line 2: YAML does not allow a tab"),
        ("train:\n  steps: 3\ntrain:\n  seed: 1\n", "train: set twice, on lines 1 and 3"),
        ("name: caf\xe9\n".encode("cp1252"), "not UTF-8"),
        ("", "has no keys"),
        ("```yaml\nname: a\n```\n", "remove any ``` lines"),
        ("name:\u00a0a\ntrain:\n  steps: 3\n", "no-break spaces"),
        ("name:\n", "name: it has no value"),
        ("name: my/run\n", "use only A-Z"),
        ("train:\n  steps: 3\n seed: 1\n", "line 3"),
        ("train: 3\n", "train: this is a section"),
        ("train.steps: 3\n", "Nest it"),
        ("train:\n  steps: yes\n", "train.steps: should be a valid integer"),
        ("train:\n  optimizer:\n    lr: .nan\n", "train.optimizer.lr"),
        ("name: !!python/name:os.getcwd\n", "could not determine a constructor"),
        ("train: &a\n  loss: *a\n", "contains itself"),
        ("publish:\n  uri: gs://bucket\n", "s3://bucket/prefix"),
    ],
)
def test_refusals_name_the_cause(tmp_path, content, cause):
    assert cause in refusal(tmp_path, content)


def test_all_problems_come_at_once_with_suggestions(tmp_path):
    message = refusal(tmp_path, "train:\n  stpes: 3\n  lr: 1\n  group_size: 1\n", "cluster.nodes=two", "oops")
    assert "train.stpes: no such key. Did you mean train.steps?" in message
    assert "train.lr: no such key. Did you mean train.optimizer.lr?" in message
    assert "train.group_size: should be greater than or equal to 2" in message
    assert "cluster.nodes" in message
    assert "--set oops" in message


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("train.optimizer.learning_rate=1", "Did you mean train.optimizer.lr?"),
        ("train.beta=1", "Did you mean train.loss.kl?"),
        ("train.batch_size=1", "Did you mean train.prompts_per_step?"),
        ("sft.learning_rate=1", "Did you mean sft.lr?"),
        ("sft.epochs=1", "Did you mean sft.steps?"),
        ("model.name=x", "Did you mean model.source?"),
        ("cluster.gpus=8", "Did you mean cluster.gpus_per_node?"),
        ("trian.steps=1", "Did you mean train?"),
        ("train.optimizer.momentum=1", "The keys there are lr, "),
        ("data=my.csv", "The keys there are source, "),
        ("data.held_out=my.csv", "write data.held_out.NAME=VALUE"),
    ],
)
def test_a_guessed_key_leads_to_the_one_that_was_meant(override, advice):
    with pytest.raises(UserError) as refused:
        load_recipe(None, [override])
    assert advice in str(refused.value)


def test_an_unknown_name_suggests_a_shipped_one():
    with pytest.raises(UserError, match="Did you mean quickstart"):
        load_recipe("quickstrat")


def test_overrides_replace_single_keys(tmp_path):
    overrides = [
        "train.steps=3",
        "train.freeze=[tower, router]",
        "data.columns.answer={a}: #1",
        "data.mix.a/b.v2=2",
    ]
    recipe = load(tmp_path, CLEAN + "model:\n  revision: v1\n", *overrides, "model.revision=null")
    assert (recipe.train.steps, recipe.train.optimizer.lr) == (3, 1e-5)
    assert recipe.train.freeze == ("tower", "router")
    assert recipe.data.columns.answer == "{a}: #1"
    assert recipe.data.mix == {"a/b.v2": 2}
    assert recipe.model.revision is None


def test_paths_are_relative_to_the_file_and_overrides_to_the_directory(tmp_path, monkeypatch):
    for folder in ("rows", "more", "elsewhere/rows"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "mine.py").touch()
    monkeypatch.chdir(tmp_path / "elsewhere")
    content = (
        "model: {source: owner/name}\ndata: {source: rows, mix: {more: 2}}\npublish: {uri: out}\n"
        "rewards: {weights: {'mine.py:score': 1}}\n"
    )
    recipe = load(tmp_path, content, "data.held_out.test=rows")
    assert recipe.model.source == "owner/name"
    assert recipe.data.source == str(tmp_path / "rows")
    assert recipe.data.mix == {str(tmp_path / "more"): 2}
    assert recipe.data.held_out == {"test": str(tmp_path / "elsewhere/rows")}
    assert recipe.publish.uri == str(tmp_path / "out")
    assert list(recipe.rewards.weights) == [f"{tmp_path}/mine.py:score"]
