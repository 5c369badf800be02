"""Whether OMNIGRPO_HOME has room for what the stages will store."""

import shutil
from collections.abc import Iterator, Mapping

from omnigrpo.core.hardware import GIB
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.home import home
from omnigrpo.tasks.inputs import Inputs
from omnigrpo.tasks.plans import convert_plan, train_plan


def disk_shortage(recipe: Recipe, needs: Mapping[str, float], exact: bool) -> Iterator[str]:
    """`exact` leaves out what earlier runs have stored. To know that it hashes the data, which is slow."""
    free = shutil.disk_usage(next(path for path in (home(), *home().parents) if path.exists())).free / GIB
    needed = sum(needs.values())
    stored = _stored(recipe, needs) if exact and needed > free else 0
    if needed - stored > free:
        earlier = f", of which earlier runs have stored {stored:.1f}" if stored else ""
        fewer = ", or lower train.checkpoints.keep_best" * bool(recipe.train.checkpoints.keep_best)
        yield (
            f"The run needs {needed:.1f} GiB under OMNIGRPO_HOME ({home()}){earlier}, and {free:.1f} are "
            f"free. Make room or set OMNIGRPO_HOME to a larger disk{fewer}."
        )


def _stored(recipe: Recipe, needs: Mapping[str, float]) -> float:
    if not {"convert", "train"} & needs.keys():
        return 0
    inputs = Inputs.resolve(recipe)
    training = train_plan(inputs)
    if training.slot.folder.exists():
        return sum(needs.values())  # and most likely all that follows it
    saves = training.history.rglob("*.distcp") if training.history else ()
    converted = convert_plan(inputs.recipe, inputs.model).slot.folder.exists()
    return converted * needs.get("convert", 0) + sum(file.stat().st_size for file in saves) / GIB
