import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.flows.deployments.schedules import load_schedules

GOOD = """\
version: 1
nightly:
  - recipe: recipes/vision.yaml
    timezone: Europe/Berlin
    train: 30 1 * * mon-fri
    gpu_hours: 1e2
recipes: [smoke]
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/vision.yaml").write_text("name: vision")
    (tmp_path / "recipes/bad.yaml").write_text("train: {stpes: 1}")

    def load(text):
        (tmp_path / "schedules.yaml").write_text(text)
        return load_schedules(tmp_path / "schedules.yaml")

    return load


def test_recipes_are_found_beside_the_file(load, tmp_path):
    schedules = load(GOOD)
    [entry] = schedules.nightly
    assert (entry.name, entry.train, entry.evaluate, entry.gpu_hours) == (
        "vision",
        "30 1 * * mon-fri",
        None,
        100,
    )
    assert schedules.offered == [str(tmp_path / "recipes/vision.yaml"), "smoke"]


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("version: 1", "version: 2", "reads version 1, not 2"),
        ("version: 1", "", "version: this key is required"),
        ("30 1 * * mon-fri", "1:30", "nightly.0.train: .* five fields"),
        ("30 1 * * mon-fri", "0 25 * * *", "Bad hour"),
        ("30 1 * * mon-fri", "0 1 31 2 *", "Bad day-of-month"),
        ("    train: 30 1 * * mon-fri\n", "", "a `train` or an `evaluate` schedule"),
        ("Europe/Berlin", "Berlin", "IANA name"),
        ("1e2", "", "gpu_hours: it has no value"),
        ("1e2", "0", "greater than 0"),
        ("gpu_hours", "gpu_huors", "Did you mean nightly.gpu_hours"),
        ("vision.yaml", "absent.yaml", "There is no recipe"),
        ("vision.yaml", "bad.yaml", "train.stpes: no such key"),
        (
            "recipes: [smoke]",
            "  - {recipe: recipes/vision.yaml, timezone: UTC, train: 0 1 * * *}",
            "share a champion",
        ),
        (GOOD, "name: a-recipe", "not a file of schedules"),
    ],
)
def test_a_mistake_is_named(load, right, wrong, message):
    with pytest.raises(UserError, match=message):
        load(GOOD.replace(right, wrong))


VERIFY = """\
verify:
  - {card: tiny-omni, setup: cpu, cron: 0 3 * * *, timezone: UTC, overrides: [train.recompute=true]}
"""


def test_a_verification_can_be_scheduled(load):
    [entry] = load(GOOD + VERIFY).verify
    assert (entry.name, entry.overrides) == ("verify-tiny-omni-cpu", ("train.recompute=true",))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("tiny-omni", "tiny", "There is no verification card 'tiny'"),
        ("setup: cpu", "setup: tpu", "has no setup 'tpu'"),
        ("setup: cpu", "setup: library", "runs without the flow"),
        ("recompute=true", "seed=1", "With another train.seed"),
        ("UTC", "Mars", "IANA"),
        ("verify:\n", VERIFY, "listed twice"),
    ],
)
def test_a_verification_that_could_not_run_is_refused_at_once(load, old, new, cause):
    with pytest.raises(UserError, match=cause):
        load(GOOD + VERIFY.replace(old, new))
