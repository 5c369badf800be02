import pytest
from prefect.utilities.schema_tools.validation import validate

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.keys import recipe_keys
from omnigrpo.core.recipes.loading import load_recipe, shipped_recipes
from omnigrpo.flows.deployments.entrypoints import resolve
from omnigrpo.flows.deployments.form import form

FORM = form(shipped_recipes(), {}, [])


def fields(section, prefix=""):
    for name, field in section["properties"].items():
        yield prefix + name, field
        if "properties" in field:
            yield from fields(field, f"{prefix}{name}.")


def submit(**parameters):
    """As Prefect's server checks it, and then the flow."""
    assert validate(parameters, FORM) == []
    return resolve(**parameters)


def blank(section):
    """Every section opened and nothing typed. The UI then sends each default, and false for each switch."""
    sent = {}
    for name, field in section["properties"].items():
        if "default" in field or field.get("type") == "boolean":
            sent[name] = field.get("default", False)
        elif "properties" in field:
            sent[name] = blank(field)
    return sent


def test_every_key_is_offered_with_its_description():
    offered = {key: field["description"] for key, field in fields(FORM["properties"]["changes"])}
    assert offered == {key: field.description for key, field in recipe_keys()}


@pytest.mark.parametrize("name", shipped_recipes())
def test_f22_the_untouched_form_runs_the_recipe_as_it_stands(name):
    assert submit(recipe=name) == load_recipe(name)
    assert submit(recipe=name, changes=blank(FORM["properties"]["changes"])) == load_recipe(name)


def test_a_change_is_the_same_as_an_override_even_to_the_classes_default():
    changes = {"model": None, "train": {"steps": 100, "share_prompts": "false", "parallel": {"tp": 1}}}
    overrides = ["train.steps=100", "train.share_prompts=false", "train.parallel.tp=1"]
    changed = submit(recipe="smoke", changes=changes)
    assert changed == submit(recipe="smoke", overrides=overrides) == load_recipe("smoke", overrides)
    assert (changed.train.parallel.tp, changed.train.parallel.ep) == (1, 2)


@pytest.mark.parametrize("name", ["smoke", "omni-clevr-lora-1g"])
def test_one_key_turns_lora_on_or_changes_it(name):
    changes = {"train": {"lora": {"alpha": 4}, "router_replay": "true"}}
    assert submit(recipe=name, changes=changes) == load_recipe(
        name, ["train.lora.alpha=4", "train.router_replay=true"]
    )


@pytest.mark.parametrize(
    "parameters",
    [
        {"recipe": "smokey"},
        {"changes": {"train": {"steps": 0}}},
        {"changes": {"train": {"stpes": 3}}},
        {"changes": {"train": {"precision": "fp4"}}},
        {"changes": {"train": {"freeze": ["everything"]}}},
        {"changes": {"train": {"optimizer": {"lr": "fast"}}}},
        {"changes": {"name": "../up"}},
        {"overrides": ["train.steps 3"]},
    ],
)
def test_the_server_refuses_a_bad_value_before_there_is_a_run(parameters):
    assert validate({"recipe": "smoke"} | parameters, FORM)


def test_the_form_shows_a_refusal_at_its_field():
    errors = validate({"recipe": "smoke", "changes": {"train": {"optimizer": {"lr": -1}}}}, FORM)
    assert [error.json_path for error in errors] == ["$.changes.train.optimizer.lr"]


def test_keys_that_disagree_are_refused_by_the_flow():
    with pytest.raises(UserError, match="must divide prompts_per_step"):
        submit(recipe="smoke", changes={"train": {"updates_per_step": 3}})


def test_a_model_is_never_published_into_the_workers_scratch_folder(tmp_path, monkeypatch, session_home):
    monkeypatch.chdir(tmp_path)
    recipe = submit(recipe="smoke", changes={"publish": {"uri": "out"}})
    assert recipe.publish.uri == str(session_home / "out")
