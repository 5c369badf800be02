"""Writes a checkpoint as independent pieces, each a data file that counts only once it has a receipt."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Literal

from pydantic import BaseModel
from torch import Tensor

from omnigrpo.core.checkpoints.checkpoint import SourceTensor
from omnigrpo.core.checkpoints.torch_dist import Index, data_file, write_regions
from omnigrpo.core.families.family import Family
from omnigrpo.core.hub.tensors import NamedTensors, Region, Shape
from omnigrpo.core.results.files import checksums, damaged_files, write_whole
from omnigrpo.core.results.manifest import digest, sealed, unsealed

PIECE_VALUES = 2**31  # 4 GiB in bf16, which takes longer to convert than a worker takes to start


@dataclass(frozen=True)
class Piece:
    number: int
    names: Sequence[str]  # of its hub tensors
    source: str  # the identity of the model that they come from
    folder: Path
    receipts: Path

    @property
    def key(self) -> str:
        return digest([self.source, self.number, self.names])

    @property
    def receipt_file(self) -> Path:
        return self.receipts / f"{self.number}.json"


class Receipt(BaseModel):
    format_version: Literal[1] = 1  # a piece whose receipt has another is converted again
    key: str
    files: dict[str, str]  # SHA-256 by name
    index: Index
    tensors: dict[str, SourceTensor]


def split_names(shapes: Mapping[str, Shape]) -> list[list[str]]:
    """Return the names of each piece's tensors, in order. One that is larger than a piece goes alone."""
    pieces: list[list[str]] = []
    room = 0
    for name, shape in shapes.items():
        if not pieces or prod(shape) > room:
            pieces.append([])
            room = PIECE_VALUES
        pieces[-1].append(name)
        room -= prod(shape)
    return pieces


def write_piece(read: Callable[[Sequence[str]], tuple[Family, NamedTensors]], piece: Piece) -> Receipt:
    """Write the tensors that `read` gives for a piece's names, unless an earlier call's file is intact."""
    if receipt := _valid_receipt(piece):
        return receipt
    listed: dict[str, SourceTensor] = {}
    index = write_regions(_stored_regions(*read(piece.names), listed), piece.folder, piece.number)
    files = checksums(piece.folder, [data_file(piece.number)])
    receipt = Receipt(key=piece.key, files=files, index=index, tensors=listed)
    piece.receipts.mkdir(parents=True, exist_ok=True)
    write_whole(piece.receipt_file, sealed(receipt.model_dump(mode="json")))
    return receipt


def _valid_receipt(piece: Piece) -> Receipt | None:
    try:
        receipt = Receipt.model_validate(unsealed(piece.receipt_file.read_bytes()))
    except (FileNotFoundError, ValueError):
        return None
    return receipt if receipt.key == piece.key and not damaged_files(piece.folder, receipt.files) else None


def _stored_regions(
    family: Family, tensors: NamedTensors, listed: dict[str, SourceTensor]
) -> Iterator[tuple[Region, Tensor]]:
    for name, tensor in tensors:
        family.check_optional_tensor(name, tensor)
        listed[name] = SourceTensor(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        yield from family.locate(name, listed[name].shape).split(tensor)
