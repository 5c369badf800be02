"""What a node makes of nvidia-smi, Slurm's variables and its Kubernetes labels."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from omnigrpo.infra.ray.topology import KUBERNETES_NODE, RANK, node_resources

UUID = "7c1f0e52-9a3b-4d6e-8f21-5b0c4a9d3e17"
NO_UUID = "00000000-0000-0000-0000-000000000000"


@pytest.fixture(autouse=True)
def bare_node(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in list(os.environ):
        if name.startswith(("SLURM_", "KUBERNETES_", KUBERNETES_NODE)):
            monkeypatch.delenv(name)


def domains():
    return [name for name in node_resources() if name != RANK]


@pytest.mark.parametrize(
    ("fabric", "expected"),
    [
        (f"CliqueId    : 32766\n        ClusterUUID   : {UUID}", [f"nvlink_domain_{UUID}.32766"]),
        (f"CliqueId    : 0\n        ClusterUUID   : {NO_UUID}", []),
        ("CliqueId    : N/A\n        ClusterUUID   : N/A", []),
    ],
)
def test_the_domain_comes_from_nvidia_smi(tmp_path, fabric, expected):
    report = f"GPU 00000008:01:00.0\n    GPU UUID : GPU-{UUID[::-1]}\n    Fabric\n        {fabric}"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{report}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert domains() == expected


@pytest.mark.parametrize(
    ("variable", "in_order"),
    [
        (
            "SLURM_TOPOLOGY_ADDR",
            ["block0.gpu0", "block1.gpu9", "block1.gpu10", "block2.gpu1", "block10.gpu1"],
        ),
        ("SLURM_TOPOLOGY_ADDR", ["root.leaf1.n7", "root.leaf2.n3"]),
        ("SLURM_TOPOLOGY_ADDR", ["node2", "node11"]),
        ("SLURM_NODEID", ["0", "1", "2"]),
    ],
)
def test_slurm_orders_nodes_by_block_then_by_name(monkeypatch, variable, in_order):
    def rank(value):
        monkeypatch.setenv(variable, value)
        return node_resources()[RANK]

    ranks = [rank(value) for value in in_order]
    assert ranks == sorted(set(ranks)) and ranks[0] > 0


@pytest.mark.parametrize("address", ["b99999999999999999999.n99999999999999999999", "spine.leaf.node", "."])
def test_any_name_gives_a_rank_that_ray_accepts(monkeypatch, address):
    monkeypatch.setenv("SLURM_TOPOLOGY_ADDR", address)
    assert 0 < node_resources()[RANK] < 1e14 and node_resources()[RANK].is_integer()


@pytest.fixture
def kubernetes_labels(monkeypatch):
    """Labels by node, which an API server on loopback serves. It forbids other nodes."""
    labels = {}

    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.removeprefix("/api/v1/nodes/")
            self.send_response(200 if name in labels else 403)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"metadata": {"labels": labels.get(name)}}).encode())

    def in_cluster(settings):
        settings.host, settings.proxy = f"http://127.0.0.1:{server.server_port}", None

    with HTTPServer(("127.0.0.1", 0), Api) as server:
        monkeypatch.setattr("kubernetes.config.load_incluster_config", in_cluster)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield labels
        server.shutdown()


def test_a_pod_reads_its_nodes_labels_and_does_without_when_forbidden(monkeypatch, kubernetes_labels, capsys):
    def rank(node):
        monkeypatch.setenv(KUBERNETES_NODE, node)
        return node_resources()[RANK]

    for node, leaf in {"n1": "east", "n2": "west", "n3": "east", "n4": "west"}.items():
        kubernetes_labels[node] = {"network.topology.nvidia.com/leaf": leaf, "nvidia.com/gpu.clique": "u.1"}
    assert sorted(kubernetes_labels, key=rank) in (["n1", "n3", "n2", "n4"], ["n2", "n4", "n1", "n3"])
    assert domains() == ["nvlink_domain_u.1"]

    assert rank("n5") > 0 and domains() == []
    assert "labels of node n5 cannot be read" in capsys.readouterr().err
