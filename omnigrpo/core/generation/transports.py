"""How a refit's bytes go from the trainer's processes to an engine's."""

import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from omnigrpo.core.devices import compute_device
from omnigrpo.core.generation.buckets import Bucket
from omnigrpo.core.generation.parcels import Parcel, pack

# Generous: whoever started the processes notices a dead one at once.
TIMEOUT = timedelta(minutes=30)

type Address = tuple[str, int]
type Transport = Literal["ipc", "nccl", "torch"]  # vLLM's two, and torch.distributed
type Receiver = Callable[[Parcel], Bucket]


@dataclass(frozen=True)
class Meeting:
    """One process's invitation to a group, whose rank 0 listens at `address`."""

    address: Address
    rank: int
    size: int

    def store(self, listener: socket.socket | None = None) -> dist.Store:
        """Rank 0 brings a bound socket, since torch's own would listen on every interface."""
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

    def pack(self, bucket: Bucket) -> Parcel:
        parcel, data = pack(bucket)
        self._lent.append(data)
        torch.cuda.current_stream().synchronize()
        gpu = str(torch.cuda.get_device_properties(data.device).uuid)
        return replace(parcel, ipc_handle={gpu: reduce_tensor(data)[1]})

    def send(self) -> None:
        """The handle was all."""

    def finish(self) -> None:
        self._lent.clear()
        torch.cuda.ipc_collect()


class BroadcastSender:
    """Sends each bucket once, to every process of every replica."""

    def __init__(self, broadcast: Callable[[Tensor], None]) -> None:
        self._broadcast = broadcast
        self._packed: list[Tensor] = []

    def pack(self, bucket: Bucket) -> Parcel:
        parcel, data = pack(bucket)
        self._packed.append(data)
        return parcel

    def send(self) -> None:
        self._broadcast(self._packed.pop())

    def finish(self) -> None:
        """Nothing outlives its broadcast."""


def torch_broadcast(meeting: Meeting, listener: socket.socket | None = None) -> Callable[[Tensor], None]:
    """Return a function that broadcasts from the meeting's rank 0."""
    on_gpus, group = torch.cuda.is_available(), meeting.process_group(listener)

    def broadcast(data: Tensor) -> None:
        group.broadcast(data, 0).wait()
        if on_gpus:  # before the trainer's own communicators gather the next bucket
            torch.cuda.current_stream().synchronize()

    return broadcast


def torch_receiver(meeting: Meeting) -> Receiver:
    broadcast = torch_broadcast(meeting)

    def receive(parcel: Parcel) -> Bucket:
        data = torch.empty(sum(parcel.sizes), dtype=torch.uint8, device=compute_device())
        broadcast(data)
        return parcel.unpack(data)

    return receive
