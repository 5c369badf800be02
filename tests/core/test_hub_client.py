"""Data and models from a hub that limits our requests, through the hub's own client."""

import itertools
import json
import time

import pytest
import torch

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.data import source as data_sets
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.registry import random_config
from omnigrpo.core.hub.folder import HubWeights, has_stray_weights, write_weights
from omnigrpo.core.recipes.model import ModelSettings
from tests.support.hub import NEW, OLD, local_hub

REPO = "owner/shapes"
OUTLASTING = 15  # requests: the client itself tries a listing six times


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Each commit is an export with a tensor set aside, as Omni's are."""
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with local_hub(tmp_path, monkeypatch) as server:
        for commit in (OLD, NEW):
            (folder := server.commits / commit).mkdir(parents=True)
            (folder / "config.json").write_text(json.dumps(random_config("tiny-omni")))
            (folder / "tokenizer.json").write_text(commit)
            (folder / "consolidated.safetensors").write_text("the same weights in another form")
            write_weights([("usual", torch.ones(2))], folder, aside=[("aside", torch.ones(3))])
        yield server


def limit(hub, route, requests):
    count = itertools.count()
    hub.is_limited = lambda path: route in path and next(count) < requests


def model():
    return resolve_model(ModelSettings(source=REPO))


def test_a_short_limit_is_waited_out_and_a_long_one_gives_the_cached_commit(hub, capsys):
    hub.main = OLD
    cached = data_sets.download(REPO)
    hub.main = NEW
    hub.is_limited = lambda path: True
    assert (data_sets.pin(REPO), data_sets.download(REPO)) == (f"{REPO}@{OLD}", cached)
    assert f"stays at its cached commit {OLD}" in capsys.readouterr().err
    limit(hub, "", 2)
    assert data_sets.pin(REPO) == f"{REPO}@{NEW}"


def test_with_nothing_cached_a_limit_is_waited_out_for_longer_and_then_named(hub):
    hub.is_limited = lambda path: True
    with pytest.raises(UserError, match="429"):
        data_sets.pin(REPO)
    limit(hub, "", 10)
    pinned = data_sets.pin(REPO)
    limit(hub, "/tree/", OUTLASTING)
    assert (data_sets.download(pinned) / "tokenizer.json").read_text() == NEW


def test_every_shard_that_an_index_names_is_fetched_and_serves_under_a_limit(hub):
    folder = model().weights_folder()
    assert HubWeights(folder).shapes == {"usual": (2,), "aside": (3,)}
    assert not (folder / "consolidated.safetensors").exists()
    hub.is_limited = lambda path: True
    assert model().weights_folder() == folder


def test_an_index_that_an_earlier_save_left_is_not_fetched(hub):
    source = hub.commits / NEW
    write_weights([("later", torch.ones(4))], source)
    (source / "config.json").write_text(json.dumps(random_config("tiny-omni")))
    folder = model().weights_folder()
    assert HubWeights(folder).shapes == {"later": (4,)} and not has_stray_weights(folder)


def test_a_model_is_not_taken_for_whole_when_only_its_config_arrived(hub):
    limit(hub, "config.json", OUTLASTING)
    pinned = model()
    limit(hub, "/tree/", OUTLASTING)
    assert (pinned.metadata_folder() / "tokenizer.json").read_text() == NEW
