"""Opens, pins and hashes data sources: a path, `s3://`, a hub data set or the synthetic generator."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, Protocol

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.data import synthetic
from omnigrpo.core.data.layouts.detect import DataLayout, detect_layout
from omnigrpo.core.data.prepared import as_json
from omnigrpo.core.data.prompts import PromptFormat
from omnigrpo.core.data.records import TABLE_SUFFIXES
from omnigrpo.core.data.rows import Drop, NamedImage, attempt
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.processor_files import cuts_or_pads
from omnigrpo.core.families.registry import load_family, prompt_version
from omnigrpo.core.hub import client as hub_client
from omnigrpo.core.hub.folder import metadata_files
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.data import DataSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.section import keyed_values

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(?:@.+)?")
_IN_THE_IDENTITY = {"source", "mix", "held_out", "synthetic"}


class Remote(Protocol):
    """An object store, such as S3. Both methods take the URI of a prefix."""

    def identity(self, uri: str) -> str:
        """Return a hash that changes when any object under the prefix does."""

    def fetch(self, uri: str) -> Path:
        """Return a local folder that mirrors the prefix."""


def open_source(source: str, settings: DataSettings, remote: Remote | None, scratch: Path) -> DataLayout:
    """Download or generate the source, unless it is on disk already, and detect its layout."""
    match _kind(source):
        case "synthetic":
            synthetic.write_counting_scenes(settings.synthetic, path := scratch)
        case "s3":
            prefix, file = _prefix_and_file(source)
            if not (path := _require_remote(remote, source).fetch(prefix) / file).exists():
                raise UserError(f"There is no object {source}. Check the key.")
        case "hub":
            path = download(source)
        case "path":
            path = Path(source).expanduser().absolute()
    return detect_layout(path, settings)


def pin_sources(settings: DataSettings) -> DataSettings:
    """Return the settings with absolute paths and hub commits, so that a later job reads the same data."""
    pinned = {
        "source": _pin(settings.source),
        "mix": {_pin(source): weight for source, weight in settings.mix.items()},
        "held_out": {name: _pin(source) for name, source in settings.held_out.items()},
    }
    return settings.model_copy(update=pinned)


def pin_coordinates(recipe: Recipe) -> Recipe:
    """Return the recipe with the model's own box coordinates, for the `rewards.iou` keys that are unset."""
    if "iou" not in recipe.rewards.used():
        return recipe
    folder = resolve_model(recipe.model).metadata_folder()
    own = load_family(folder).box_coordinates(folder, recipe.model).items()
    return changed(
        recipe, {f"rewards.iou.{key}": it for key, it in own if not getattr(recipe.rewards.iou, key)}
    )


def prepare_inputs(recipe: Recipe, remote: Remote | None = None) -> dict[str, Any]:
    """Return all that prepared data depends on, for the stage's key. The model's weights are not in it."""
    rows, columns = _identities(recipe.data, remote)
    prompt = {name: text for name, text in asdict(PromptFormat.of(recipe)).items() if text is not None}
    return prompt | {
        "data": rows,
        "columns": columns,
        "settings": keyed_values(
            recipe.data, "data", recipe.data.model_dump(mode="json", exclude=_IN_THE_IDENTITY)
        ),
        "max_images": recipe.generation.max_images,
        "processor": processor_identity(resolve_model(recipe.model).metadata_folder(), recipe),
    }


def processor_identity(folder: Path, recipe: Recipe) -> str:
    digest = hashlib.sha256(f"{recipe.model.context} {recipe.model.split_images}".encode())
    newer = recipe.model.min_pixels, recipe.model.max_pixels, recipe.model.thinking
    if any(it is not None for it in newer):
        digest.update(repr(newer).encode())
    digest.update((recipe.model.reasoning_effort or "").encode())
    for file in metadata_files(folder):
        digest.update(file.name.encode() + file.read_bytes())
    if (version := prompt_version(folder)) > 1:
        digest.update(f"prompt version {version}".encode())
    if cuts_or_pads(folder):  # the first release cut or padded this model's prompts
        digest.update(b"whole prompts")
    return digest.hexdigest()


def data_identity(settings: DataSettings, remote: Remote | None = None) -> str:
    """Hash the sources' contents, weights and set names. Moving a folder does not change the hash."""
    return _identities(settings, remote)[0]


