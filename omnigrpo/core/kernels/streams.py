"""Overlaps kernels that are each too small to fill a GPU."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


def on_side_stream(function: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], Tensor]:
    """Start `function(x)` on a second stream. The call that this returns waits for the result."""
    if not x.is_cuda:
        return lambda: function(x)
    main, side = torch.cuda.current_stream(), _side_stream(x.device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        result = function(x)

    def wait(_input: Tensor = x) -> Tensor:  # holds `x`, whose memory the main stream would else reuse
        main.wait_stream(side)
        return result

    return wait


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
