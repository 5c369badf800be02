"""A published model carries its base model's verification card."""

import json

from omnigrpo.core.publishing.bundle import bundle
from omnigrpo.core.verification.checkout import CATALOG, Checkout
from omnigrpo.core.verification.pages import for_published_model
from omnigrpo.infra.mlflow.model_uris import fetch, location


def publish(model, out, base):
    section, verification = for_published_model(Checkout(), base)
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