def _identities(settings: DataSettings, remote: Remote | None) -> tuple[str, str]:
    """Hash the rows, and apart from them all of the local sources' columns, which few recipes read."""
    columns = hashlib.sha256()
    sources = [("source", settings.source), *((weight, source) for source, weight in settings.mix.items())]
    sources += settings.held_out.items()
    identities = [(role, _identity(source, settings, remote, columns.update)) for role, source in sources]
    return hashlib.sha256(json.dumps(identities).encode()).hexdigest(), columns.hexdigest()


def _kind(source: str) -> Literal["synthetic", "s3", "hub", "path"]:
    if source == synthetic.SOURCE:
        return "synthetic"
    if source.startswith("s3://"):
        return "s3"
    path = Path(source).expanduser()
    if path.exists():
        return "path"
    if HUB_ID.fullmatch(source) and path.suffix not in TABLE_SUFFIXES and not Path(path.parts[0]).exists():
        return "hub"
    raise UserError(
        f"There is no data at {source}. Give an existing folder or file, s3://bucket/prefix, "
        f"a hub id such as owner/name@revision, or {synthetic.SOURCE}."
    )


def _pin(source: str) -> str:
    kind = _kind(source)
    if kind == "path":
        return str(Path(source).expanduser().absolute())
    return pin(source) if kind == "hub" else source


def _identity(
    source: str, settings: DataSettings, remote: Remote | None, on_columns: Callable[[bytes], None]
) -> str:
    match _kind(source):
        case "synthetic":
            keys = keyed_values(settings.synthetic, "data.synthetic")
            return f"{source} {synthetic.VERSION} {settings.synthetic.model_dump_json(include=set(keys))}"
        case "s3":
            prefix, file = _prefix_and_file(source)
            return f"{_require_remote(remote, source).identity(prefix)} {file}"
        case "hub":
            return pin(source)
        case "path":
            return _content_hash(detect_layout(Path(_pin(source)), settings), on_columns)


def _content_hash(layout: DataLayout, on_columns: Callable[[bytes], None]) -> str:
    """Hash the rows and the images that they name. Other files in the folder do not count."""
    digest = hashlib.sha256()
    previous = None
    for part in layout.parts:
        for row_id, row in part.read():
            if isinstance(row, Drop):
                digest.update(ascii((row_id, row.reason.value)).encode())
                continue
            fields = (row_id, part.split, row.split, row.question, row.answer, row.question_type)
            digest.update(ascii(fields).encode())
            if (
                row.history or row.options or len(set(row.answers)) > 1
            ):  # else the hash is the first release's
                digest.update(as_json((row.history, row.options, row.answers)).encode())
            on_columns(as_json(row.columns).encode())
            if row.images != previous:  # the questions on one image usually follow each other
                hashes = [_image_hash(layout, image) for image in row.images]
            digest.update(ascii(hashes).encode())
            previous = row.images
    return digest.hexdigest()


def _image_hash(layout: DataLayout, image: NamedImage | bytes) -> str:
    if isinstance(image, bytes):
        return hashlib.sha256(image).hexdigest()
    file = attempt(layout.folder.find_image, image)
    if isinstance(file, Drop):
        return file.reason.value
    return "too large" if file.size > layout.folder.limits.image_mib * 2**20 else file.content_hash()


def _prefix_and_file(uri: str) -> tuple[str, str]:
    """Split a table's URI into prefix and name. Its images are beside it, so the prefix is fetched."""
    prefix, _, name = uri.rpartition("/")
    return (prefix, name) if name.lower().endswith(TABLE_SUFFIXES) else (uri, "")


def _require_remote(remote: Remote | None, source: str) -> Remote:
    if remote is None:
        raise UserError(f"{source} needs an object store; pass `remote`, or copy the data to a folder.")
    return remote


def pin(source: str) -> str:
    """Return `owner/name@commit` for the revision that `source` names now, or named when last online."""
    repo, _, revision = source.partition("@")
    with _hub_errors(source):
        return f"{repo}@{hub_client.resolve_commit(repo, revision or None, 'dataset')}"


def download(source: str) -> Path:
    repo, _, commit = pin(source).partition("@")
    with _hub_errors(source):
        return hub_client.download(repo, commit, "dataset")


@contextmanager
def _hub_errors(source: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.RevisionNotFoundError as error:
        raise UserError(
            f"The hub has no revision {source}. Name a branch, tag or commit that it has."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"{source} is neither a path here nor a hub data set that you can access. "
            "Check the spelling; for a private or gated one, set HF_TOKEN."
        ) from error
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise UserError(
            f"{source} is not a path here, and getting it from the hub failed: {error}\n"
            "Check the path and the connection."
        ) from error
