"""The `cluster.container` section: Ray in containers, through the Docker API."""

import re
from typing import Annotated

from pydantic import AfterValidator

from omnigrpo.core.recipes.section import Section, execution

SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)$")


def _has_no_secret(variables: dict[str, str]) -> dict[str, str]:
    if secrets := [name for name in variables if SECRET_NAME.search(name.upper())]:
        raise ValueError(
            f"{secrets[0]} is a secret, and recipes are recorded. Export it, and name it in OMNIGRPO_SECRETS"
        )
    return variables


def _is_an_engine(address: str) -> str:
    if not re.fullmatch(r"(ssh://|tcp://|unix:///)\S+", address):
        raise ValueError(f"give ssh://HOST, tcp://HOST:PORT or unix:///SOCKET, not {address!r}")
    return address


def _is_a_mount(mount: str) -> str:
    if not re.fullmatch(r"/[^:]+(:ro)?", mount):
        raise ValueError(f"give /PATH or /PATH:ro, which is mounted at the same path, not {mount!r}")
    return mount


Variables = Annotated[dict[str, str], AfterValidator(_has_no_secret)]


class ContainerSettings(Section):
    hosts: list[Annotated[str, AfterValidator(_is_an_engine)]] = execution(
        [], "An engine for each node, such as `ssh://node1`. Unset puts every node on this machine."
    )
    mounts: list[Annotated[str, AfterValidator(_is_a_mount)]] = execution(
        [], "More folders for the jobs, as `/path` or `/path:ro`. Those that the recipe names need no entry."
    )
    devices: list[str] = execution([], "More devices for the jobs on GPUs, such as `/dev/gdrdrv`.")
    environment: Variables = execution({}, "Variables for the jobs, such as NCCL's. Not for secrets.")
