"""Connects to one Docker or Podman engine, here or over SSH, and hides what differs between the two.

docker-py's own `ssh://` transport reads a pipe, on which no timeout applies, and always passes `-p 22`.
"""

import contextlib
import ipaddress
import os
import re
import socket
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from docker.client import DockerClient
from docker.errors import APIError, DockerException, NotFound
from docker.models.containers import Container
from docker.models.images import Image
from docker.types import DeviceRequest

from omnigrpo.core.errors import UserError
from omnigrpo.infra.host.processes import end_child, start_child

# These end a stream, such as a log's, whose machine has been silent for a minute.
KEEP_ALIVE = ("-o", "ServerAliveInterval=15", "-o", "ServerAliveCountMax=4")
# Older Podmans accept a request for GPUs through the Docker API, and ignore it.
PODMAN_WITH_GPUS = (5, 4)
# Through the Docker API, Podman's default is 0: `podman stop` would kill a node, which looks like a crash.
STOP_SECONDS = 30


def local_engine() -> str:
    if address := os.environ.get("DOCKER_HOST"):
        return address
    own = os.environ.get("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}")
    usual = [
        "/var/run/docker.sock",
        f"{own}/docker.sock",
        f"{own}/podman/podman.sock",
        "/run/podman/podman.sock",
    ]
    for path in usual:
        if os.access(path, os.W_OK):
            return f"unix://{path}"
    raise UserError(
        "This machine has no container engine that you may use. Start Docker, or Podman's socket "
        "(`systemctl --user start podman.socket`), or set DOCKER_HOST."
    )


class ContainerEngine:
    def __init__(self, address: str, timeout: int = 120):
        self.address = address
        self._tunnel = SshTunnel(address) if address.startswith("ssh://") else None
        variables = {**os.environ, "DOCKER_HOST": self._tunnel.address if self._tunnel else address}
        try:
            self.client = DockerClient.from_env(environment=variables, timeout=timeout)
        except (DockerException, OSError) as error:
            refusal = self.unreachable(error)
            self._close_tunnel()
            raise refusal from None

    def unreachable(self, error: Exception) -> UserError:
        ssh_error = self._tunnel and self._tunnel.last_error()
        cause = f"{error} ({ssh_error})" if ssh_error else error
        return UserError(
            f"Cannot reach the container engine at {self.address}: {cause}. "
            "Check that it runs, and that `docker --host` reaches it without a prompt."
        )

    @cached_property
    def _version(self) -> dict[str, Any]:
        return self.client.version()

    @cached_property
    def _info(self) -> dict[str, Any]:
        return self.client.info()

    @property
    def memory_bytes(self) -> int:
        return self._info["MemTotal"]

    @property
    def is_rootless(self) -> bool:
        return "name=rootless" in (self._info.get("SecurityOptions") or [])

    @property
    def is_podman(self) -> bool:
        return any("Podman" in part["Name"] for part in self._version.get("Components", []))

    @property
    def node_address(self) -> str | None:
        """The IP address at which other nodes reach this engine's machine, if its URL gives one."""
        with contextlib.suppress(OSError):  # it may be an alias that only ssh knows
            if name := urlsplit(self.address).hostname:
                found = socket.gethostbyname(name)
                return None if ipaddress.ip_address(found).is_loopback else found
        return None

    def user_options(self) -> dict[str, Any]:
        """Return the options under which a container's files belong to the user who runs the flow."""
        if self.is_rootless:
            return {"user": "0:0"}  # root inside a rootless container is that user outside
        return {"user": f"{os.getuid()}:{os.getgid()}", "group_add": list(map(str, os.getgroups()))}

    def gpu_request(self, gpus: Sequence[str]) -> DeviceRequest:
        if not self.is_podman:
            return DeviceRequest(device_ids=list(gpus), capabilities=[["gpu"]])
        version = self._version["Version"]
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < PODMAN_WITH_GPUS:
            raise UserError(
                f"Podman {version} at {self.address} cannot give GPUs through the Docker API. "
                "Use Podman {}.{} or later, or Docker.".format(*PODMAN_WITH_GPUS)
            )
        return DeviceRequest(driver="cdi", device_ids=[f"nvidia.com/gpu={gpu}" for gpu in gpus])

    def find_image(self, name: str) -> Image | None:
        """Return the image, or None if it can be pulled. A bare name cannot: a stranger may own it."""
        try:
            return self.client.images.get(name)
        except NotFound:
            if "/" in name and not name.startswith("localhost/"):
                return None
        except APIError as error:
            raise UserError(
                f"Cannot use the image {name!r}: {error.explanation}. See cluster.image."
            ) from None
        raise UserError(
            f"The engine at {self.address} has no image {name}. Build it there with `make image`, "
            "or set cluster.image to yours in a registry."
        )

    def image(self, name: str) -> Image:
        if image := self.find_image(name):
            return image
        try:
            # A pull that fails once it has begun says so only in its stream, which `images.pull` discards.
            events = self.client.api.pull(name, stream=True, decode=True)
            errors = [event["error"] for event in events if "error" in event]
            if not errors:
                return self.client.images.get(name)
        except APIError as error:
            errors = [error.explanation]
        raise UserError(
            f"The engine at {self.address} cannot pull {name}: {errors[0]}. "
            "Check cluster.image, `docker login` and the engine's free space."
        )

    def create(self, image: Image, options: dict[str, Any]) -> Container:
        """Create a container as `containers.create` does, but with a stop timeout."""
        api = self.client.api
        own = {name: options[name] for name in ("name", "labels", "command", "environment", "user")}
        host = api.create_host_config(**{name: options[name] for name in options.keys() - own.keys()})
        made = api.create_container(str(image.id), stop_timeout=STOP_SECONDS, host_config=host, **own)
        return self.client.containers.get(made["Id"])

    def start(self, image: Image, options: dict[str, Any]) -> Container:
        """Create a container and start it. One that cannot start is removed, which frees its name."""
        container = self.create(image, options)
        try:
            container.start()
        except APIError:
            container.remove(force=True)
            raise
        return container

    def labelled(self, label: str, value: str) -> list[Container]:
        return self.client.containers.list(
            all=True, filters={"label": f"{label}={value}"}, ignore_removed=True
        )

    def close(self) -> None:
        self.client.close()
        self._close_tunnel()

    def _close_tunnel(self) -> None:
        if self._tunnel:
            self._tunnel.close()


