"""Really trained models through `omnigrpo run`: a tiny Omni learns to tell red from blue, and unlearns it."""

import filecmp

import pytest
import yaml

from omnigrpo.infra.services.servers import servers
from tests.support.colours import colours_recipe, squares
from tests.support.command import omnigrpo
from tests.support.webhook import TOKEN, receiving

pytestmark = [pytest.mark.system, pytest.mark.timeout(1800)]

CHAMPION = "models:/colours@champion"


def test_a_better_model_is_promoted_and_a_worse_one_is_not(tmp_path):
    file = tmp_path / "colours.yaml"
    honest, lying = squares(tmp_path / "honest", 240, 0), squares(tmp_path / "lying", 240, 0, lying=True)
    file.write_text(yaml.safe_dump(colours_recipe(tmp_path, honest)))

    def command(*arguments):
        done = omnigrpo(tmp_path / "home", *arguments, "--json", OMNIGRPO_WEBHOOK_URL=hook.url)
        assert TOKEN not in done.stderr + done.stdout
        print(arguments[0], done.stdout, flush=True)
        return done.json

    # The second night has swapped labels, and samples hotter, as the champion is sure of itself.
    changes = [f"model.source={CHAMPION}", f"data.source={lying}", "generation.temperature=2"]
    with servers("prefect", "mlflow"), receiving() as hook:
        better = command("run", file)
        assert better["decision"]["promoted"]
        worse = command("run", file, *(f"--set={change}" for change in changes))
        fetched = command("fetch", CHAMPION, "--out", tmp_path / "fetched")
        undone = command("rollback", file)

    assert worse["baseline"] == better["trained"]
    assert (worse["registered_as"], worse["decision"]["promoted"]) == ("models:/colours/2", False)
    assert any("It is worse than version 1" in reason for reason in worse["decision"]["reasons"])
    assert fetched["model"] == "models:/colours/1"
    assert filecmp.cmp(tmp_path / "fetched/model.safetensors", f"{better['published_uri']}/model.safetensors")
    assert undone == {"rolled_back": "models:/colours/1", "champion": None}
    assert [message["event"] for message in hook.messages] == ["promotion", "rollback"]
