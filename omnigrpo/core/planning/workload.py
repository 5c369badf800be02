"""Estimates the rows that a recipe will train on, as far as the recipe says. The data itself is not read."""

from dataclasses import dataclass

from omnigrpo.core.data import synthetic
from omnigrpo.core.families.family import Family
from omnigrpo.core.layers.tower import TowerSpec
from omnigrpo.core.planning.activations import RowLoad
from omnigrpo.core.recipes.recipe import Recipe

USUAL_IMAGE_SIDE = 512
USUAL_TEXT_TOKENS = 100


@dataclass(frozen=True)
class Workload:
    """The lengths that planning assumes. Every prompt has one image."""

    image_tokens: int
    text_tokens: int
    completion_tokens: int

    @property
    def prompt_tokens(self) -> int:
        return self.image_tokens + self.text_tokens


def limited_tower(recipe: Recipe, model: Family) -> TowerSpec | None:
    return model.tower and model.tower.within(recipe.model.min_pixels, recipe.model.max_pixels)


def usual_workload(recipe: Recipe, model: Family) -> Workload:
    side = recipe.data.synthetic.size if recipe.data.source == synthetic.SOURCE else USUAL_IMAGE_SIDE
    tower = limited_tower(recipe, model)
    image = tower.tokens_of(side, recipe.model.split_images) if tower else 0
    room = max(recipe.model.context - image - USUAL_TEXT_TOKENS, 1)
    return Workload(image, USUAL_TEXT_TOKENS, min(recipe.generation.max_new_tokens, room))


def image_heavy_workload(recipe: Recipe, model: Family) -> Workload:
    """Return the largest images that are kept, answered in a word: rows that are nearly all image."""
    usual, tower = usual_workload(recipe, model), limited_tower(recipe, model)
    if not tower or tower.tile_patches or recipe.data.source == synthetic.SOURCE:
        return Workload(usual.image_tokens, usual.text_tokens, 1)
    room = (recipe.data.max_prompt_tokens or recipe.model.context) - usual.text_tokens
    return Workload(max(min(tower.most_tokens, room), usual.image_tokens), usual.text_tokens, 1)


def fullest_row(recipe: Recipe, workload: Workload) -> RowLoad:
    """Return a row as long as the packer may make one, with as many images as it may put in it."""
    train, prompt, completion = recipe.train, workload.prompt_tokens - 1, workload.completion_tokens
    fitting = (train.row_tokens - prompt) // completion if train.share_prompts else 1
    per_piece = min(max(fitting, 1), train.group_size)
    replicas = max(recipe.trainer_ranks // train.parallel.ranks_per_replica, 1)
    groups = train.prompts_per_step // train.updates_per_step
    pieces = -(-groups * -(-train.group_size // per_piece) // replicas)
    # A group that is split leaves a shorter piece, and those end up together.
    shortest = prompt + (train.group_size % per_piece or per_piece) * completion
    images = min(max(train.row_tokens // shortest, 1), pieces)
    longest = prompt + per_piece * completion
    tokens = max(min(train.row_tokens, pieces * longest), longest)
    return RowLoad(
        tokens, tokens - images * prompt, images * bool(workload.image_tokens), workload.image_tokens
    )
