"""Simulated nights through the real comparison and decision. `pytest -s` prints the figures."""

import numpy as np
import pytest

from omnigrpo.core.promotion.decision import regression
from omnigrpo.core.recipes.release import GateSettings
from tests.support.scores import decided, rewarded, scored

RATE = GateSettings().false_promotion_rate
IMAGES, QUESTIONS = 60, 5


class HeldOut:
    """Images differ in difficulty. Each model has luck with each image, which all of its questions share."""

    def __init__(self, rng, images=IMAGES, questions=QUESTIONS, luck=1.0):
        self.rng, self.questions, self.luck = rng, questions, luck
        self.ease = np.repeat(rng.normal(0.5, 2, images), questions) + rng.normal(0, 1, images * questions)

    def rights(self):
        shared = np.repeat(self.rng.normal(0, self.luck, len(self.ease) // self.questions), self.questions)
        return self.ease + shared + self.rng.normal(0, 0.3, len(self.ease)) > 0

    def rights_with_gain(self, gain):
        """Some images are now answered wholly right: as many as give that gain on average."""
        rights = self.rights()
        mastered = self.rng.random(len(rights) // self.questions) < gain / (1 - rights.mean())
        return rights | np.repeat(mastered, self.questions)


def gate(champion, candidate, per_image=QUESTIONS):
    return decided((scored(champion, per_image), scored(candidate, per_image)))


def test_equal_models_are_promoted_within_the_stated_rate_only_because_images_count_once():
    rng, promoted, by_rows = np.random.default_rng(0), [], []
    for night in range(1000):
        rows = HeldOut(rng)
        champion, candidate = rows.rights(), rows.rights()
        promoted.append(gate(champion, candidate).promoted)
        if night < 200:
            by_rows.append(gate(champion, candidate, per_image=1).promoted)
    print(f"\n{sum(promoted)} of 1000 promoted; {sum(by_rows)} of 200 if rows were taken as independent")
    assert 0 < np.mean(promoted) <= RATE
    assert np.mean(by_rows) > 2 * RATE


def test_the_rate_holds_when_each_champion_meets_the_next_candidates_on_the_same_rows():
    rng, promotions = np.random.default_rng(1), 0
    for _ in range(20):
        rows = HeldOut(rng)
        champion = rows.rights()
        for _ in range(50):
            if gate(champion, candidate := rows.rights()).promoted:
                champion, promotions = candidate, promotions + 1
    print(f"\n{promotions} promotions in 20 sequences of 50 nights")
    assert 0 < promotions <= RATE * 1000


@pytest.mark.parametrize(("images", "questions", "luck"), [(100, 5, 1.0), (300, 1, 1.0), (300, 1, 0.1)])
def test_the_smallest_detectable_gain_is_promoted_about_four_times_in_five(images, questions, luck):
    rng, passed, gains = np.random.default_rng(2), [], []
    for _ in range(200):
        rows = HeldOut(rng, images, questions, luck)
        gains.append(gate(rows.rights(), rows.rights(), questions).smallest_detectable_gain)
        passed.append(gate(rows.rights(), rows.rights_with_gain(gains[-1]), questions).promoted)
    print(
        f"\n{images} x {questions}: a gain of {np.mean(gains):.1%} passes {np.mean(passed):.0%} of the time"
    )
    assert 0.72 <= np.mean(passed) <= 0.92


def logistic(values):
    return 1 / (1 + np.exp(-values))


def overlaps(rows):
    """Scores in [0, 1] as IoU gives them: a miss is 0, and a hit varies."""
    return rows.rights() * logistic(rows.ease + rows.rng.normal(0, 1, len(rows.ease)))


def pair_of_overlaps(rows):
    return overlaps(rows), overlaps(rows)


def pair_with_long_tails(rows):
    return tuple(-np.exp(rows.rng.normal(0, 1.5, len(rows.ease))) * (1 + ~rows.rights()) for _ in range(2))


def pair_with_rare_losses(rows):
    """The means are equal, but the candidate is a little better on nine images and far worse on the tenth."""
    champion, loses = overlaps(rows), np.repeat(rows.rng.random(IMAGES) < 0.1, QUESTIONS)
    return champion, champion + np.where(loses, -0.27, 0.03) + rows.rng.normal(0, 0.05, len(champion))


def continuous_gate(champion, candidate):
    return decided((rewarded(champion, QUESTIONS), rewarded(candidate, QUESTIONS)))


@pytest.mark.parametrize("pair", [pair_of_overlaps, pair_with_long_tails, pair_with_rare_losses])
def test_the_rate_holds_for_continuous_scores(pair):
    rng = np.random.default_rng(3)
    promoted = sum(continuous_gate(*pair(HeldOut(rng))).promoted for _ in range(1000))
    print(f"\n{pair.__name__}: {promoted} of 1000 promoted")
    assert 0 < promoted <= RATE * 1000


def test_the_smallest_detectable_gain_of_a_continuous_score_is_promoted_about_four_times_in_five():
    rng, passed, gains = np.random.default_rng(4), [], []
    for _ in range(200):
        gains.append(continuous_gate(*pair_of_overlaps(rows := HeldOut(rng))).smallest_detectable_gain)
        passed.append(continuous_gate(overlaps(rows), overlaps(rows) + gains[-1]).promoted)
    print(f"\na gain of {np.mean(gains):.3f} passes {np.mean(passed):.0%} of the time")
    assert 0.7 <= np.mean(passed) <= 0.9


def test_the_interval_of_a_continuous_score_holds_its_true_mean():
    rng = np.random.default_rng(5)
    truth = overlaps(HeldOut(rng, images=100_000)).mean()
    intervals = [rewarded(overlaps(HeldOut(rng)), QUESTIONS).interval for _ in range(400)]
    assert 0.92 <= np.mean([low <= truth <= high for low, high in intervals]) <= 0.98


def test_a_score_that_moves_without_any_answer_being_right_is_seen_by_the_gate_and_the_monitor():
    low, high = np.zeros(40), np.random.default_rng(6).uniform(0.1, 0.22, 40)
    decision = decided((rewarded(low), rewarded(high)))
    assert decision.promoted and f"+{high.mean():.3f} in reward on 40 rows" in decision.reasons[0]
    assert regression(rewarded(low), rewarded(high), RATE) is None
    assert "on the same rows" in regression(rewarded(high), rewarded(low), RATE)
    assert "have changed since" in regression(rewarded(high), rewarded(low[:30]), RATE)
