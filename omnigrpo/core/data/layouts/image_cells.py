"""Turns a table's cells into images: bytes, base64, or the places where a named file may be."""

import base64
import binascii
import os
import posixpath
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from omnigrpo.core.data.layouts.mmpr import mmpr_image
from omnigrpo.core.data.layouts.table_columns import cell, column_for
from omnigrpo.core.data.records import RawRecord
from omnigrpo.core.data.rows import Drop, NamedImage, Reason, listed_in, split_named_in
from omnigrpo.core.recipes.data import ColumnSettings

_NUMBERED = re.compile(r"image_?(\d+)")
# A data URI, or how each format's first bytes look in base64.
_BASE64 = re.compile(r"data:[\w/+.-]*;base64,|(?=(?:/9j/|iVBOR|R0lGOD|UklGR|Qk|SUkq|TU0A)[\w+/=\s-]{40})")
_FILE_NAME = re.compile(r".*\.(?:png|jpe?g|webp|gif|bmp|tiff?|avif|ppm)", re.IGNORECASE)
_MOST_FOLDERS = 64  # that are searched for a file whose folder is not given


def image_columns(record: RawRecord, settings: ColumnSettings) -> list[str]:
    """Return the row's column of images, and then `image_1`, `image_2` and so on."""
    column = column_for("image", record, settings)
    numbered = sorted((int(match[1]), name) for name in record if (match := _NUMBERED.fullmatch(name)))
    if settings.image and column not in (None, "image"):
        numbered = []
    return [*filter(None, [column]), *(name for _, name in numbered)]


def image_values(record: RawRecord, columns: list[str]) -> list[object]:
    values: list[object] = []
    for column in columns:
        value = listed_in(text := cell(record, column))
        if isinstance(value, str) and value.lstrip().startswith('["'):
            raise Drop(Reason.MALFORMED, f"not a JSON list of images: {text}")
        is_a_copy = column in ("image_1", "image1") and values == [value]  # of the column before it
        values += [] if is_a_copy else value if isinstance(value, list) else [value]
    return [value for value in values if value is not None and value != ""]


def is_an_image(value: object) -> bool:
    match value:
        case {"bytes": bytes()}:
            return True
        case [first, *_]:
            return is_an_image(first)
    return isinstance(value, str) and bool(_FILE_NAME.fullmatch(value[:1000]) or _BASE64.match(value))


def without_pixels(value: Any) -> Any:
    """Blank the images inside a cell. A reward finds them in `example.images`."""
    if isinstance(value, dict):
        return {key: without_pixels(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_pixels, value))
    return None if isinstance(value, bytes) or (isinstance(value, str) and _BASE64.match(value)) else value


class ImagePlaces:
    """The folders in which a table's images may be."""

    def __init__(self, folder: Path, table: str) -> None:
        self._folder, self._beside, self._split = folder, posixpath.dirname(table), split_named_in(table)

    def image(self, value: object, is_verl: bool = False) -> NamedImage | bytes:
        match value:
            case bytes(data) | {"bytes": bytes(data)}:
                return data
            case {"bytes": str(inner)} | {"path": str(inner)} | {"url": str(inner)}:
                return self.image(inner, is_verl)
            case {"image": object() as inner} if inner:
                return self.image(inner, is_verl)
            case {"image_url": object() as inner}:
                return self.image(inner, is_verl)
            case str(text) if (start := _BASE64.match(text.strip())) and not _FILE_NAME.fullmatch(text[-8:]):
                return _decoded(text.strip()[start.end() :])
            case str(text):
                return self._named(text.strip().removeprefix("file://"), is_verl)
        raise Drop(Reason.MALFORMED, f"an image must be a path, bytes or base64, not {str(value)[:60]}")

    def _named(self, path: str, is_verl: bool) -> NamedImage:
        paths = [posixpath.join(folder, path) for folder in (self._beside, "", "images")]
        own, others = ([posixpath.join(folder, path) for folder in it] for it in self._subfolders)
        known = mmpr_image(paths[0]).paths if is_verl else ()
        return NamedImage(tuple(dict.fromkeys([*known, *paths, *own])), tuple(others))

    @cached_property
    def _subfolders(self) -> tuple[list[str], list[str]]:
        """List the folders near the table: those of its own split, and those that name no other."""
        found = [it for top in dict.fromkeys((self._beside, "")) for it in self._below(top)]
        found += [below for it in found[:_MOST_FOLDERS] for below in self._below(it)]
        found = list(dict.fromkeys(found))[:_MOST_FOLDERS]
        if not self._split:
            return [], found
        own = [it for it in found if split_named_in(it) == self._split]
        guesses = [it for it in found if not split_named_in(it)]
        return (own, guesses) if len(own) < 2 else ([], own + guesses)

    def _below(self, top: str) -> list[str]:
        _, folders, _ = next(os.walk(self._folder / top), (top, [], []))
        shown = (name for name in sorted(folders) if not name.startswith((".", "__")))
        return [posixpath.join(top, name) for name in shown if not (self._folder / top / name).is_symlink()]


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text.replace("-", "+").replace("_", "/") + "==")
    except (binascii.Error, ValueError) as error:
        raise Drop(Reason.IMAGE_UNREADABLE, f"its base64 is cut short or damaged: {error}") from error
