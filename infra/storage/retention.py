"""Clears what OMNIGRPO_HOME can do without, and keeps notes on the unfinished runs that it must spare.

It never looks into `models/`, `lineage/` or `servers/`.
"""

import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from omnigrpo.core.errors import UserError, WatchdogError
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.release import RetentionSettings
from omnigrpo.core.results.manifest import DamagedManifestError, read_manifest
from omnigrpo.infra.host.home import home, in_this_home
from omnigrpo.infra.jobs.runtime import JobPausedError
from omnigrpo.infra.storage.in_use_locks import last_used, try_lock, unless_held

DAY_SECONDS = 86_400
JOB_DAYS = 7  # a job may outlive its flow on a cluster, or wait in a queue, and then holds no lock
OPTIMIZER_STATE = "checkpoints/step-*/optimizer"
_STORES = ("results/*/*", "training/*", "fetched/*", "mirrors/*")
_OURS = re.compile(r"[0-9a-f]{20}|\.([0-9a-f]{20})\..*partial.*")  # a key, or where one is being built
_TRASH = ".clearing-"
FORMAT_VERSION = 1


@dataclass
class Cleaning:
    dry_run: bool
    removed: dict[Path, int] = field(default_factory=dict)  # with their bytes
    kept: dict[Path, str] = field(default_factory=dict)  # old enough to go, and why they stay

    @property
    def bytes(self) -> int:
        return sum(self.removed.values())


def clean(recipe: Recipe, dry_run: bool = False) -> Cleaning:
    """Apply the recipe's `retention` to the whole home. This is safe beside running flows."""
    settings, cleaning = recipe.retention, Cleaning(dry_run)
    found = sorted(path for pattern in _STORES for path in home().glob(pattern) if path.is_dir())
    items = [path for path in found if _OURS.fullmatch(path.name) and not path.is_symlink()]
    needed = _needed(items, settings)
    for item in items:
        try:
            _clear(item, settings, needed, cleaning)
        except FileNotFoundError:
            continue  # a run, or another cleaning, was first
        except (OSError, UserError) as error:
            cleaning.kept[item] = str(error)
    for log in home().glob("logs/*.log"):
        if _idle_days(log) >= settings.days:
            _clear_log(log, cleaning)
    for trash in found:
        if trash.name.startswith(_TRASH) and not dry_run:  # from a cleaning that was interrupted
            shutil.rmtree(trash, ignore_errors=True)
    return cleaning


@dataclass(frozen=True)
class Unfinished:
    paused: bool  # it was paused on request, so somebody means to continue it
    needs: list[Path]


@contextmanager
def training_to(steps: int, history: Path, needs: Sequence[Path]) -> Iterator[None]:
    """Note beside the saves that a run to `steps` is unfinished, until the block ends without an error."""
    history.mkdir(parents=True, exist_ok=True)
    note = json.dumps({"format_version": FORMAT_VERSION, "needs": list(map(str, needs))})
    (history / f"{steps}.started").write_text(note, encoding="utf-8")
    try:
        yield
    except JobPausedError:
        (history / f"{steps}.paused").write_text(note, encoding="utf-8")
        raise
    except WatchdogError:  # a nightly gives it up, so a note of an earlier pause would keep it for ever
        (history / f"{steps}.paused").unlink(missing_ok=True)
        raise
    for file in _notes(history):
        if int(file.stem) <= steps:
            file.unlink(missing_ok=True)


def unfinished(history: Path) -> Unfinished | None:
    if not (notes := _notes(history)):
        return None
    return Unfinished(
        any(it.suffix == ".paused" for it in notes), [it for note in notes for it in _needs(note)]
    )


