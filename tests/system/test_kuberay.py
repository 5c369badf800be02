"""The `kuberay` runtime against a real API server, with our roles. The tests play the operator."""

import base64
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.jobs.runtime import JobError, JobRequest, JobStoppedError, Resources
from omnigrpo.infra.runtimes.kuberay.runtime import open_kuberay, problems
from omnigrpo.infra.services.service import HOST, free_port
from omnigrpo.tasks.stages.job_monitor import JobCallbacks
from omnigrpo.tasks.stages.keys import StageJob
from omnigrpo.tasks.stages.runner import open_runner
from tests.support.kubernetes import ROOT, control_plane, manual
from tests.support.processes import eventually
from tests.support.scripted_stage import ScriptedSpec

pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("ignore:Unverified HTTPS")]

JOBS, CORE = "/apis/ray.io/v1/namespaces/training/rayjobs", "/api/v1/namespaces/training"
DIGEST = "sha256:" + "ab" * 32
SECRET = "a-key-to-the-bucket"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as plane:
        plane.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "training"}})
        for thing in manual()[1]:
            plane.create(thing)
        for thing in yaml.safe_load_all((ROOT / "infra/worker/kubernetes.yaml").read_text()):
            plane.create(thing | {"metadata": thing["metadata"] | {"namespace": "training"}})
        yield plane


@pytest.fixture(autouse=True)
def as_the_flow(plane, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", plane.kubeconfig("flow", plane.token("training", "omnigrpo-worker")))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    yield
    eventually(
        lambda: not [*items(plane, JOBS), *items(plane, f"{CORE}/secrets"), *items(plane, f"{CORE}/pods")]
    )


@pytest.fixture
def cluster(session_home):
    def with_changes(**changes):
        section = manual()[0]
        section["kuberay"]["volumes"][str(session_home)] = {"hostPath": {"path": str(session_home)}}
        return ClusterSettings(**section | {"kuberay": section["kuberay"] | changes})

    return with_changes


@pytest.fixture
def build(plane, tmp_path):
    """Starts a stage as a flow does, and gives its future and its log."""
    fields = {"recipe": Recipe(), "control": tmp_path}
    module, needs = "tests.support.scripted_stage", Resources(4, 8)
    stage_job = StageJob("scripted", {"test": str(tmp_path)}, module, ScriptedSpec, fields, resources=needs)
    log = []

    def run(cluster):
        with open_runner(cluster) as runner:
            return runner.build(stage_job, "scripted", JobCallbacks(log=log.append))

    with ThreadPoolExecutor() as pool:
        yield lambda cluster: (pool.submit(run, cluster), log)
        left = items(plane, JOBS)
        plane.http.delete(JOBS)  # or a failed test would wait for its stage
    assert all(job["metadata"].get("deletionTimestamp") for job in left)


def items(plane, path):
    return plane.http.get(path).json()["items"]


def the_job(plane):
    (job,) = eventually(lambda: items(plane, JOBS))
    return job


def set_status(plane, job, phase, **status):
    status |= {"jobDeploymentStatus": phase, "rayClusterName": job["metadata"]["name"]}
    plane.patch(f"{JOBS}/{job['metadata']['name']}/status", {"status": status})


def make_pods(plane, job):
    name, ray = job["metadata"]["name"], job["spec"]["rayClusterSpec"]
    owner = {"apiVersion": "ray.io/v1", "kind": "RayJob", "name": name, "uid": job["metadata"]["uid"]}
    ours = {"namespace": "training", "ownerReferences": [owner]}
    for role, group in {"head": ray["headGroupSpec"], "worker": ray["workerGroupSpecs"][0]}.items():
        labels = {"ray.io/cluster": name, "ray.io/node-type": role}
        metadata = group["template"]["metadata"] | ours | {"name": role, "labels": labels}
        plane.create(group["template"] | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata})
    set_status(plane, job, "Initializing")


