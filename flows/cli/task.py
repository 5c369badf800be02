"""The commands for setting up a task, and for trying its prompts, its rewards and its model."""

import shlex
import sys
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

import typer

from omnigrpo.core.errors import UserError
from omnigrpo.flows import MODEL_HELP
from omnigrpo.flows.cli.options import OptionalRecipe, Recipe, Set, command
from omnigrpo.flows.cli.output import Report, command_line, labelled

if TYPE_CHECKING:
    from omnigrpo.core.recipes import recipe as recipes

app = typer.Typer()


@command(app)
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the files.")]) -> Report:
    """Write a recipe, a reward and sample rows that run as they are."""
    from omnigrpo.core.data.starter import write_starter

    files = write_starter(folder.expanduser())
    steps = [
        f"  {command_line(name)} {shlex.quote(str(files['recipe']))}" for name in ("preview", "plan", "run")
    ]
    text = "\n".join([f"Wrote {', '.join(map(str, files.values()))} and its images. Next:", *steps])
    return {name: str(file.absolute()) for name, file in files.items()}, text


@command(app)
def preview(
    recipe: Recipe,
    rows: Annotated[int, typer.Option(min=1, max=1000, help="How many rows to show.")] = 3,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write the resized images.")
    ] = None,
    overrides: Set = None,
) -> Report:
    """Show what the model will see of the first rows, and what their answers earn."""
    from omnigrpo.core.data import preview as library
    from omnigrpo.core.recipes.changes import changed
    from omnigrpo.core.recipes.loading import load_recipe
    from omnigrpo.infra.host.home import home
    from omnigrpo.infra.mlflow.model_uris import is_remote
    from omnigrpo.infra.storage.s3 import S3Remote
    from omnigrpo.tasks.stages.inputs import resolve_source

    loaded = load_recipe(recipe, overrides or [])
    if is_remote(loaded.model.source):
        loaded = changed(loaded, {"model": resolve_source(loaded.model).settings})
    folder = out.expanduser().absolute() if out else home() / "previews" / loaded.name
    values = library.preview(loaded, rows, folder, S3Remote())
    remarks = [*(("Dropped", it) for it in values["dropped"]), *(("Note", it) for it in values["notes"])]
    return values, "\n\n".join([*map(_prompt_text, values["prompts"]), labelled(remarks)]).rstrip()


@command(app)
def grade(
    file: Annotated[Path, typer.Argument(help="JSON Lines with `response` and `answer`.")],
    recipe: OptionalRecipe = None,
    overrides: Set = None,
) -> Report:
    """Grade responses against their answers, as training would."""
    from omnigrpo.core.data.responses import grade_file
    from omnigrpo.core.recipes.loading import load_recipe
    from omnigrpo.core.rewards.grader import FailureWatch

    loaded = _with_coordinates(load_recipe(recipe, overrides or []))
    grades = grade_file(file, recipe=loaded, opens_thinking=_opens_thinking(loaded))
    FailureWatch(loaded.rewards, loaded.metric.reward).check(grades, f"in {file.name}")
    verdicts = [grade.correct for grade in grades]
    failures = [{"row": row, "reason": grade.failure} for row, grade in enumerate(grades, 1) if grade.failed]
    metric = loaded.metric.name
    score = fmean(grade.score(metric) for grade in grades)
    summary = {
        "verdicts": verdicts,
        "rewards": [grade.reward for grade in grades],
        "scores": [grade.scores for grade in grades],
        "metric": metric,
        "score": score,
        "accuracy": fmean(verdicts),
        "failed": len(failures),
        "failures": failures,
    }
    lines = [
        f"{row}\t{'right' if grade.correct else 'wrong'}\t{grade.reward:.2f}\t{grade.failure or ''}".rstrip()
        for row, grade in enumerate(grades, 1)
    ]
    total = f"{sum(verdicts)} of {len(verdicts)} right; the grader failed on {len(failures)}."
    total += "" if metric == "accuracy" else f" The mean of {metric} is {score:.3f}."
    return summary, "\n".join([*lines, total])


