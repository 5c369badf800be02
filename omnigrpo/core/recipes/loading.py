"""Loads a recipe from a name or a file, with `--set` overrides, or reports everything wrong with it."""

import copy
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_origin

from pydantic import ValidationError

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.changes import Changes, changed
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.keys import did_you_mean, explain, recipe_keys, section_keys
from omnigrpo.core.recipes.presets import preset
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.yaml_text import parse_yaml

SHIPPED = Path(__file__).parent / "shipped"
_EXTENDS = "extends"
_TEMPLATE_FILE = re.compile(r"[^{\n]+\.(?:jinja2?|j2)")


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def load_recipe(
    name_or_path: str | Path | None, overrides: Sequence[str] = (), changes: Mapping[str, Any] | None = None
) -> Recipe:
    """Load a recipe, or the defaults for None. `changes` are nested, and `overrides` are `a.b=value`."""
    return load_with_preset(name_or_path, overrides, changes)[0]


def load_with_preset(
    name_or_path: str | Path | None, overrides: Sequence[str] = (), changes: Mapping[str, Any] | None = None
) -> tuple[Recipe, Changes]:
    """Load a recipe, and also return what the preset for `cluster.gpu` changed in a shipped one."""
    problems: list[str] = []
    files = [] if name_or_path is None else _with_bases(_find(str(name_or_path)), problems)
    written = _extended(values for _, values in files)
    values = _overridden(copy.deepcopy(written), changes or {}, overrides, problems)
    if values.pop(_EXTENDS, None):
        problems.append(f"{_EXTENDS}: it works only in a recipe's file")
    try:
        recipe = Recipe.model_validate(_anchor_paths(values, Path.cwd()))
    except ValidationError as error:
        problems += [explain(details, Recipe) for details in error.errors()]
    if problems:
        subject = f"The recipe {name_or_path}" if name_or_path else "The recipe"
        raise UserError("\n  - ".join([f"{subject} cannot be used:", *problems]))
    if not files or files[0][0].parent != SHIPPED:
        return recipe, {}
    (_, shipped), *own_files = files  # every key in a user's file is theirs to set
    own = _overridden(_extended(values for _, values in own_files), changes or {}, overrides, [])
    fitted = preset(recipe, ClusterSettings(**shipped.get("cluster", {})), set(_dotted(own)))
    return changed(recipe, fitted), fitted


def _with_bases(path: Path, problems: list[str]) -> list[tuple[Path, dict[str, Any]]]:
    """Read a recipe's file and those that it extends. Return each with its values, the first base first."""
    files = [(path, _read(path, problems))]
    while base := files[0][1].pop(_EXTENDS, None):
        if not isinstance(base, str):
            raise UserError(f"{files[0][0]}: {_EXTENDS} names one recipe, not {base!r}. Chain them.")
        try:
            path = _find(base, files[0][0].resolve().parent)
        except UserError as error:
            raise UserError(f"{files[0][0]} extends a recipe that is missing. {error}") from None
        if any(path.samefile(seen) for seen, _ in files):
            raise UserError(f"{path} extends itself, by way of {files[0][0]}. Remove one `{_EXTENDS}`.")
        files.insert(0, (path, _read(path, problems)))
    return files


