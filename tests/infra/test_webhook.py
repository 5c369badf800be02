import logging

import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.flows.alerts import reporting_failure
from omnigrpo.infra.host import webhook
from omnigrpo.infra.jobs.runtime import JobPausedError
from omnigrpo.infra.services.service import free_port
from tests.support.webhook import TOKEN, receiving


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.setattr(webhook, "PAUSE_SECONDS", 0)
    with receiving() as server:
        monkeypatch.setenv(webhook.URL_VARIABLE, server.url)
        yield server


def test_text_stays_text_and_secrets_are_not_sent(hook, monkeypatch, caplog):
    monkeypatch.setenv("HF_TOKEN", "hf_not_a_real_token")
    with caplog.at_level(logging.DEBUG):
        webhook.notify("failure", f"<!channel> hf_not_a_real_token {hook.url}", model="nightly")
    text = "&lt;!channel&gt; [redacted] [redacted]"
    assert hook.messages == [{"format_version": 1, "event": "failure", "text": text, "model": "nightly"}]
    assert TOKEN not in caplog.text


@pytest.mark.parametrize(
    ("statuses", "attempts", "warning"),
    [([503, 429], 3, None), ([500] * 3, 3, "HTTP 500"), ([404], 1, "HTTP 404"), ([302], 1, "HTTP 302")],
)
def test_a_transient_fault_is_retried_and_a_lasting_one_is_only_mentioned(
    hook, capsys, statuses, attempts, warning
):
    hook.statuses += statuses
    webhook.notify("promotion", "text")
    said = capsys.readouterr().err
    assert len(hook.messages) == attempts
    assert warning in said if warning else not said
    assert TOKEN not in said


@pytest.mark.parametrize("url", ["http://127.0.0.1:{port}/{token}", "{token}", "http://127.0.0.1:x/{token} "])
def test_a_wrong_address_is_neither_raised_nor_shown(hook, monkeypatch, capsys, url):
    monkeypatch.setenv(webhook.URL_VARIABLE, url.format(port=free_port(), token=TOKEN))
    webhook.notify("promotion", "text")
    said = capsys.readouterr().err
    assert webhook.URL_VARIABLE in said and TOKEN not in said


def test_a_receiver_that_hangs_does_not_hold_up_the_run(hook, monkeypatch, capsys):
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 0.2)
    hook.answering.clear()
    webhook.notify("promotion", "text")
    assert "TimeoutError" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "texts"),
    [(UserError, ["nightly failed. No rows."]), (JobPausedError, []), (KeyboardInterrupt, [])],
)
def test_a_failure_is_reported_and_a_requested_stop_never(hook, error, texts):
    with pytest.raises(error), reporting_failure("nightly"):
        raise error("No rows.")
    assert [message["text"] for message in hook.messages] == texts
