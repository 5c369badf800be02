"""The files for a worker. Neither systemd nor Kubernetes runs here, so each is held to its own checker."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import omnigrpo.infra

FOLDER = Path(omnigrpo.infra.__file__).parent / "worker"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
@pytest.mark.parametrize("name", ["omnigrpo-worker.service", "omnigrpo-up.service"])
def test_systemd_finds_nothing_wrong_with_a_unit(name, tmp_path):
    unit = (FOLDER / name).read_text().replace("%h/omnigrpo/.venv/bin", str(Path(sys.executable).parent))
    (tmp_path / name).write_text(unit)
    checked = subprocess.run(["systemd-analyze", "verify", tmp_path / name], capture_output=True, text=True)
    assert (checked.returncode, [line for line in checked.stderr.splitlines() if name in line]) == (0, [])


def test_every_field_of_the_manifest_is_one_that_kubernetes_has():
    from kubernetes.client import ApiClient

    client = ApiClient()
    for document in yaml.safe_load_all((FOLDER / "kubernetes.yaml").read_text()):
        # The client's models drop the fields that they do not know.
        model = client.deserialize(json.dumps(document), f"V1{document['kind']}", "application/json")
        assert client.sanitize_for_serialization(model) == document
