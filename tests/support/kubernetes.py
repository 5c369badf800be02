"""A real Kubernetes control plane on loopback. It has no nodes, and no KubeRay operator."""

import contextlib
import os
import re
import secrets
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from omnigrpo.infra.services.service import HOST, free_port
from tests.support.processes import eventually

ROOT = Path(__file__).parents[2]
PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "openssl")


def ray_job_definition():
    file = Path(os.environ.get("KUBERAY_CRD") or ROOT.parent / "shared/data/kuberay-rayjob-crd.yaml")
    if not file.exists():
        pytest.skip("needs KubeRay's ray.io_rayjobs.yaml in KUBERAY_CRD")
    return yaml.load(file.read_text(), yaml.CSafeLoader)


def manual():
    """The `cluster` section and the roles, as the manual gives them."""
    section = (ROOT / "docs/clusters.md").read_text().partition("\n## Kubernetes")[2].partition("\n## ")[0]
    recipe, roles = re.findall(r"```yaml\n(.*?)```", section, re.DOTALL)
    return yaml.safe_load(recipe)["cluster"], list(yaml.safe_load_all(roles))


def kubeconfig(file, token, url):
    settings = {
        "clusters": [{"name": "test", "cluster": {"server": url, "insecure-skip-tls-verify": True}}],
        "users": [{"name": file.name, "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": file.name}}],
        "current-context": "test",
    }
    file.write_text(yaml.safe_dump(settings))
    return str(file)


class ControlPlane:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.url, self._token = f"https://{HOST}:{free_port()}", secrets.token_hex(16)
        headers = {"Authorization": f"Bearer {self._token}"}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, verify=False, trust_env=False, timeout=60
        )

    def create(self, thing, **query):
        root = "/api/v1" if thing["apiVersion"] == "v1" else f"/apis/{thing['apiVersion']}"
        if namespace := thing["metadata"].get("namespace"):
            root += f"/namespaces/{namespace}"
        query["fieldValidation"] = "Strict"
        answer = self.http.post(f"{root}/{thing['kind'].lower()}s", json=thing, params=query)
        assert answer.is_success, answer.text
        return answer.json()

    def patch(self, path, change):
        merging = {"Content-Type": "application/merge-patch+json"}
        self.http.patch(path, json=change, headers=merging).raise_for_status()

    def token(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.http.post(path, json={"spec": {}}).json()["status"]["token"]

    def kubeconfig(self, name, token, url=None):
        return kubeconfig(self.folder / name, token, url or self.url)

    def start(self, definition):
        store, key = f"http://{HOST}:{free_port()}", self.folder / "key.pem"
        subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters")
        urls = [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
        self._run("etcd", *urls, f"--listen-peer-urls=http://{HOST}:{free_port()}", "--unsafe-no-fsync")
        self._run(
            "kube-apiserver",
            *(f"--etcd-servers={store}", "--cert-dir=.", f"--secure-port={self.url.rpartition(':')[2]}"),
            *(f"--bind-address={HOST}", f"--advertise-address={HOST}", "--endpoint-reconciler-type=none"),
            *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC", "--service-account-issuer=test"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        )
        eventually(lambda: self._answers("/readyz"))
        self.create(definition)
        eventually(lambda: self._answers("/apis/ray.io/v1/rayjobs"))
        common = [f"--kubeconfig={self.kubeconfig('admin', self._token)}", "--leader-elect=false"]
        self._run("kube-controller-manager", *common, "--secure-port=0", "--controllers=garbagecollector")
        self._run("kube-scheduler", *common, "--secure-port=0")

    def _answers(self, path):
        with contextlib.suppress(httpx.HTTPError):
            return self.http.get(path).is_success

    def _run(self, *command):
        with (self.folder / f"{command[0]}.log").open("w") as log:
            process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)


@contextlib.contextmanager
def control_plane(folder):
    if not all(map(shutil.which, PROGRAMS)):
        pytest.fail("needs conda-forge's kubernetes-server and etcd on PATH")
    with contextlib.ExitStack() as stack:
        plane = ControlPlane(folder, stack)
        plane.start(ray_job_definition())
        yield plane
