"""What the recurrent layers' plain kernels share: a row's branches continue from where their root ends."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from omnigrpo.core.kernels.segments import ROOT, Segments, index_tensor


def causal_conv(x: Tensor, weight: Tensor, segments: Segments) -> Tensor:
    previous = segments.plan(_previous_tokens, x.device)
    output = x * weight[:, -1]
    for tap in reversed(range(weight.shape[1] - 1)):
        x = pad(x, (0, 0, 0, 1)).index_select(0, previous)
        output = output + x * weight[:, tap]
    return output


def _previous_tokens(segments: Segments, device: torch.device) -> Tensor:
    """The token before each one. A root's first token gets the row's length, where a zero is put."""
    previous = torch.arange(-1, segments.total - 1)
    last = [start + length - 1 for start, length in zip(segments.starts, segments.lengths, strict=True)]
    previous[list(segments.starts)] = torch.tensor(
        [segments.total if parent == ROOT else last[parent] for parent in segments.parents]
    )
    return previous.to(device)


def last_tokens(x: Tensor, count: int, roots: Segments) -> Tensor:
    """Return [roots, count, channels], with zeros before a root that is shorter."""
    starts, stops = roots.plan(_bounds, x.device)
    tokens = stops + torch.arange(-count, 0, device=x.device)
    return x[tokens.clamp(min=0)].where((tokens >= starts)[..., None], 0)


def _bounds(segments: Segments, device: torch.device) -> tuple[Tensor, Tensor]:
    starts = index_tensor(segments.starts, device)[:, None]
    return starts, starts + index_tensor(segments.lengths, device)[:, None]


def chunk_table(segments: Segments, size: int) -> tuple[Tensor, list[int], list[int]]:
    """Cut runs into chunks. Return each slot's token, each chunk's predecessor, and each run's last chunk.

    An empty slot has the row's length, where `to_chunks` puts a zero.
    """
    slots: list[int] = []
    predecessors: list[int] = []
    last_chunks: list[int] = []
    for start, length, parent in zip(segments.starts, segments.lengths, segments.parents, strict=True):
        first = len(predecessors)
        slots += [*range(start, start + length), *[segments.total] * (-length % size)]
        last_chunks.append(len(slots) // size - 1)
        predecessors += [ROOT if parent == ROOT else last_chunks[parent], *range(first, last_chunks[-1])]
    return torch.tensor(slots), predecessors, last_chunks


def to_chunks(tensor: Tensor, slots: Tensor, size: int) -> Tensor:
    padded = torch.cat([tensor, torch.zeros_like(tensor[:1])])
    return padded.index_select(0, slots).unflatten(0, (-1, size))
