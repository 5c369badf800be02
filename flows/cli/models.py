"""The commands that manage published models and stored results. They run no job."""

from typing import Annotated

import typer

from omnigrpo.flows.cli.options import Out, Set, command
from omnigrpo.flows.cli.output import Report

app = typer.Typer()


@command(app)
def fetch(
    model: Annotated[str, typer.Argument(help="A published folder, s3://..., or models:/NAME@ALIAS.")],
    out: Out,
) -> Report:
    """Download a published model and verify it."""
    from omnigrpo.tasks.stages.inputs import fetch_pinned

    pinned, result = fetch_pinned(model, out.expanduser().resolve())
    summary = {"model": pinned, "folder": str(result.folder), "files": len(result.manifest.files)}
    return summary, f"Verified {summary['files']} files of {pinned} in {result.folder}"


@command(app)
def rollback(
    name: Annotated[str, typer.Argument(help="The registered model's name, or its recipe's YAML file.")],
    to: Annotated[int | None, typer.Option(metavar="VERSION", help="Go to this version instead.")] = None,
) -> Report:
    """Give the champion alias back to the model that had it before. May be repeated."""
    from omnigrpo.core.recipes.loading import load_recipe
    from omnigrpo.infra.host.webhook import notify
    from omnigrpo.infra.services.servers import servers
    from omnigrpo.tasks.stages.inputs import find_moved_models

    recipe = load_recipe(name) if name.endswith((".yaml", ".yml")) else load_recipe(None, [f"name={name}"])
    name = recipe.name
    with servers("mlflow"):
        from omnigrpo.infra.mlflow.champion import roll_back
        from omnigrpo.tasks.promotion.gate import published_manifest

        find_moved_models(recipe)
        removed, restored = roll_back(name, to, check=published_manifest)
    undone = f"Version {removed.number} is rolled back. " if removed else ""
    now = f"Version {restored.number} is the champion." if restored else "There was no champion before it."
    text = f"{name}: {undone}{now}"
    summary = {"rolled_back": removed and removed.reference, "champion": restored and restored.reference}
    notify("rollback", text, model=name, **summary)
    return summary, text


@command(app)
def clean(
    recipe: Annotated[str | None, typer.Argument(help="Take `retention` from this recipe.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be removed.")] = False,
    overrides: Set = None,
) -> Report:
    """Remove old results, copies, logs and optimizer state."""
    from rich.filesize import decimal

    from omnigrpo.core.recipes.loading import load_recipe
    from omnigrpo.infra.storage import retention

    cleaning = retention.clean(load_recipe(recipe, overrides or []), dry_run)
    verb = "Would remove" if dry_run else "Removed"
    lines = [f"{verb} {path} ({decimal(size)})" for path, size in cleaning.removed.items()]
    lines += [f"Kept {path}: {reason}" for path, reason in cleaning.kept.items()]
    summary = {
        "removed": list(map(str, cleaning.removed)),
        "kept": {str(path): reason for path, reason in cleaning.kept.items()},
        "bytes": cleaning.bytes,
        "dry_run": dry_run,
    }
    return summary, "\n".join([*lines, f"{verb} {decimal(cleaning.bytes)} in all."])
