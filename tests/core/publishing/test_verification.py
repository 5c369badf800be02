"""A published model carries its base model's verification card."""

import json
import shutil

import pytest

from omnigrpo.core.publishing.bundle import bundle
from omnigrpo.core.verification.checkout import CARDS, CATALOG, Checkout
from omnigrpo.core.verification.pages import for_published_model
from omnigrpo.infra.mlflow.model_uris import fetch, location


def publish(model, out, base):
    section, verification = for_published_model(Checkout(), base, pytest.fail)
    out.mkdir()
    location(str(out / "model")).put(*bundle(model, "# Name\n" + section, {}, out, None, verification))
    return fetch(str(out / "model"), out / "fetched").folder


def test_the_card_is_published_and_is_not_passed_on_to_a_model_that_has_none(tmp_path):
    (tmp_path / "export").mkdir()
    (tmp_path / "export/config.json").write_text("{}")
    first = publish(tmp_path / "export", tmp_path / "first", "random:tiny-omni")
    [card] = json.loads((first / "verification.json").read_text())["cards"]
    assert card["name"] == "tiny-omni"
    assert card in json.loads((Checkout().root / CATALOG).read_text())["cards"]
    assert "| TP2 EP2 | CPU |" in (first / "README.md").read_text()
    assert "Serve is unsupported on CPU. " in (first / "README.md").read_text()
    assert "verification.json" in (first / "SHA256SUMS").read_text()
    second = publish(first, tmp_path / "second", "owner/unknown")
    assert {file.name for file in second.iterdir()} == {
        "config.json",
        "README.md",
        "SHA256SUMS",
        "manifest.json",
    }


@pytest.mark.parametrize("text", ["{", "format_version: 2", "format_version: 1"])
def test_an_unreadable_card_is_left_out_with_a_warning(tmp_path, text):
    cards, warnings = shutil.copytree(Checkout().root / CARDS, tmp_path / CARDS), []
    (cards / "omni-30b.yaml").write_text(text)
    intact = for_published_model(Checkout(), "random:tiny-omni", pytest.fail)
    assert for_published_model(Checkout(tmp_path), "random:tiny-omni", warnings.append) == intact
    assert len(warnings) == 1 and "omni-30b" in warnings[0]
    (cards / "tiny-omni.yaml").write_text(text)
    assert for_published_model(Checkout(tmp_path), "random:tiny-omni", warnings.append) == ("", None)