def _clear(item: Path, settings: RetentionSettings, needed: dict[str, str], cleaning: Cleaning) -> None:
    key = item.name.split(".")[1] if _is_job(item) else item.name
    with unless_held(item.with_name(key)) as free:
        if not (parts := _expired(item, settings)):
            return
        reasons = (
            reason for text, reason in needed.items() if str(item) in text or str(item.resolve()) in text
        )
        if reason := next(reasons, None) if free else "a run is using it":
            cleaning.kept[item] = reason
            return
        if item.parent.parent == home() / "results" and not _is_job(item):
            _keep_manifest(item, cleaning.dry_run)
        for part in parts:
            _remove(part, cleaning, trash=item.parent)


def _clear_log(log: Path, cleaning: Cleaning) -> None:
    with unless_held(log) as free:
        if free:
            _remove(log, cleaning)
        else:
            cleaning.kept[log] = "a run is using it"


def _expired(item: Path, settings: RetentionSettings) -> list[Path]:
    if _is_job(item):
        return [item] if _idle_days(item) >= max(settings.days, JOB_DAYS) else []
    idle = (time.time() - last_used(item)) / DAY_SECONDS
    if idle >= settings.days:
        return [item]
    # A run that crashed or was stopped resumes from its optimizer state.
    finished = item.parent.name == "training" and not unfinished(item)
    return sorted(item.glob(OPTIMIZER_STATE)) if finished and idle >= settings.optimizer_days else []


def _needed(items: list[Path], settings: RetentionSettings) -> dict[str, str]:
    """Map texts that name the folders on which unfinished work depends to the reason for keeping them."""
    needed = {}
    for item in items:
        try:
            if _is_job(item) and not _expired(item, settings):
                needed[(item / "spec.json").read_text("utf-8", "replace")] = "an unfinished job needs it"
            elif item.parent.name == "training":
                note = unfinished(item)
                paths = "\n".join(map(str, [item, *(note.needs if note else [])]))
                if note and note.paused:
                    needed[paths] = "a paused run needs it"
                elif _is_locked(item / "checkpoints" / "lock"):
                    needed[paths] = "a job is training with it"
        except FileNotFoundError:
            continue
    return needed


def _keep_manifest(result: Path, dry_run: bool) -> None:
    try:
        manifest = read_manifest(result)
    except DamagedManifestError:
        return
    if manifest and manifest.stage != result.parent.name:
        raise UserError("it is not a stage's result")  # somebody publishes here
    if manifest and not dry_run:
        (folder := home() / "lineage" / "manifests").mkdir(parents=True, exist_ok=True)
        (folder / f"{manifest.stage}-{manifest.key}-{manifest.content}.json").write_bytes(manifest.to_bytes())


def _remove(path: Path, cleaning: Cleaning, trash: Path | None = None) -> None:
    """Remove a file or folder. A folder is renamed first, so half of one is never taken for a result."""
    size = sum(status.st_size for status in _statuses(path))
    if not cleaning.dry_run:
        if trash:
            shutil.rmtree(path.rename(trash / f"{_TRASH}{secrets.token_hex(4)}"))
        else:
            path.unlink(missing_ok=True)
    cleaning.removed[path] = size


def _is_job(item: Path) -> bool:
    return item.name.startswith(".")


def _is_locked(lock: Path) -> bool:
    if not lock.exists():
        return False
    with lock.open("ab") as file:
        return not try_lock(file.fileno())


def _idle_days(path: Path) -> float:
    changed = max((status.st_mtime for status in _statuses(path)), default=time.time())
    return (time.time() - changed) / DAY_SECONDS


def _statuses(path: Path) -> Iterator[os.stat_result]:
    """Yield the `lstat` of the path and of every file below it."""
    for entry in [path, *(folder / name for folder, _, names in path.walk() for name in names)]:
        try:
            yield entry.lstat()
        except FileNotFoundError:
            continue


def _notes(history: Path) -> list[Path]:
    return [*history.glob("[0-9]*.started"), *history.glob("[0-9]*.paused")]


def _needs(note: Path) -> list[Path]:
    try:
        return [in_this_home(Path(path)) for path in json.loads(note.read_bytes())["needs"]]
    except (OSError, ValueError, KeyError):  # it is being written, or its run has just finished
        return []