def _extended(files: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return functools.reduce(lambda base, own: _merged(base, own, keeps_blanks=True), files, {})


def _overridden(
    values: dict[str, Any], changes: Mapping[str, Any], overrides: Sequence[str], problems: list[str]
) -> dict[str, Any]:
    values = _merged(values, changes)
    for override in overrides:
        try:
            _apply(values, override)
        except UserError as error:
            problems.append(str(error))
    return values


def _dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in values.items():
        yield from _dotted(value, f"{prefix}{name}.") if isinstance(value, dict) else [f"{prefix}{name}"]


def _find(name: str, folder: Path = Path()) -> Path:
    if name in shipped_recipes():
        return SHIPPED / f"{name}.yaml"
    path = folder / Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    raise UserError(
        f"There is no recipe {name!r}.{did_you_mean(name, shipped_recipes())} "
        f"Give a YAML file, or one of: {', '.join(shipped_recipes())}."
    )


def _read(path: Path, problems: list[str]) -> dict[str, Any]:
    try:
        values = parse_yaml(path.read_bytes(), problems)
    except (OSError, UserError) as error:
        raise UserError(f"The recipe {path} cannot be read: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"The recipe {path} has no keys. It should have lines like `name: nightly`.")
    return _anchor_paths(_drop_empty(values, section_keys()), path.resolve().parent)


def _merged(
    values: dict[str, Any], changes: Mapping[str, Any], prefix: str = "", keeps_blanks: bool = False
) -> dict[str, Any]:
    """Merge nested changes into `values`. By default blanks are skipped, as a form sends them."""
    result, sections, optional = dict(values), section_keys(), section_keys(optional=True)
    for name, change in changes.items():
        old = values.get(name, {})
        if prefix + name in optional and isinstance(change, Mapping) and isinstance(old, dict | None):
            # Blanks alone must not turn it on.
            if (merged := _merged(old or {}, change, f"{prefix}{name}.", keeps_blanks)) or keeps_blanks:
                result[name] = merged
        elif prefix + name in sections and isinstance(change, Mapping) and isinstance(old, dict):
            result[name] = _merged(old, change, f"{prefix}{name}.", keeps_blanks)
        elif keeps_blanks or change not in (None, ""):
            result[name] = change
    return result


def _drop_empty(values: dict[str, Any], sections: set[str], prefix: str = "") -> dict[str, Any]:
    """Remove sections whose keys are all commented out, so that they keep their defaults."""
    return {
        key: _drop_empty(value, sections, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in values.items()
        if value is not None or f"{prefix}{key}" not in sections
    }


def _apply(values: dict[str, Any], override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not key:
        raise UserError(f"--set {override}: write it as key=value, such as train.steps=10")
    fields = dict(recipe_keys())
    *sections, name = key.split(".")
    for mapping, field in fields.items():
        if get_origin(field.annotation) is dict and key.startswith(f"{mapping}."):
            sections, name = mapping.split("."), key.removeprefix(f"{mapping}.")  # its keys may hold dots
    for section in sections:
        values = values.setdefault(section, {})
        if not isinstance(values, dict):
            raise UserError(f"--set {override}: {section} has no keys of its own; set the whole of it")
    if key in fields and fields[key].annotation in (str, str | None) and text not in ("null", "~"):
        values[name] = text  # as typed: a prompt may hold braces, colons and `#`
        return
    try:
        values[name] = parse_yaml(text.encode(), [])
    except UserError as error:
        raise UserError(f"--set {override}: {error}") from None


def _anchor_paths(value: Any, base: Path, key: str = "") -> Any:
    """Make the local paths under the dotted `key` absolute, because jobs run in another directory."""
    if isinstance(value, dict):
        return {
            _anchor_name(name, base, key): _anchor_paths(item, base, f"{key}.{name}".removeprefix("."))
            for name, item in value.items()
        }
    if not isinstance(value, str) or not value or "://" in value:
        return value
    if key == "publish.uri":
        return str((base / Path(value).expanduser()).resolve())
    if key == "prompt.template" and _TEMPLATE_FILE.fullmatch(value):
        return _template_in(base / Path(value).expanduser())
    if key == "rewards.accuracy":
        return _anchor_reward(value, base)
    if key in ("model.source", "model.hf_config", "data.source") or key.startswith("data.held_out."):
        return _anchor_input(value, base)
    return value


def _template_in(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"prompt.template: cannot read {file} as UTF-8 text: {error}") from None


def _anchor_name(name: Any, base: Path, section: str) -> Any:
    if section == "data.mix":
        return _anchor_input(str(name), base)
    return _anchor_reward(str(name), base) if section == "rewards.weights" else name


def _anchor_input(source: str, base: Path) -> str:
    """Make a path absolute if it exists. Anything else may be a hub id, so it is left alone."""
    path = base / os.path.expanduser(source)  # noqa: PTH111 (Path's raises on an unknown user)
    return str(path.resolve()) if os.path.exists(path) else source  # noqa: PTH110 (and on a long name)


def _anchor_reward(name: str, base: Path) -> str:
    file, _, function = name.rpartition(":")
    return f"{_anchor_input(file, base)}:{function}" if file.endswith(".py") else name
