"""Uses vLLM's IPC and NCCL weight-transfer engines as transports for a refit.

They only move the bytes. Their `start_weight_update` and `finish_weight_update` are not called: those
run the layerwise reload, which leaves Omni's projector stale and needs the frozen tensors sent too.
"""

import socket
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config.weight_transfer import WeightTransferConfig
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

from omnigrpo.core.devices import compute_device
from omnigrpo.core.hub.tensors import Bucket
from omnigrpo.core.rollouts.weight_sync import BucketMetadata, Receiver, Rendezvous


class _Inbox:
    """Stands in for the model that the engines load into, so that what they receive can be checked first."""

    def __init__(self, backend: str, config: Any, **init_info: Any) -> None:
        self._tensors: Bucket = []
        settings = WeightTransferConfig(backend=backend)
        self.engine = WeightTransferEngineFactory.create_engine(settings, config, compute_device(), self)
        self.engine.init_transfer_engine(self.engine.parse_init_info({"packed": True, **init_info}))

    def load_weights(self, tensors: Bucket) -> None:
        self._tensors += tensors

    def receive(self, metadata: BucketMetadata, **update_info: Any) -> Bucket:
        dtype_names = [str(dtype).removeprefix("torch.") for dtype in metadata.dtypes]
        described = {"names": metadata.names, "dtype_names": dtype_names, "shapes": metadata.shapes}
        self.engine.update_weights(described | update_info)  # returns once the GPU has them
        received, self._tensors = self._tensors, []
        return received


def ipc_receiver(config: Any) -> Receiver:
    inbox = _Inbox("ipc", config)

    def receive(metadata: BucketMetadata) -> Bucket:
        copies = inbox.receive(metadata, ipc_handles=metadata.ipc_handle, tensor_sizes=metadata.sizes)
        inbox.engine.shutdown()  # only closes the handle, so that the trainer can free the memory
        return copies

    return receive


def nccl_receiver(config: Any, rendezvous: Rendezvous) -> Receiver:
    return _Inbox(
        "nccl",
        config,
        master_address=rendezvous.address[0],
        master_port=rendezvous.address[1],
        world_size=rendezvous.size,
        rank_offset=rendezvous.rank - config.parallel_config.rank,  # vLLM adds its own rank back
        packed_buffer_size_bytes=sys.maxsize,  # a bucket is one broadcast, and is bounded already
    ).receive


def nccl_broadcast(rendezvous: Rendezvous, listener: socket.socket) -> Callable[[Tensor], None]:
    """Open the trainer's end of the group that `nccl_receiver` joins."""
    # Unless it has seen a stream being set, vLLM would move this thread to a new one for good.
    torch.cuda.set_stream(torch.cuda.current_stream())
    group = StatelessProcessGroup.create(*rendezvous.address, 0, rendezvous.size, listen_socket=listener)
    communicator = PyNcclCommunicator(group, compute_device())
    if communicator.disabled:  # its broadcast would do nothing, in silence
        raise RuntimeError("vLLM cannot use NCCL. Unset VLLM_DISABLE_PYNCCL, or set VLLM_NCCL_SO_PATH.")

    def broadcast(data: Tensor) -> None:
        stream = torch.cuda.current_stream()
        communicator.broadcast(data, src=0, stream=stream)
        stream.synchronize()  # before the trainer's own communicators gather the next bucket

    return broadcast
