import itertools

import numpy as np
import pytest
from scipy import stats

from omnigrpo.core.evaluation.statistics import (
    difference_interval,
    pass_at,
    share_interval,
    sign_flip_p_value,
)


def names(count, repeat=1):
    return [str(number) for number in range(count) for _ in range(repeat)]


@pytest.mark.parametrize("right", [0, 3, 60, 120])
def test_with_one_question_an_image_the_interval_is_wilsons(right):
    wilson = stats.binomtest(right, 120).proportion_ci(method="wilson")
    assert share_interval([1] * right + [0] * (120 - right), names(120)) == pytest.approx(wilson, abs=1e-3)


def test_repeating_each_images_question_adds_no_confidence():
    scores = [1] * 30 + [0] * 20
    assert share_interval(np.repeat(scores, 10), names(50, 10)) == pytest.approx(
        share_interval(scores, names(50))
    )


def test_the_intervals_cover_the_truth_and_the_test_keeps_its_level_when_images_differ_in_difficulty():
    rng, images = np.random.default_rng(0), names(40, 10)
    covered, naive, covered_difference, rejected = [], [], [], []
    for _ in range(300):
        before, after = (rng.random(400) < np.repeat(rng.beta(1.4, 0.6, 40), 10) for _ in range(2))
        changes = after.astype(int) - before
        for hits, (low, high), truth in (
            (covered, share_interval(before, images), 0.7),
            (naive, share_interval(before, names(400)), 0.7),
            (covered_difference, difference_interval(changes, images), 0),
        ):
            hits.append(low <= truth <= high)
        rejected.append(sign_flip_p_value(changes, images) < 0.05)
    assert 0.92 <= np.mean(covered) <= 0.98 and 0.92 <= np.mean(covered_difference) <= 0.98
    assert np.mean(rejected) <= 0.08
    assert np.mean(naive) < 0.8


@pytest.mark.parametrize(("fixed", "broken"), [(12, 3), (3, 12), (5, 5), (1, 0), (900, 800)])
def test_with_one_question_an_image_the_test_is_mcnemars(fixed, broken):
    changes = [1] * fixed + [-1] * broken + [0] * 20
    assert sign_flip_p_value(changes, names(len(changes))) == pytest.approx(
        stats.binomtest(fixed, fixed + broken).pvalue
    )


def test_the_test_equals_trying_every_flip_of_whole_images():
    changes = np.random.default_rng(1).integers(-1, 3, 30)
    totals = changes.reshape(10, 3).sum(axis=1)
    flips = np.array(list(itertools.product((-1, 1), repeat=10))) @ totals
    assert sign_flip_p_value(changes, names(10, 3)) == pytest.approx(np.mean(abs(flips) >= abs(totals.sum())))
    assert sign_flip_p_value([0, 0], names(2)) == 1


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_equals_trying_every_subset(k):
    assert pass_at(k, 2, 6) == pytest.approx(
        np.mean([any(it) for it in itertools.combinations([1, 1, 0, 0, 0, 0], k)])
    )