def test_a_stage_waits_in_its_queue_runs_and_leaves_nothing(plane, cluster, build):
    future, log = build(cluster())
    job = the_job(plane)
    (secret,) = eventually(lambda: items(plane, f"{CORE}/secrets"))
    assert base64.b64decode(secret["data"]["AWS_SECRET_ACCESS_KEY"]).decode() == SECRET
    assert secret["metadata"]["name"] in json.dumps(job["spec"])
    assert SECRET not in json.dumps(job)

    set_status(plane, job, "Suspended")
    eventually(lambda: "waits in its queue" in "".join(log))
    make_pods(plane, job)
    pulled = {"name": "ray", "imageID": f"registry.example.com/omnigrpo@{DIGEST}", "image": "omnigrpo"}
    plane.patch(f"{CORE}/pods/head/status", {"status": {"containerStatuses": [pulled]}})
    set_status(plane, job, "Running", jobStatus="RUNNING")
    subprocess.run(job["spec"]["entrypoint"], shell=True, check=True)
    set_status(plane, job, "Complete", jobStatus="SUCCEEDED")

    summary = future.result().summary
    assert (summary["attempts"], summary["made_by"]["image_digest"]) == (1, DIGEST)
    assert "".join(log).count("working") == 1


def test_a_failed_job_tells_why_and_a_deleted_one_is_stopped(plane, cluster, build):
    future, _ = build(cluster())
    set_status(plane, the_job(plane), "Failed", reason="AppFailed", message="The head ran out of memory")
    with pytest.raises(JobError, match="ran out of memory"):
        future.result()
    eventually(lambda: not items(plane, JOBS))

    future, _ = build(cluster(secrets=["mine"]))
    job = the_job(plane)
    assert '"secretRef": {"name": "mine"}' in json.dumps(job)
    plane.http.delete(f"{JOBS}/{job['metadata']['name']}")
    with pytest.raises(JobStoppedError):
        future.result()


def test_pods_that_fit_no_node_fail_in_a_bounded_time(plane, cluster, build):
    future, _ = build(cluster(start_seconds=15))
    make_pods(plane, the_job(plane))
    with pytest.raises(UserError, match=r"'nvidia.com/gpu': '8'.* in 15 s: no nodes available"):
        future.result()
    assert not items(plane, JOBS)


def test_one_key_is_one_job_until_that_ends(plane, cluster, session_home):
    request = JobRequest("omnigrpo-twice", "nothing", session_home)
    with open_kuberay(cluster()) as first, open_kuberay(cluster()) as second, ThreadPoolExecutor() as pool:
        assert first.attach(request.key) is None
        list(pool.map(lambda runtime: runtime.submit(request), (first, second)))
        earlier = the_job(plane)
        assert second.attach(request.key).status() == "pending"

        set_status(plane, earlier, "Failed")  # with no flow to delete it
        assert first.attach(request.key) is None
        job = first.submit(request)
        assert the_job(plane)["metadata"]["uid"] != earlier["metadata"]["uid"]
        job.cancel()
        assert (job.status(), items(plane, JOBS)) == ("stopped", [])


def test_plan_hears_what_the_server_would_refuse(plane, cluster, monkeypatch):
    assert (problems(cluster()), items(plane, JOBS)) == ([], [])
    assert "unknown field" in problems(cluster(tolerations=[{"kye": "gpu"}]))[0]
    assert "Grant the role" in problems(cluster(namespace="default"))[0]
    monkeypatch.setenv("KUBECONFIG", plane.kubeconfig("lost", "token", f"https://{HOST}:{free_port()}"))
    assert "Cannot reach Kubernetes" in problems(cluster())[0]


def test_the_jobs_account_may_read_nodes_and_the_flows_may_not(plane):
    plane.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "one"}})

    def status(account):
        headers = {"Authorization": f"Bearer {plane.token('training', account)}"}
        return plane.http.get("/api/v1/nodes/one", headers=headers).status_code

    assert (status("omnigrpo-job"), status("omnigrpo-worker")) == (200, 403)
    plane.http.delete("/api/v1/nodes/one")
