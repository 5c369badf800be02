"""Buckets and parcels, and that vLLM's GPU transfer engines read a metadata as we write it."""

import contextlib
import math
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from omnigrpo.core.hub.tensors import in_buckets
from omnigrpo.core.rollouts.engine import RefitError
from omnigrpo.core.rollouts.engines.vllm.options import import_vllm
from omnigrpo.core.rollouts.weight_sync import BroadcastSender, Rendezvous, pack
from tests.support.models import HYBRID, converted
from tests.support.rank_programs import refit_broadcasts
from tests.support.ranks import on_ranks


def awkward_bucket():
    """Three bf16 values would leave the next fp32 tensor unaligned."""
    draw = torch.Generator().manual_seed(0)
    return [
        ("odd", torch.randn(3, generator=draw).bfloat16()),
        ("strided", torch.randn(5, 7, generator=draw).T),
        ("scalar", torch.tensor(2.5)),
        ("trained", torch.nn.Parameter(torch.randn(4, 1, 4, generator=draw))),
    ]


@pytest.mark.parametrize(("experts_in_a_bucket", "to_a_broadcast"), [(100, 4), (3, 2)])
def test_a_refit_gathers_each_ranks_four_experts_by_the_bucket(experts_in_a_bucket, to_a_broadcast):
    expert = next(it for it in converted(HYBRID).tensors if it.lora_target == "experts")
    size = experts_in_a_bucket * 4 * math.prod(expert.shape)
    for broadcasts, tensors, is_right in on_ranks(
        2, refit_broadcasts, converted(HYBRID).folder, size, parallel={"ep": 2}
    ):
        assert is_right and broadcasts * to_a_broadcast == tensors


def assert_arrived(metadata, received):
    metadata.check(received)
    torch.testing.assert_close(dict(received), dict(awkward_bucket()), rtol=0, atol=0)


def test_a_bucket_passes_its_bound_only_for_a_tensor_that_travels_alone():
    tensors = [(str(n), torch.zeros(size, dtype=torch.uint8)) for n, size in enumerate([4, 6, 1, 25, 9, 2])]
    assert [[len(t) for _, t in bucket] for bucket in in_buckets(tensors, 10)] == [
        [4, 6],
        [1],
        [25],
        [9],
        [2],
    ]


def test_a_flipped_bit_or_a_missing_tensor_fails_the_refit():
    metadata, data = pack(awkward_bucket())
    assert_arrived(metadata, metadata.unpack(data))
    with pytest.raises(RefitError, match=r"1 tensors .*: strided"):
        metadata.check(metadata.unpack(data)[1:])
    data[-1] ^= 1
    with pytest.raises(RefitError, match=r"1 tensors .*: odd"):
        metadata.check(metadata.unpack(data))


@pytest.fixture
def transfer(monkeypatch):
    """Our adapter on vLLM's real engines, with CUDA's streams and device queries taken out."""
    import_vllm()
    from vllm.distributed.weight_transfer import packed_tensor

    from omnigrpo.core.rollouts.engines.vllm import transfer

    stream = SimpleNamespace(synchronize=lambda: None)
    monkeypatch.setattr(packed_tensor, "_get_streams", lambda _, count: [stream] * count)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "set_stream", lambda _: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="ours"))
    monkeypatch.setattr(transfer, "compute_device", lambda: torch.device("cpu"))
    return transfer


def vllm_config(rank):
    parallel = SimpleNamespace(rank=rank, world_size=2, data_parallel_index=0)
    return SimpleNamespace(parallel_config=parallel, model_config=None)


def test_vllms_ipc_engine_copies_a_parcel_out_of_the_lent_memory(transfer, monkeypatch):
    metadata, data = pack(awkward_bucket())
    monkeypatch.setattr("torch.multiprocessing.reductions.rebuild_cuda_tensor", lambda *_: data)
    received = transfer.ipc_receiver(vllm_config(0))(replace(metadata, ipc_handle={"ours": tuple(range(15))}))
    data.zero_()
    assert_arrived(metadata, received)


class StoreCommunicator:
    """In NCCL's place. It sends through the store of vLLM's real rendezvous."""

    disabled = False

    def __init__(self, group, device):
        self.group = group

    def broadcast(self, tensor, src, stream=None):
        sent = self.group.broadcast_obj(tensor.numpy(), src)
        tensor.copy_(torch.from_numpy(sent))


def test_vllms_nccl_engine_meets_the_trainer_and_takes_each_parcel_in_one_broadcast(transfer, monkeypatch):
    monkeypatch.setattr(transfer, "PyNcclCommunicator", StoreCommunicator)
    monkeypatch.setattr("vllm.distributed.device_communicators.pynccl.PyNcclCommunicator", StoreCommunicator)
    listener = socket.create_server(("127.0.0.1", 0))
    meetings = [Rendezvous(listener.getsockname(), rank, 5) for rank in range(5)]
    with ThreadPoolExecutor(4) as threads:  # two replicas of two ranks
        joining = [
            threads.submit(transfer.nccl_receiver, vllm_config(n % 2), meetings[n + 1]) for n in range(4)
        ]
        sender = BroadcastSender(transfer.nccl_broadcast(meetings[0], listener))
    for _ in range(2):
        metadata = sender.pack(awkward_bucket())
        sender.send()
        for joined in joining:
            assert_arrived(metadata, joined.result()(metadata))
