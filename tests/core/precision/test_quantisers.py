"""Each quantiser against values worked out from its format's definition."""

import pytest
import torch

from omnigrpo.core.precision.arithmetic import Arithmetic
from omnigrpo.core.precision.cuda.blackwell import BlockScaled, swizzled
from omnigrpo.core.precision.formats import FORMATS
from omnigrpo.core.precision.quantisers import E4M3, E5M2, Quantised, hadamard, to_fp8, to_mxfp8, to_nvfp4
from tests.support.kernels import randn


def blocks(size, *starts):
    """One row of blocks, each of which starts with the given values and goes on with zeros."""
    return torch.tensor([[value for start in starts for value in [*start, *[0.0] * (size - len(start))]]])


def as_bytes(tensor):
    return tensor.view(torch.uint8).flatten().tolist()


def grid(exponent_bits, mantissa_bits, largest):
    """Every magnitude of a float format, in the order of its codes."""
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    values = [
        ((exponent > 0) + mantissa / steps) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(steps)
    ]
    return torch.tensor([value for value in values if value <= largest])


@pytest.mark.parametrize(
    ("quantise", "values"),
    [
        (lambda x: to_fp8(x, E4M3), grid(4, 3, 448)),
        (lambda x: to_fp8(x, E5M2), grid(5, 2, 57344)),
        (to_mxfp8, grid(4, 3, 448)),
        (to_nvfp4, grid(2, 1, 6)),
    ],
    ids=["e4m3", "e5m2", "mxfp8", "nvfp4"],
)
def test_every_value_is_kept_and_others_go_to_the_nearest_with_ties_to_even(quantise, values):
    below, above = values[:-1], values[1:]
    even = torch.where(torch.arange(len(below)) % 2 == 0, below, above)
    given = torch.cat([values, below.lerp(above, 0.49), below.lerp(above, 0.5), below.lerp(above, 0.51)])
    expected = torch.cat([values, below, even, above])
    for factor in (1, -(2.0**-20)):
        x = torch.zeros(len(given), 32)
        x[:, 0], x[:, 1] = given, values[-1]  # the format's largest value pins each block's scale
        assert torch.equal(quantise(x * factor).dequantised()[:, 0], expected * factor)


def test_fp8():
    # 1000 / 448 needs a scale of 4. Then 250 is between 240 and 256, 0.825 is nearest 13/16, 0.001 is
    # nearest the least subnormal, 2⁻⁹, and 0.0009 is under half of that.
    quantised = to_fp8(torch.tensor([[1000, -3.3, 0.004, 0.0036]]), E4M3)
    assert quantised.scale == 4
    assert as_bytes(quantised.values) == [0b0_1111_000, 0b1_0110_101, 0b0_0000_001, 0]
    assert quantised.dequantised().tolist() == [[1024, -3.25, 2**-7, 0]]


@pytest.mark.parametrize(("peak", "scale"), [(448, 1), (448.1, 2), (224, 0.5), (1, 2**-8)])
def test_a_scale_is_the_least_power_of_two_that_fits(peak, scale):
    assert to_fp8(torch.tensor([[-float(peak)]]), E4M3).scale == scale
    assert to_fp8(torch.tensor([[peak * 128.0]]), E5M2).scale == scale


def test_mxfp8():
    # 500 / 448 needs 2¹, 3 / 448 needs 2⁻⁷, and E8M0 stores an exponent plus 127.
    quantised = to_mxfp8(blocks(32, [500, 0.001], [-3, 0.001], []))
    assert as_bytes(quantised.block_scales)[:2] == [128, 120]
    assert torch.equal(quantised.dequantised(), blocks(32, [512, 0], [-3, 2**-10], []))


def test_nvfp4():
    # 84 / (6 x 448) = 2⁻⁵. The blocks' scales are 84 / 6 x 32 = 448, and 1 / 6 x 32, which E4M3 makes 5.5.
    quantised = to_nvfp4(blocks(16, [84, -20, 30, 3], [1, -0.3], []))
    assert quantised.scale == 2**-5
    assert quantised.block_scales.float().tolist() == [[448, 5.5, 0]]
    # 84, -20, 30 and 3 over 14 are nearest to 6, -1.5, 2 and 0, whose codes are 7, 8 + 3, 4 and 0.
    assert as_bytes(quantised.values)[:2] == [0xB7, 0x04]
    step = 5.5 / 32
    assert torch.equal(quantised.dequantised(), blocks(16, [84, -21, 28, 0], [6 * step, -1.5 * step], []))


def test_nvfp4_rounds_gradients_to_either_neighbour_without_bias():
    x = blocks(16, [6, 0.1, -2.3, 4.5]).repeat(20_000, 1)
    rounded = (
        Arithmetic(FORMATS["nvfp4"]).cast(torch.cat([x, x], dim=1), "gradient").dequantised()[: len(x), :4]
    )
    assert [column.unique().tolist() for column in rounded.T] == [[6], [0, 0.5], [-3, -2], [4, 6]]
    torch.testing.assert_close(rounded.mean(dim=0), x[0, :4], atol=0.02, rtol=0)


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_forward_and_backward_see_the_same_weight(name):
    weight, transpose = Arithmetic(FORMATS[name]).cast_both(randn(3, 64, 96), "weight")
    assert torch.equal(weight.dequantised(), transpose.dequantised().mT)


def test_the_hadamard_transform_spreads_an_outlier_and_cancels_in_a_product():
    assert hadamard(blocks(16, [0, 8])).abs().tolist() == [[2] * 16]
    a, b = randn(5, 48), randn(7, 48)
    torch.testing.assert_close(hadamard(a) @ hadamard(b).T, a @ b.T)
    one_token = blocks(128, [24.0]).T
    assert (
        Arithmetic(FORMATS["nvfp4"])
        .cast_transposed(one_token, "input")
        .dequantised()[0, :16]
        .abs()
        .eq(6)
        .all()
    )


@pytest.mark.parametrize("name", FORMATS)
def test_a_token_rounds_alike_beside_any_other(name):
    arithmetic, x = Arithmetic(FORMATS[name]), randn(1, 64).sign() * (1 + torch.arange(64) / 7)
    alone = arithmetic.cast(x, "input").dequantised()[0]
    assert torch.equal(arithmetic.cast(torch.cat([x, 37 * x]), "input").dequantised()[0], alone)


def test_scales_are_laid_out_in_tiles_of_128_by_4():
    scales = torch.randint(1, 120, (200, 6), dtype=torch.uint8)
    row, column = torch.arange(200)[:, None], torch.arange(6)
    tile = row // 128 * 2 + column // 4
    expected = torch.zeros(256 * 8, dtype=torch.uint8)
    expected[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = scales
    assert as_bytes(swizzled(scales.view(E4M3))) == expected.tolist()


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_torchs_shape_checks_accept_blackwells_operands(name):
    """As near to that product as a machine without the GPU can come."""
    from torch._subclasses import FakeTensorMode

    plain = Arithmetic(FORMATS[name])
    operands = plain.cast(randn(300, 1856), "input"), plain.cast(randn(1288, 1856), "weight")
    with FakeTensorMode():
        left, right = (
            Quantised(*(t if t is None else torch.empty(t.shape, dtype=t.dtype) for t in vars(x).values()))
            for x in operands
        )
        product = BlockScaled(FORMATS[name]).multiply(left, right)
        with pytest.raises(RuntimeError, match="scaling"):
            BlockScaled(FORMATS[name]).multiply(
                Quantised(left.values, left.scale, left.block_scales[:9]), right
            )
    assert product.shape == plain.multiply(*operands).shape
