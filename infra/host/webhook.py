"""Posts events to a chat channel or any HTTP endpoint. Its URL is a secret, and is never shown."""

import html
import json
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import Future
from threading import Thread
from typing import Any, Literal

from omnigrpo.infra.host.secrets import redacted, secret

type Event = Literal["failure", "regression", "promotion", "rollback", "skipped"]

URL_VARIABLE = "OMNIGRPO_WEBHOOK_URL"
FORMAT_VERSION = 1
ATTEMPTS = 3
PAUSE_SECONDS = 1.0
TIMEOUT_SECONDS = 20.0  # for all attempts together
LONGEST_TEXT = 3000


def notify(event: Event, text: str, **details: Any) -> None:
    """Post an event, if a webhook is set. This never raises, and waits at most TIMEOUT_SECONDS."""
    try:
        if not (url := secret(URL_VARIABLE)):
            return
        # Slack, and those that copy it, would read <...> in a model's or a user's text as a mention or link.
        shown = html.escape(redacted(text)[:LONGEST_TEXT], quote=False)
        message = {"format_version": FORMAT_VERSION, "event": event, "text": shown, **details}
        problem: Future[str | None] = Future()
        body = json.dumps(message).encode()
        Thread(target=lambda: problem.set_result(_deliver(url.strip(), body)), daemon=True).start()
        cause = problem.result(TIMEOUT_SECONDS)
    except Exception as error:
        cause = type(error).__name__
    if cause:
        print(f"The webhook was not told of this {event} ({cause}). Check {URL_VARIABLE}.", file=sys.stderr)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects: following one would turn the POST into a GET, and lose the message."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def _deliver(url: str, body: bytes) -> str | None:
    """POST `body`, and return any failure's cause without the URL. httpx is avoided as it logs URLs."""
    if not url.startswith(("https://", "http://")):
        return "its address is not http or https"
    headers = {"Content-Type": "application/json", "User-Agent": "omnigrpo"}
    for attempt in range(ATTEMPTS):
        time.sleep(attempt * PAUSE_SECONDS)
        try:
            request = urllib.request.Request(url, body, headers)
            urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS).close()
            return None
        except urllib.error.HTTPError as error:
            cause = f"HTTP {error.code}"
            if error.code < 500 and error.code != 429:
                break
        except Exception as error:
            cause = type(error.reason if isinstance(error, urllib.error.URLError) else error).__name__
    return cause
