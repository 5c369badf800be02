import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import addresses, alive, descendants, eventually

NODE = [sys.executable, "-m", "omnigrpo.infra.ray_node", "--host=127.0.0.1"]
STAGE = """
import ray, sys
ray.init()
print(ray.cluster_resources()["GPU"], sum("topo_rank" in node["Resources"] for node in ray.nodes()))
input()
sys.exit(7)
"""
SLOW_ONCE = """
import pathlib, sys, time
slept = pathlib.Path(__file__).with_name("slept")
if any(word.endswith("dashboard/agent.py") for word in sys.orig_argv) and not slept.exists():
    slept.touch()
    time.sleep(600)
"""


@pytest.mark.system
def test_the_head_runs_its_command_on_all_nodes_and_they_end_with_it(tmp_path):
    address = tmp_path / "address"
    options = [f"--address-file={address}", "--gpus=1", "--nodes=2", "--", sys.executable, "-c", STAGE]
    with (
        subprocess.Popen([*NODE, f"--join={address}", "--gpus=2"]) as worker,
        subprocess.Popen([*NODE, *options], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as head,
    ):
        seen = head.stdout.readline()
        started = descendants(head.pid) | descendants(worker.pid)
        used, scratch = (
            addresses(started),
            {process.environ().get("RAY_TMPDIR") for process in alive(started)},
        )
        head.communicate("\n")
    assert (seen.split(), used, head.returncode, worker.returncode) == (["3.0", "2"], {"127.0.0.1"}, 7, 0)
    eventually(lambda: not alive(started))
    assert [Path(folder).exists() for folder in scratch - {None}] == [False, False]


def test_a_node_refuses_to_start_without_a_token():
    node = subprocess.run(NODE, env=os.environ | {"RAY_AUTH_TOKEN": ""}, capture_output=True, text=True)
    assert (node.returncode, "Set RAY_AUTH_TOKEN" in node.stderr) == (1, True)


@pytest.mark.system
def test_a_node_whose_agent_is_too_slow_once_starts_all_the_same(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_ONCE)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    command = [*NODE, "--gpus=1", "--", sys.executable, "-c", STAGE]
    node = subprocess.run(command, env=environment, input="\n", capture_output=True, text=True)
    print(node.stderr)
    assert (node.returncode, node.stdout.split(), "Trying again" in node.stderr) == (7, ["1.0", "1"], True)
