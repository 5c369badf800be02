"""Every family in every layout and precision that suits it, against one process in fp32."""

import pytest

from omnigrpo.core.precision.formats import FORMATS
from tests.support.layouts import alone, assert_same_training, deepened, run, suited_layouts, widest_layout
from tests.support.models import EVERY_FAMILY
from tests.support.precision import assert_exact_but_for_rounding


@pytest.mark.parametrize(("name", "ranks", "parallel"), suited_layouts())
def test_a_layout_trains_as_one_process_does(name, ranks, parallel):
    assert_same_training(run(name, ranks, parallel=parallel, row_tokens=128), alone(name))


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_a_save_of_many_ranks_resumes_on_one(name, tmp_path):
    ranks, parallel = widest_layout(name)
    run(name, ranks, (1, 2), parallel=parallel, recompute=True, save_to=tmp_path)
    assert_same_training(run(name, 1, (3,), resume_from=tmp_path), alone(name), skip=2)


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_a_low_precision_differs_from_fp32_only_by_rounding(name, precision):
    ranks, parallel = widest_layout(name) if precision == "fp8" else (1, {})
    assert_exact_but_for_rounding(deepened(name), ranks, precision=precision, parallel=parallel)
