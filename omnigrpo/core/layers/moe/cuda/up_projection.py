"""The experts' up projection on Hopper, with the activation inside it.

Rows are sorted by expert. A program takes a tile of one expert's rows, and reads each from its token.
The backward pass has no such kernel: with the activation's gradient inside, it was slower than two.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from omnigrpo.core.kernels import Activation
from omnigrpo.core.kernels.cuda.activations import GATING, activated, as_trained
from omnigrpo.core.layers.moe.cuda.adapters import expert_tile
from omnigrpo.core.layers.moe.cuda.weight_gradient import last_tile_size

TILE = {"BM": 128, "BN": 256, "BK": 64, "num_warps": 8, "num_stages": 4}


def up_and_activate(
    x: Tensor,
    tokens: Tensor,
    up: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    ends: Tensor,
    activation: Activation,
) -> tuple[Tensor, Tensor]:
    """Return the up projection of `x[tokens]`, and its activation times each row's weight."""
    parts = 2 if GATING[activation] else 1
    tile = TILE | {"BN": TILE["BN"] // parts}
    hidden, active = x.new_empty(len(tokens), up.shape[1]), x.new_empty(len(tokens), up.shape[1] // parts)
    (rows, width), experts = active.shape, len(ends)
    programs = (triton.cdiv(rows, tile["BM"]) + experts) * triton.cdiv(width, tile["BN"])
    sizes = experts, triton.next_power_of_2(experts), width, x.shape[1], GATING[activation]
    columns = tile["BN"], last_tile_size(width, tile["BN"])
    by_tile = (TensorDescriptor.from_tensor(up.flatten(0, 1), [it, tile["BK"]]) for it in columns)
    _up[(programs,)](x.contiguous(), tokens, *by_tile, bias, weights, hidden, active, ends, *sizes, **tile)
    return hidden, active


@triton.jit
def _up(
    x: tensor, tokens: tensor, up: tensor, last_up: tensor, bias: tensor, weights: tensor, hidden: tensor,
    active: tensor, ends: tensor, E: constexpr, BE: constexpr, N: constexpr, K: constexpr, GATED: constexpr,
    BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """`last_up` gives the same weights as `up`, in tiles that may be narrower."""
    expert, m, is_row = expert_tile(ends, tl.program_id(0) // tl.cdiv(N, BN), E, BE, BM)
    if expert >= E:
        return
    column = tl.program_id(0) % tl.cdiv(N, BN) * BN
    x += tl.load(tokens + m, is_row, 0)[:, None] * K
    if last_up.block_shape[0] < BN and column + BN > N:
        _up_tile(x, last_up, bias, weights, hidden, active, expert, m, is_row, column, N, K, GATED, BM, BK)
    else:
        _up_tile(x, up, bias, weights, hidden, active, expert, m, is_row, column, N, K, GATED, BM, BK)


@triton.jit
def _up_tile(
    x: tensor, up: tensor, bias: tensor, weights: tensor, hidden: tensor, active: tensor,
    expert: tensor, m: tensor, is_row: tensor, column: tensor,
    N: constexpr, K: constexpr, GATED: constexpr, BM: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    WIDE: constexpr = 2 * N if GATED else N
    BN: constexpr = up.block_shape[0]
    k = tl.arange(0, BK)[None, :]
    x += k
    first, second = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for done in range(0, K, BK):
        left = tl.load(x + done, k < K - done, 0.0)
        first = tl.dot(left, up.load([expert * WIDE + column, done]).T, first)
        if GATED:
            second = tl.dot(left, up.load([expert * WIDE + N + column, done]).T, second)
    weight = tl.load(weights + m, is_row)[:, None]
    m, is_row, n = m[:, None], is_row[:, None], column + tl.arange(0, BN)[None, :]
    first, is_inside = as_trained(first, bias, expert * WIDE + n, n < N, hidden), is_row & (n < N)
    tl.store(hidden + m * WIDE + n, first, is_inside)
    if GATED:
        second = as_trained(second, bias, expert * WIDE + N + n, n < N, hidden)
        tl.store(hidden + m * WIDE + N + n, second, is_inside)
    tl.store(active + m * N + n, activated(first, second, GATED) * weight, is_inside)
