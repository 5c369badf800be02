"""Sends a refit's weights from the trainer's processes to an engine's, in checksummed buckets."""

import math
import socket
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from omnigrpo.core.devices import compute_device
from omnigrpo.core.hub.tensors import Bucket
from omnigrpo.core.rollouts.engine import RefitError

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# This can be long, as whoever started the processes notices a dead one at once.
TIMEOUT = timedelta(minutes=30)

type Address = tuple[str, int]
type Transport = Literal["ipc", "nccl", "torch"]  # vLLM's two, and torch.distributed
type Receiver = Callable[[BucketMetadata], Bucket]


@dataclass(frozen=True)
class BucketMetadata:
    """What a receiver needs to know of a bucket before its bytes arrive."""

    names: list[str]
    dtypes: list[torch.dtype]
    shapes: list[list[int]]
    checksums: list[int]
    ipc_handle: dict[str, tuple[Any, ...]] | None = None  # by the GPU's UUID

    @property
    def sizes(self) -> list[int]:
        return [
            math.prod(shape) * kind.itemsize for shape, kind in zip(self.shapes, self.dtypes, strict=True)
        ]

    def unpack(self, data: Tensor) -> Bucket:
        chunks = zip(self.names, data.split(self.sizes), self.dtypes, self.shapes, strict=True)
        return [(name, chunk.view(dtype).view(shape)) for name, chunk, dtype, shape in chunks]

    def check(self, received: Bucket) -> None:
        """Compare checksums. A transport that moves nothing, or is late, leaves stale memory in silence."""
        found = dict(zip((name for name, _ in received), _checksums(received), strict=True))
        sent = zip(self.names, self.checksums, strict=True)
        if wrong := [name for name, checksum in sent if found.get(name) != checksum]:
            raise RefitError(
                f"{len(wrong)} tensors of a refit did not arrive as sent: {', '.join(wrong[:8])}. "
                "Run `omnigrpo doctor` to test the links between the processes."
            )


def pack(bucket: Bucket) -> tuple[BucketMetadata, Tensor]:
    """Lay the tensors end to end, as vLLM's transfers expect. The widest types lead, so all are aligned."""
    ordered = sorted(bucket, key=lambda named: -named[1].itemsize)
    tensors = [tensor.detach() for _, tensor in ordered]
    metadata = BucketMetadata(
        [name for name, _ in ordered],
        [tensor.dtype for tensor in tensors],
        [list(tensor.shape) for tensor in tensors],
        _checksums(ordered),
    )
    return metadata, torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in tensors])


def _checksums(bucket: Sequence[tuple[str, Tensor]]) -> list[int]:
    """Sum each tensor's bits, wrapping in their own width: a wider sum would first copy the tensor."""
    words = [tensor.detach().view(_INTEGERS[tensor.itemsize]) for _, tensor in bucket]
    return torch.stack([word.sum(dtype=word.dtype).long() for word in words]).tolist() if words else []


@dataclass(frozen=True)
class Rendezvous:
    """Tells one process how to join a group, whose rank 0 listens at `address`."""

    address: Address
    rank: int
    size: int

    def store(self, listener: socket.socket | None = None) -> dist.Store:
        """Open the group's store. Rank 0 brings a bound socket: torch's would listen on every interface."""
        descriptor = listener.detach() if listener else None
        return dist.TCPStore(*self.address, self.size, self.rank == 0, TIMEOUT, master_listen_fd=descriptor)

    def process_group(self, listener: socket.socket | None = None) -> Any:
        """Join a group apart from the torch.distributed world that each process may already have."""
        # The stubs lack the timeout.
        backend: Any = dist.ProcessGroupNCCL if torch.cuda.is_available() else dist.ProcessGroupGloo
        return backend(self.store(listener), self.rank, self.size, TIMEOUT)


class SharedMemorySender:
    """Lends each bucket to the engine's process on the same GPU, by a CUDA IPC handle."""

    def __init__(self) -> None:
        self._lent: deque[Tensor] = deque(maxlen=2)  # one is being read while the next is packed

    def pack(self, bucket: Bucket) -> BucketMetadata:
        metadata, data = pack(bucket)
        self._lent.append(data)
        torch.cuda.current_stream().synchronize()
        gpu = str(torch.cuda.get_device_properties(data.device).uuid)
        return replace(metadata, ipc_handle={gpu: reduce_tensor(data)[1]})

    def send(self) -> None:
        """Do nothing: the IPC handle from `pack` already gives the engine the data."""

    def finish(self) -> None:
        self._lent.clear()
        torch.cuda.ipc_collect()


class BroadcastSender:
    """Sends each bucket once, to every process of every replica."""

    def __init__(self, broadcast: Callable[[Tensor], None]) -> None:
        self._broadcast = broadcast
        self._packed: list[Tensor] = []

    def pack(self, bucket: Bucket) -> BucketMetadata:
        metadata, data = pack(bucket)
        self._packed.append(data)
        return metadata

    def send(self) -> None:
        self._broadcast(self._packed.pop())

    def finish(self) -> None:
        """Do nothing: each bucket was freed once it had been sent."""


def torch_broadcast(
    rendezvous: Rendezvous, listener: socket.socket | None = None
) -> Callable[[Tensor], None]:
    """Return a function that broadcasts from the rendezvous's rank 0."""
    on_gpus, group = torch.cuda.is_available(), rendezvous.process_group(listener)

    def broadcast(data: Tensor) -> None:
        group.broadcast(data, 0).wait()
        if on_gpus:  # before the trainer's own communicators gather the next bucket
            torch.cuda.current_stream().synchronize()

    return broadcast


def torch_receiver(rendezvous: Rendezvous) -> Receiver:
    broadcast = torch_broadcast(rendezvous)

    def receive(metadata: BucketMetadata) -> Bucket:
        data = torch.empty(sum(metadata.sizes), dtype=torch.uint8, device=compute_device())
        broadcast(data)
        return metadata.unpack(data)

    return receive
