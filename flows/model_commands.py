"""The commands on published models and stored results. They run no job."""

from collections.abc import Sequence
from pathlib import Path

from rich.filesize import decimal

from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.flows.process import Report
from omnigrpo.infra.host.webhook import notify
from omnigrpo.infra.services.servers import servers
from omnigrpo.infra.storage import retention
from omnigrpo.tasks.stages.inputs import fetch_pinned, find_moved_models


def fetch(model: str, out: Path) -> Report:
    pinned, result = fetch_pinned(model, out.expanduser().resolve())
    summary = {"model": pinned, "folder": str(result.folder), "files": len(result.manifest.files)}
    return summary, f"Verified {summary['files']} files of {pinned} in {result.folder}"


def rollback(model: str, to: int | None) -> Report:
    is_file = model.endswith((".yaml", ".yml"))
    recipe = load_recipe(model) if is_file else load_recipe(None, [f"name={model}"])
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


def clean(name: str | None, overrides: Sequence[str], dry_run: bool) -> Report:
    cleaning = retention.clean(load_recipe(name, overrides), dry_run)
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
