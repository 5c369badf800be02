"""A stand-in for the few routes of the Docker API that starting a job uses, with Docker's own errors."""

import json
import re
from urllib.parse import urlsplit

from tests.support.http import Handler, serving

NO_DEVICE = 'error gathering device information while adding custom device "{}": no such file or directory'


class _Engine(Handler):
    def answer(self):
        state, path = self.server, re.sub(r"^/v[\d.]+", "", urlsplit(self.path).path)
        if path in ("/version", "/info"):
            return 200, {"ApiVersion": "1.44", "MemTotal": 2**30}
        if path == "/images/create":
            state.has_image = not any("error" in event for event in state.pull)
            lines = [json.dumps(event).encode() for event in state.pull]
            chunks = b"".join(b"%x\r\n%b\r\n" % (len(line), line) for line in [*lines, b""])
            return 200, chunks, {"Transfer-Encoding": "chunked"}
        if path.startswith("/images/"):
            image = {"Id": "sha256:abc", "RootFS": {"Layers": []}}
            return (200, image) if state.has_image else (404, {"message": "No such image"})
        return self._container(*path.split("/")[2:])

    def _container(self, id, action=""):
        containers = self.server.containers
        if id == "json":
            return 200, []
        if id == "create":
            containers[id := f"id{len(containers)}"] = json.loads(self.body)
            return 201, {"Id": id}
        if action == "start":
            asked = {device["PathOnHost"] for device in containers[id]["HostConfig"].get("Devices") or []}
            if missing := asked - self.server.devices:
                return 500, {"message": NO_DEVICE.format(*missing)}
        if self.command == "DELETE":
            containers[id] = None
        if action == "json":
            return 200, {"Id": id, "State": {"Status": "running"}, "Config": containers[id]}
        return 204, b""


def docker_api(devices=(), has_image=True, pull=()):
    """`containers` holds the request for each one that was created, or None once it is removed."""
    return serving(_Engine, devices=set(devices), has_image=has_image, pull=pull, containers={})


def address_of(server):
    return server.url.replace("http", "tcp")
