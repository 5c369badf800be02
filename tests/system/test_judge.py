"""The `judge` reward against `vllm serve`. So small a model shows that they talk, not that it judges well."""

import socket

import httpx
import pytest
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from omnigrpo.core.recipes import JUDGE_KEY
from tests.support.command import as_flags, omnigrpo
from tests.support.data import json_lines, write
from tests.support.vllm_server import vllm_serve

pytestmark = pytest.mark.system

MODEL, KEY = "HuggingFaceTB/SmolLM2-360M-Instruct", "the-right-key"
ANSWERS = [
    ("Paris", "Paris"),
    ("Rome", "Paris"),
    ("a couch", "sofa"),
    ("a bed", "sofa"),
    ("4", "four"),
    ("7", "4"),
]


@retry(retry=retry_if_exception_type(httpx.ConnectError), stop=stop_after_delay(600), wait=wait_fixed(1))
def wait_for(server, url):
    assert server.poll() is None, "vllm serve exited"
    httpx.get(f"{url}/health", trust_env=False)


def test_a_served_model_grades_a_file_and_each_fault_of_its_server_is_named(tmp_path):
    rows = ({"question": "What is it?", "response": said, "answer": truth} for said, truth in ANSWERS)
    file = write(tmp_path / "rows.jsonl", json_lines(rows))
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"

    def grade(key=KEY, model=MODEL, expect=0):
        judge = {"url": f"{url}/v1", "model": model, "max_tokens": 64, "retries": 1}
        flags = as_flags(["rewards.weights={judge: 1}", f"rewards.judge={judge}"])
        return omnigrpo(tmp_path, "grade", file, "--json", *flags, expect=expect, **{JUDGE_KEY: key}).json

    with vllm_serve(MODEL, tmp_path, "--host=127.0.0.1", f"--port={port}", f"--api-key={KEY}") as server:
        wait_for(server, url)
        assert "HTTP 401" in grade(key="a-wrong-key", expect=2)["error"]
        assert "does not exist" in grade(model="another", expect=2)["error"]
        print(graded := grade())
        assert graded["failed"] < len(ANSWERS) and graded["rewards"][0] == 1
    assert "ConnectError" in grade(expect=2)["error"]
