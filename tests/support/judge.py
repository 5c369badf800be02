"""A server on loopback that speaks OpenAI's chat protocol, and answers as a test tells it to."""

import contextlib
import json

from tests.support.http import Handler, serving


class _Judge(Handler):
    def answer(self):
        body = json.loads(self.body)
        self.server.requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
        status, text = self.server.judging(json.loads(body["messages"][-1]["content"]))
        reply = {"choices": [{"message": {"content": text}}]} if status == 200 else {"error": text}
        return status, reply, {"Retry-After": "0"}


def by_reference(case):
    return 200, f"Let me see.\n{int(case['response'] in case['reference_answers'])}"


@contextlib.contextmanager
def judge_server(answer=by_reference):
    """Yield the `rewards.judge` section, and the requests. `answer(case)` gives a status and a text."""
    with serving(_Judge, judging=answer, requests=[]) as server:
        yield {"url": f"{server.url}/v1", "model": "arbiter"}, server.requests
