from dataclasses import replace

import pytest

from omnigrpo.core.evaluation.compare import compare
from omnigrpo.core.evaluation.result import Evaluation, Response, SetResult
from omnigrpo.core.promotion.decision import passes_where_graded, regression
from omnigrpo.core.recipes.release import GateSettings
from omnigrpo.core.rewards.grader import Grade
from tests.support.scores import changed, decided, scored

BETTER = changed(30, 5)


@pytest.mark.parametrize(
    ("fixed", "broken", "promoted", "reason"),
    [
        (30, 5, True, "It beats version 1 on val: +12.5 points"),
        (6, 0, True, "It beats"),  # one chance in 64
        (5, 0, False, "not shown to beat"),  # one in 32
        (20, 15, False, "not shown to beat"),
        (0, 0, False, "not shown to beat"),
        (5, 30, False, "It is worse than version 1"),
    ],
)
def test_only_a_gain_that_chance_would_not_give_is_promoted(fixed, broken, promoted, reason):
    decision = decided(changed(fixed, broken))
    assert decision.promoted == promoted
    assert reason in decision.reasons[0]


def test_the_recipe_sets_the_rate():
    assert decided(changed(5, 0), {"false_promotion_rate": 0.05}).promoted


def test_thirty_questions_on_three_images_are_three_pieces_of_evidence():
    assert not decided(changed(30, 0, per_image=10)).promoted


@pytest.mark.parametrize(
    ("guard", "promoted"),
    [
        (changed(10, 14), True),
        (changed(0, 8, rows=2000), False),  # slight, but no accident
        (changed(0, 3, rows=30), False),  # too few rows to tell, and ten points
        (changed(1, 3, rows=40), True),  # the limit itself
    ],
)
def test_a_loss_on_a_guard_set_stops_a_better_model(guard, promoted):
    decision = decided(BETTER, text=changed(9, 9), charts=guard)
    assert decision.promoted == promoted
    assert any("regresses on the guard set charts" in it for it in decision.reasons) != promoted


def test_a_gain_on_a_guard_set_earns_nothing():
    assert not decided(changed(9, 9), charts=BETTER).promoted


def with_failures(pair, rows):
    """A reward crashed on these rows of the opponent's."""
    before, after = pair
    failed = (Response("", 1, False, Grade(0.0, False, True, failed=True)),)
    return SetResult([replace(it, responses=failed) if it.index in rows else it for it in before.rows]), after


@pytest.mark.parametrize(
    ("sets", "passes"),
    [
        ({"val": BETTER}, True),
        ({"val": with_failures(BETTER, range(190, 200))}, True),
        ({"val": with_failures(changed(5, 5), range(150, 200))}, False),
        ({"val": with_failures(changed(5, 30), range(200))}, False),
        ({"val": BETTER, "guard": with_failures(changed(0, 20), range(150, 200))}, False),
    ],
)
def test_an_opponent_that_could_not_be_graded_is_not_beaten_by_that(sets, passes):
    assert decided(sets["val"], **{name: it for name, it in sets.items() if name != "val"}).promoted
    before, after = (Evaluation({name: pair[side] for name, pair in sets.items()}) for side in (0, 1))
    assert passes_where_graded(compare(before, after), GateSettings()) == passes


def test_an_objection_replaces_the_merits_and_joins_the_faults():
    assert decided(BETTER).overruled([]).promoted
    stopped = decided(BETTER).overruled(["Unhealthy."])
    assert (stopped.promoted, stopped.reasons) == (False, ("Unhealthy.",))
    assert len(decided(changed(0, 0)).overruled(["Unhealthy."]).reasons) == 2


def test_a_set_too_small_to_promote_anything_says_so():
    assert decided(changed(0, 0, rows=6)).smallest_detectable_gain is None
    assert decided(changed(0, 0, rows=50, per_image=10)).smallest_detectable_gain is None


@pytest.mark.parametrize(
    ("earlier", "now", "flagged"),
    [
        (*changed(0, 8), True),
        (*changed(4, 8), False),
        (*changed(8, 0), False),
        # On other rows the same four points could be chance, and thirty could not.
        (scored([1] * 108 + [0] * 92), scored([1] * 100 + [0] * 100, first=200), False),
        (scored([1] * 160 + [0] * 40), scored([1] * 100 + [0] * 100, first=200), True),
    ],
)
def test_a_regression_is_a_loss_that_chance_would_not_give(earlier, now, flagged):
    assert bool(regression(earlier, now, 0.025)) == flagged
