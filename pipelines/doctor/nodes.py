"""Checks that each node reaches the shared storage, the place to publish, and MLflow."""

import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from omnigrpo.core.errors import UserError
from omnigrpo.core.planning.placement import Node
from omnigrpo.infra.jobs.specs import Check, DoctorSpec
from omnigrpo.infra.mlflow.model_uris import location
from omnigrpo.infra.mlflow.reach import mlflow_problem
from omnigrpo.infra.ray.placement import on_node


def probe_nodes(spec: DoctorSpec, nodes: Sequence[Node], seconds: float) -> Iterator[Check]:
    """Yield a check for each probe on each node, carrying on after a failure."""
    token = secrets.token_hex(8)
    (spec.work / "token").write_text(token)
    probes = {
        "storage": (_storage_problem, spec, token),
        **({"mlflow": (mlflow_problem, spec.mlflow)} if spec.mlflow else {}),
    }
    for step, (probe, *arguments) in probes.items():
        calls = [ray.remote(probe).options(**on_node(node.id)).remote(*arguments) for node in nodes]
        answered = ray.wait(calls, num_returns=len(calls), timeout=seconds)[0]
        for node, call in zip(nodes, calls, strict=True):
            problem = _answer(call) if call in answered else f"It gave no answer within {seconds:g} s."
            if step == "storage":
                yield _storage_check(node, problem or _unseen_reply(spec.work / node.id))
            else:
                yield _mlflow_check(node, problem)


def _answer(call: Any) -> str | None:
    try:
        return ray.get(call)
    except RayError as error:
        return f"The probe failed: {getattr(error, 'cause', error)}"


def _storage_problem(spec: DoctorSpec, token: str) -> str | None:
    """Check the storage from a node. It must show the token just written, not merely the same path."""
    unseen = {name: path for name, path in spec.paths.items() if not path.exists()}
    if not ((file := spec.work / "token").is_file() and file.read_text() == token):
        unseen["OMNIGRPO_HOME"] = spec.paths["OMNIGRPO_HOME"]
    if unseen:
        named = ", ".join(f"{name} ({path})" for name, path in unseen.items())
        return f"It does not share {named}. Mount the same storage there, at the same path."
    try:
        (spec.work / ray.get_runtime_context().get_node_id()).write_text(token)
        if spec.uri:
            location(f"{spec.uri}/KEY").check_writable()
    except (OSError, UserError) as error:
        return f"It cannot write: {error}"
    return None


def _unseen_reply(file: Path) -> str | None:
    return None if file.exists() else f"What it writes in {file.parent} does not reach the other nodes."


def _storage_check(node: Node, problem: str | None) -> Check:
    status = "failed" if problem else "ok"
    return Check(step="storage", status=status, node=node.name, detail=problem or "read and written")


def _mlflow_check(node: Node, problem: str | None) -> Check:
    if problem:
        detail = f"{problem} A run does not need it there: the flow logs for its jobs."
        return Check(step="mlflow", status="warning", node=node.name, detail=detail)
    return Check(step="mlflow", node=node.name, detail="reached")
