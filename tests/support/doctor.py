"""The doctor's job, as its task would describe it."""

from omnigrpo.core.families.registry import family_of, random_config
from omnigrpo.core.planning.tiny_recipe import shrunken_config, shrunken_recipe
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.infra.jobs.specs import DoctorSpec


def doctor_spec(folder, *overrides, **fields):
    recipe = load_recipe("smoke", overrides)
    model = family_of(random_config(recipe.model.source.removeprefix("random:")))
    (folder / "work").mkdir()
    usual = {"paths": {"OMNIGRPO_HOME": folder}, "uri": str(folder / "models"), "mlflow": None}
    return DoctorSpec(
        recipe=recipe,
        rehearsal=shrunken_recipe(recipe),
        config=shrunken_config(recipe, model),
        out=folder / "out",
        work=folder / "work",
        **usual | fields,
    )
