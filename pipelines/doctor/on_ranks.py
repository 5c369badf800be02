"""Holds the functions that the doctor runs inside the trainer's and the engine's actors."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from omnigrpo.core.devices import compute_device
from omnigrpo.core.model.rows import Row

VALUES = 2**16  # for each peer: past the size at which NCCL leaves its path for small messages


def wrong_collectives() -> list[str]:
    """Return the collectives that gave this rank a wrong result, in any group that training uses."""
    return [
        f"{collective} over {name}"
        for name, group in _groups().items()
        for collective, found, expected in _collectives(group)
        if not torch.equal(found, expected)
    ]


def group_ranks() -> dict[str, tuple[int, ...]]:
    """Return the ranks of each group that this rank trains in."""
    return {name: tuple(dist.get_process_group_ranks(group)) for name, group in _groups().items()}


def _groups() -> dict[str, Any]:
    from megatron.core import parallel_state

    return {
        "all ranks": dist.group.WORLD,
        "tp": parallel_state.get_tensor_model_parallel_group(),
        "cp": parallel_state.get_context_parallel_group(),
        "ep": parallel_state.get_expert_model_parallel_group(),
        "pp": parallel_state.get_pipeline_model_parallel_group(),
        "dp": parallel_state.get_data_parallel_group(with_context_parallel=True),
    }


def _collectives(group: Any) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    rank, size = group.rank(), group.size()
    peers = torch.arange(size, device=compute_device(), dtype=torch.float32).repeat_interleave(VALUES)
    sent = rank * size + peers  # each rank has a number of its own for each peer
    dist.all_reduce(summed := sent.clone(), group=group)
    yield "all-reduce", summed, size * sum(range(size)) + size * peers
    dist.all_gather_into_tensor(gathered := torch.empty_like(sent), sent[:VALUES], group=group)
    yield "all-gather", gathered, size * peers
    dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
    yield "all-to-all", received, size * peers + rank


def logprobs(actor: Any, rows: Sequence[Row]) -> list[list[float]] | None:
    """Return each row's logprobs on the last pipeline stage, and None on the others."""
    found = actor.trainer.logprobs(rows)
    return None if found[0] is None else [own.tolist() for own in found]


def checksums(actor: Any) -> dict[str, list[float]]:
    trainer = actor.trainer
    parts = {"weights": trainer.policy.parameters(), "optimizer state": trainer.optimizer.state_tensors()}
    return {
        name: [float(t.detach().double().abs().sum()) for t in tensors] for name, tensors in parts.items()
    }


def free_share() -> float:
    """Return the fraction of this actor's GPU memory that is free."""
    free, total = torch.cuda.mem_get_info()
    return free / total
