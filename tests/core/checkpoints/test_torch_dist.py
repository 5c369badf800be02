"""An index has no checksum, so its numbers must not decide how much memory is taken."""

import contextlib
import itertools
import os
import pickle
import struct
import tracemalloc
from collections import deque
from dataclasses import replace

import pytest
import torch

from omnigrpo.core.checkpoints.torch_dist import TorchDistReader, write_index, write_regions
from omnigrpo.core.checkpoints.torch_dist_index import _InertUnpickler
from omnigrpo.core.errors import UserError
from omnigrpo.core.hub.tensors import whole_region


def test_a_large_memo_number_takes_no_memory():
    pickled = pickle.NONE + pickle.LONG_BINPUT + struct.pack("<I", 2**20) + pickle.STOP  # 16 MiB in C
    tracemalloc.start()
    try:
        assert _InertUnpickler(pickled).load() is None
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_bytearray_is_never_made():
    with pytest.raises(KeyError):
        _InertUnpickler(pickle.dumps(bytearray(1), protocol=5)).load()


@pytest.mark.parametrize("items", [[1], [1, 2]], ids=["append", "extend"])
def test_a_foreign_container_is_passed_over(items):
    assert type(_InertUnpickler(pickle.dumps(deque(items))).load()).__name__ == "deque"


@pytest.mark.parametrize("length", [-1, 2**20])
def test_a_chunk_must_lie_within_its_file(length, tmp_path):
    region = whole_region("weight", (4,))
    write_index([write_regions([(region, torch.ones(4))], tmp_path)], tmp_path)
    reader = TorchDistReader(tmp_path)
    assert torch.equal(reader.read(region), torch.ones(4))
    chunks = reader.index["weight"].chunks
    chunks[0] = replace(chunks[0], length=length)
    with pytest.raises(UserError, match="does not hold a chunk"):
        reader.read(region)


def test_any_flipped_bit_of_a_chunk_is_refused_or_changes_nothing(tmp_path):
    region, values = whole_region("weight", (4,)), torch.tensor([1.5, -2.0, 3.25, 4.0])
    write_index([write_regions([(region, values)], tmp_path)], tmp_path)
    reader, file = TorchDistReader(tmp_path), tmp_path / "__0_0.distcp"
    intact = file.read_bytes()
    with file.open("r+b", buffering=0) as stream:
        for place, bit in itertools.product(range(len(intact)), range(8)):
            os.pwrite(stream.fileno(), bytes([intact[place] ^ 1 << bit]), place)
            with contextlib.suppress(UserError):
                assert torch.equal(reader.read(region), values), (place, bit)
            os.pwrite(stream.fileno(), intact[place : place + 1], place)
