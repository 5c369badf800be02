"""A real S3 server on loopback."""

import json
import os
import secrets
import shutil
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest

from omnigrpo.infra.services.service import HOST, Launch, Service, free_port, release

TOOLS = Path(__file__).parents[2] / ".tools" / "seaweedfs" / "bin"
READER = "reader"  # the key of a user who may only read. Its secret is the same


@contextmanager
def seaweed(folder):
    weed = shutil.which("weed") or shutil.which("weed", path=TOOLS)
    if not weed:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs SeaweedFS: run `make test-tools`")
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": (secret := secrets.token_hex(16))}
    identities = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": secret}], "actions": actions}
        for name, actions in {"test": ["Admin"], READER: ["Read", "List"]}.items()
    ]
    (folder / "identities.json").write_text(json.dumps({"identities": identities}))

    def launch(port):
        command = [
            weed,
            "server",
            f"-dir={folder}",
            f"-ip={HOST}",
            f"-ip.bind={HOST}",
            "-master.telemetry=false",
        ]
        command += ["-master.volumeSizeLimitMB=64", "-volume.max=1000", "-volume.minFreeSpace=0"]
        command += ["-s3", f"-s3.port={port}", "-s3.port.iceberg=0", f"-s3.port.grpc={free_port()}"]
        command += [f"-s3.config={folder}/identities.json"]
        for part in ("master", "volume", "filer"):
            command += [f"-{part}.port={free_port()}", f"-{part}.port.grpc={free_port()}"]
        return Launch(command, grace_seconds=0)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex((HOST, server.port)) == 0

    server = Service("SeaweedFS", folder / "service", launch)
    try:
        server.wait_until(listens)
        yield keys | {"AWS_ENDPOINT_URL": server.url, "AWS_DEFAULT_REGION": "us-east-1"}
    finally:
        release(server)
