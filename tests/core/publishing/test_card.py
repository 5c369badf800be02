import yaml

from omnigrpo.core.publishing.card import model_card


def test_the_card_has_hub_metadata_scores_and_settings():
    scores = {"trained": {"accuracy": 0.875, "interval": [0.8, 0.92], "n": 120}}
    card = model_card("nightly", "owner/base", scores, {"train": {"steps": 20}})
    assert yaml.safe_load(card.split("---\n")[1])["base_model"] == "owner/base"
    assert "| trained | 87.5% | 80.0% to 92.0% | 120 |" in card
    assert "      steps: 20" in card


def test_names_stay_text():
    card = model_card("nightly", "<b>my\n# folder</b>", {}, None)
    assert "base_model" not in card
    assert r"\<b\>my \# folder\</b\>" in card
    assert "not evaluated" in card
