"""Reaching an engine, with the real OpenSSH client where it is installed, and pulling an image."""

import os
import shutil
import sys
from contextlib import closing

import psutil
import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.infra.runtimes.container.engine import ContainerEngine
from tests.support.docker_api import address_of, docker_api
from tests.support.processes import alive

IMAGE = "registry.example.com/omnigrpo:cuda"
DIAL_STDIO = """
import os, select, socket, sys
assert sys.argv[-1] == "docker system dial-stdio"
engine = socket.create_connection(("127.0.0.1", int(os.environ["ENGINE_PORT"]))).detach()
while data := os.read(source := select.select([0, engine], [], [])[0][0], 1 << 16):
    os.write(1 if source else engine, data)
"""


@pytest.fixture
def set_ssh(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "ssh").write_text(script)
        (tmp_path / "ssh").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return install


@pytest.mark.timeout(20)
@pytest.mark.skipif(not shutil.which("ssh"), reason="needs OpenSSH's client")
@pytest.mark.parametrize(("address", "used"), [("node1", "ops 2222"), ("me@node1:2200", "me 2200")])
def test_a_silent_host_is_given_up_on_and_was_dialled_as_configured(address, used, set_ssh, tmp_path):
    # The proxy command stands for the network: it notes where it was sent, and never answers.
    silent = f"sh -c 'echo %r %p > {tmp_path}/used; cat 3>&1 > /dev/null'"
    (tmp_path / "config").write_text(f"Host node1\n Port 2222\n User ops\n ProxyCommand {silent}\n")
    set_ssh(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {tmp_path}/config "$@"\n')
    with pytest.raises(UserError, match=r"Cannot reach the container engine at ssh://.*timed out"):
        ContainerEngine(f"ssh://{address}", timeout=1)
    assert (tmp_path / "used").read_text().strip() == used
    assert "ssh" not in [child.name() for child in alive(psutil.Process().children())]


def test_what_ssh_says_of_a_failure_is_shown(set_ssh):
    set_ssh("#!/bin/sh\necho 'ops@node1: Permission denied (publickey).' >&2; exit 255\n")
    with pytest.raises(UserError, match=r"Permission denied \(publickey\)"):
        ContainerEngine("ssh://node1")


def test_an_image_is_pulled_through_ssh(set_ssh, monkeypatch):
    set_ssh(f"#!{sys.executable}{DIAL_STDIO}")
    with docker_api(has_image=False, pull=[{"status": "Downloading"}]) as server:
        monkeypatch.setenv("ENGINE_PORT", str(server.server_port))
        with closing(ContainerEngine("ssh://node1")) as engine:
            assert engine.image(IMAGE).id == "sha256:abc"


def test_a_pull_that_fails_midway_gives_its_cause():
    events = [{"status": "Downloading"}, {"error": "write /var/lib/docker: no space left on device"}]
    with (
        docker_api(has_image=False, pull=events) as server,
        closing(ContainerEngine(address_of(server))) as engine,
        pytest.raises(UserError, match="no space left on device"),
    ):
        engine.image(IMAGE)
