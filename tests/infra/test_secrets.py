import pytest
from huggingface_hub import constants
from pydantic import ValidationError

from omnigrpo.core.recipes.cluster import ContainerSettings
from omnigrpo.infra.host.environment import job_settings
from omnigrpo.infra.host.secrets import job_secrets, new_token, redacted


def test_jobs_get_their_own_secrets_and_not_the_flows(monkeypatch):
    ours = {"HF_TOKEN": "hub-canary", "JUDGE_KEY": "judge-canary"}
    for name, value in (
        ours | {"OMNIGRPO_WEBHOOK_URL": "hook-canary", "OMNIGRPO_SECRETS": "JUDGE_KEY"}
    ).items():
        monkeypatch.setenv(name, value)
    assert job_secrets() == ours
    assert "canary" not in str(job_settings())
    assert redacted("hub-canary, judge-canary, hook-canary") == "[redacted], [redacted], [redacted]"


def test_the_token_of_a_hub_login_goes_to_jobs_and_is_hidden_too(monkeypatch, tmp_path):
    (tmp_path / "token").write_text("login-canary\n")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_STORED_TOKENS_PATH", str(tmp_path / "stored_tokens"))
    assert job_secrets()["HF_TOKEN"] == "login-canary"
    assert redacted("as login-canary") == "as [redacted]"


def test_tokens_and_passwords_in_addresses_are_hidden_and_ordinary_text_is_not(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "step")
    text = "step 3 of http://host:80/a@b, as ssh://me@node1"
    assert redacted(text) == text
    assert redacted(f"{new_token()} https://me:pass@host/") == "[redacted] https://me:[redacted]@host/"


def test_a_recipe_refuses_to_hold_a_secret():
    assert ContainerSettings(environment={"TOKENIZERS_PARALLELISM": "false"}).environment
    with pytest.raises(ValidationError, match="HF_TOKEN is a secret"):
        ContainerSettings(environment={"HF_TOKEN": "x"})
