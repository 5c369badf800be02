"""Shows what the model will see of a recipe's first rows, and what their answers and targets earn."""

from pathlib import Path
from typing import Any

from omnigrpo.core.data.prepare import make_length_filter
from omnigrpo.core.data.rows import Drop, attempt
from omnigrpo.core.data.sample import first_rows
from omnigrpo.core.data.source import Remote, pin_coordinates
from omnigrpo.core.data.targets import TargetFormat
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import opens_thinking
from omnigrpo.core.images import upright_size
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.custom import reward_snapshot
from omnigrpo.core.rewards.formats import right_response
from omnigrpo.core.rewards.grader import Grade, Grader, Responses


def preview(recipe: Recipe, count: int, out: Path, remote: Remote | None = None) -> dict[str, Any]:
    """Return the first rows' prompts and grades as JSON values, and write their images into `out`."""
    recipe = pin_coordinates(recipe)
    sample, length_filter = first_rows(recipe.data.source, recipe, count, remote), make_length_filter(recipe)
    examples = []
    for example in sample.examples:
        sizes = [upright_size(image.data) for image in example.images]
        if isinstance(drop := attempt(length_filter.measure, example.question, sizes, example.history), Drop):
            sample.drops.append((example.id, drop))
        else:
            examples.append(example)
    if not examples:
        problem = f"None of the first rows of {recipe.data.source} can be used."
        raise UserError("\n  ".join([problem, *sample.drop_lines(), *sample.notes]))
    out.mkdir(parents=True, exist_ok=True)
    prompts = [
        _shown(it, length_filter.processor, out / f"row-{number}") for number, it in enumerate(examples, 1)
    ]
    thinking = [opens_thinking(prompt["text"]) for prompt in prompts]
    texts = [right_response(it, recipe.rewards, opens) for it, opens in zip(examples, thinking, strict=True)]
    also = recipe.metric.reward
    with Grader(recipe.rewards, False, reward_snapshot(recipe.rewards, also), also) as grader:
        grades = grader.grade_groups(list(map(Responses, ([text] for text in texts), examples, thinking)))
        for prompt, example in zip(prompts, examples, strict=True) if recipe.sft.steps else ():
            prompt["sft"] = _taught(example, recipe, length_filter.processor, grader)
    for prompt, text, (grade,) in zip(prompts, texts, grades, strict=True):
        prompt |= _graded(text, grade)
    return {"prompts": prompts, "dropped": sample.drop_lines(), "notes": sample.notes}


def _shown(example: Example, processor: Processor, stem: Path) -> dict[str, Any]:
    prompt, images = processor.encode(example), []
    for number, media in enumerate(prompt.media, 1):
        assert processor.images and media.image
        tiles = processor.images.pictures(media.pixels)
        files = [
            Path(f"{stem}-image-{number}{f'-tile-{it + 1}' * (len(tiles) > 1)}.png")
            for it in range(len(tiles))
        ]
        for tile, file in zip(tiles, files, strict=True):
            tile.save(file)
        sizes = {"size": list(media.image.size), "resized": list(tiles[0].size), "tokens": media.token_count}
        images.append(sizes | {"files": list(map(str, files))})
    return {
        "id": example.id,
        "text": prompt.text,
        "tokens": len(prompt.token_ids),
        "images": images,
        "answers": list(example.answers),
        "columns": list(example.columns),
    }


def _taught(example: Example, recipe: Recipe, processor: Processor, grader: Grader) -> dict[str, Any]:
    """Describe the warm-up's target for a row, or say why the warm-up leaves the row out."""
    if isinstance(encoded := attempt(TargetFormat.of(recipe).encode, example, processor), Drop):
        return {"target": None, "left_out": f"{encoded.reason} ({encoded.detail})"}
    group, target = encoded
    token_ids = group.completions[0].token_ids
    responses = Responses([processor.decode(token_ids)], example, opens_thinking(group.prompt.text))
    ((grade,),) = grader.grade_groups([responses])
    shown = {"target": processor.decode(token_ids, with_stops=True), "tokens": len(token_ids)}
    scores = {"reward": grade.reward, "rewards": grade.scores}
    return shown | scores | {"from_answer": target.from_answer, "left_out": None}


def _graded(response: str, grade: Grade) -> dict[str, Any]:
    scores = {"reward": grade.reward, "rewards": grade.scores, "correct": grade.correct}
    return {"right_response": response, **scores, "failure": grade.failure}
