"""The one linear path, with the bias that no registered family has yet."""

import numpy as np

from tests.support.rank_programs import through_biased_linears
from tests.support.ranks import on_ranks


def test_a_bias_is_added_once_in_training_and_in_decoding():
    draw = np.random.default_rng(0)
    x, *weights = (draw.standard_normal(shape, np.float32) for shape in ((6, 4), (8, 4), 8, (5, 8), 5))
    up, up_bias, down, down_bias = weights
    trained, decoded = zip(*on_ranks(2, through_biased_linears, x, weights), strict=True)
    wanted = (x @ up.T + up_bias) @ down.T + down_bias
    np.testing.assert_allclose(np.concatenate(trained), wanted, atol=1e-5)
    np.testing.assert_allclose(sum(decoded), wanted, atol=1e-5)
