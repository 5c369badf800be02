from omnigrpo.core.recipes.section import Section, convergence, keyed_values, section
from omnigrpo.core.recipes.train import LossSettings, TrainSettings


class Adapter(Section):
    rank: int = convergence(8, "A later key.")


class LaterLoss(LossSettings):
    entropy: float = convergence(0.0, "A later key in a released section.")


class LaterTrain(TrainSettings):
    targets: tuple[str, ...] = convergence(("attention",), "A later key.")
    loss: LaterLoss = section(LaterLoss, "A released section.")
    adapter: Adapter = section(Adapter, "A later section.")
    optional: Adapter | None = convergence(None, "A later section that may be left out.")


def test_a_later_key_counts_only_off_its_default():
    released = keyed_values(TrainSettings(), "train")
    assert released["seed"] == 42 and released["loss"]["kl"] == 0
    assert keyed_values(LaterTrain(targets=["attention"], adapter={"rank": 8}), "train") == released
    for values in ({"targets": ["mlp"]}, {"adapter": {"rank": 4}}, {"optional": {}}):
        assert keyed_values(LaterTrain(**values), "train") == released | values
    assert keyed_values(LaterTrain(loss={"entropy": 1}), "train")["loss"] == released["loss"] | {"entropy": 1}