@command(app, runs_jobs=True)
def ask(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    question: Annotated[
        str | None, typer.Argument(help="It may be left out if the template has no use for it.")
    ] = None,
    images: Annotated[list[Path] | None, typer.Argument(help="Image files.")] = None,
    more_images: Annotated[
        list[Path] | None, typer.Option("--image", help="An image file. May be repeated.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option("--column", metavar="NAME=VALUE", help="A column that the template reads."),
    ] = None,
    recipe: OptionalRecipe = None,
    overrides: Set = None,
) -> Report:
    """Ask a model one question, with the prompt that it was trained on."""
    from omnigrpo.tasks.asking import ask as ask_model

    if malformed := [column for column in columns or [] if "=" not in column]:
        raise UserError(f"--column {malformed[0]}: write it as NAME=VALUE")
    cells = dict(column.split("=", 1) for column in columns or [])
    values = ask_model(
        model, question, [*(images or []), *(more_images or [])], cells, recipe, overrides or []
    )
    if values["truncated"]:
        print("Warning: the response was cut at generation.max_new_tokens.", file=sys.stderr)
    return values, values["response"].strip()


def _prompt_text(prompt: dict[str, Any]) -> str:
    rows = [("Tokens", str(prompt["tokens"]))]
    for image in prompt["images"]:
        sizes = ("x".join(map(str, image[name])) for name in ("size", "resized"))
        tiles = f"{len(image['files'])} tiles of " if image["files"][1:] else ""
        rows.append(("Image", f"{next(sizes)}, seen as {tiles}{next(sizes)} in {image['tokens']} tokens"))
        rows += [("", file) for file in image["files"]]
    rows += [("Columns", ", ".join(prompt["columns"])), ("Right response", repr(prompt["right_response"]))]
    rows.append(("Its reward", _reward_text(prompt)))
    rows += [("Failure", prompt["failure"])] if prompt["failure"] else []
    if (taught := prompt.get("sft")) and taught["left_out"]:
        rows.append(("Warm-up target", f"none, so the row is left out: {taught['left_out']}"))
    elif taught:
        rows.append(("Warm-up target", f"{taught['target']!r} in {taught['tokens']} tokens"))
        rows.append(("Its reward", _reward_text(taught)))
    return f"== {prompt['id']}\n{prompt['text']}\n\n{labelled(rows)}"


def _reward_text(graded: dict[str, Any]) -> str:
    scores = ", ".join(f"{name} {score:.3g}" for name, score in graded["rewards"].items())
    return f"{graded['reward']:.3g} ({scores})"


def _with_coordinates(recipe: "recipes.Recipe") -> "recipes.Recipe":
    """Fill in the model's box coordinates, if its files can be had. The default model has none."""
    from omnigrpo.core.data.source import pin_coordinates

    try:
        return recipe if recipe.model.source == type(recipe.model)().source else pin_coordinates(recipe)
    except UserError as error:
        print(f"Warning: boxes are read without the model's own coordinates. {error}", file=sys.stderr)
        return recipe


def _opens_thinking(recipe: "recipes.Recipe") -> bool:
    """Whether the recipe's model begins the think block itself. The default model does not."""
    if recipe.model.source == type(recipe.model)().source:
        return False
    from omnigrpo.core.checkpoints.source import resolve_model
    from omnigrpo.core.families.processor_files import chat_template

    try:
        if "<think>" not in chat_template(folder := resolve_model(recipe.model).metadata_folder()):
            return False
        from omnigrpo.core.families.processor import Processor  # loads torch

        return Processor(folder, recipe.model).opens_thinking_after(recipe.prompt.system)
    except UserError as error:
        print(f"Warning: responses are taken to open their own think block. {error}", file=sys.stderr)
        return False
