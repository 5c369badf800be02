import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.tasks.preflight.clearance import PUBLISHING, TRAINING, clear, reviewed


def test_a_clearance_covers_only_its_recipe_and_its_stages():
    recipe, unfit = load_recipe("smoke"), load_recipe("smoke", ["data.source=/nowhere"])
    clearance = clear(recipe, TRAINING)
    with clearance.covering(recipe):
        assert reviewed(recipe, list(TRAINING)) is clearance.review
        assert reviewed(recipe, PUBLISHING) is not clearance.review
        with pytest.raises(UserError, match="nowhere"):
            reviewed(unfit, TRAINING)
    assert reviewed(recipe, TRAINING) is not clearance.review