def image_digest(image: Image) -> str:
    """Return the registry's digest, by which the image can be pulled, or its id if never pushed."""
    digests = image.attrs.get("RepoDigests")
    return digests[0].rpartition("@")[2] if digests else str(image.id)


class SshTunnel:
    """A local socket that forwards each connection through `ssh`, with the user's settings and keys."""

    def __init__(self, remote: str):
        # ssh takes the user and the port from such an address, and from its config where it has none.
        self._command = ["ssh", *KEEP_ALIVE, "--", remote, "docker system dial-stdio"]
        # The folder is private. A socket's path may not pass 107 bytes: TMPDIR could be too long.
        self._folder = tempfile.TemporaryDirectory(prefix="omnigrpo-", dir="/tmp")
        self._errors = Path(self._folder.name, "errors")
        self._errors.touch()
        self._listener = socket.create_server(f"{self._folder.name}/engine", family=socket.AF_UNIX)
        self.address = f"unix://{self._listener.getsockname()}"
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def last_error(self) -> str:
        """Return the last line that ssh or the remote command printed."""
        return self._errors.read_text(errors="replace").strip().rpartition("\n")[2]

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        self._folder.cleanup()

    def _serve(self) -> None:
        children: list[subprocess.Popen[bytes]] = []
        with contextlib.suppress(OSError):  # from `close`
            while True:
                with self._listener.accept()[0] as connection, self._errors.open("a") as errors:
                    children = [child for child in children if child.poll() is None]
                    try:
                        ends = {"stdin": connection, "stdout": connection, "stderr": errors}
                        children.append(start_child(self._command, **ends))
                    except OSError as error:
                        print(error, file=errors)
        for child in children:
            end_child(child)
