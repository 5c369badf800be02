"""Simulated nights through the real comparison and decision. `pytest -s` prints the figures."""

import numpy as np
import pytest

from omnigrpo.core.recipes.release import GateSettings
from tests.support.scores import decided, scored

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
