"""The index of a `torch_dist` folder, read without running anything that its pickle names.

The format gives it no checksum, so no number in it is trusted with an allocation either.
"""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from omnigrpo.core.errors import UserError
from omnigrpo.core.hub.tensors import Box, Shape

INDEX_FILE = ".metadata"


@dataclass(frozen=True)
class Chunk:
    box: Box
    file: str
    start: int
    length: int


@dataclass(frozen=True)
class StoredTensor:
    shape: Shape
    dtype: str
    chunks: list[Chunk]


class _Inert:
    """Stands in for every class and function in the pickle. It keeps what it is given and does nothing."""

    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any, **_: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass

    append = extend


class _InertUnpickler(pickle._Unpickler):
    """The Python one. The C one fills a table as long as any memo number that it meets: up to 64 GiB."""

    # A bytearray is filled to its stated length before it is read, and no index holds one.
    dispatch: ClassVar[dict[int, Callable[[pickle.Unpickler], None]]] = {
        code: load for code, load in pickle._Unpickler.dispatch.items() if code != ord(pickle.BYTEARRAY8)
    }

    def __init__(self, pickled: bytes) -> None:
        super().__init__(io.BytesIO(pickled))  # a file would allocate whatever length it is asked for

    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Inert,), {})


def read_index(folder: Path) -> dict[str, StoredTensor]:
    """The folder's tensors. Pickled objects, such as `_extra_state` entries, are left out."""
    try:
        return _stored_tensors(_InertUnpickler((folder / INDEX_FILE).read_bytes()).load().state)
    except Exception as error:  # a damaged pickle can fail in any way
        raise UserError(
            f"{folder / INDEX_FILE} is not the index of a torch_dist checkpoint ({error!r}). "
            "Copy or save the checkpoint again."
        ) from None


def _stored_tensors(metadata: dict[str, Any]) -> dict[str, StoredTensor]:
    places = {
        (index.state["fqn"], _size(index.state["offset"])): place.state
        for index, place in metadata["storage_data"].items()
        if index.state.get("offset") is not None
    }
    return {
        key: StoredTensor(
            _size(entry.state["size"]),
            entry.state["properties"].state[0].__name__,
            [_chunk(key, chunk.state, places) for chunk in entry.state["chunks"]],
        )
        for key, entry in metadata["state_dict_metadata"].items()
        if type(entry).__name__ == "TensorStorageMetadata"
    }


def _chunk(key: str, chunk: dict[str, Any], places: dict[tuple[str, Shape], Any]) -> Chunk:
    box = Box(_size(chunk["offsets"]), _size(chunk["sizes"]))
    place = places[key, box.offset]
    return Chunk(box, Path(place["relative_path"]).name, place["offset"], place["length"])


def _size(pickled: Any) -> Shape:
    return tuple(pickled.args[0] if isinstance(pickled, _Inert) else pickled)
