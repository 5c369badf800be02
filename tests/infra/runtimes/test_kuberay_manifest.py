import subprocess

import jsonschema
import pytest

from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.infra.jobs.runtime import JobRequest, Resources
from omnigrpo.infra.runtimes.kuberay.manifest import ray_job
from omnigrpo.infra.runtimes.kuberay.runtime import problems
from tests.support.kubernetes import manual, ray_job_definition


def job_for(folder, needs, module="stage", **changes):
    section = manual()[0]
    cluster = ClusterSettings(**section | {"kuberay": section["kuberay"] | changes})
    return ray_job(cluster, JobRequest("omnigrpo-stage", module, folder, resources=needs), ["keys"])


def closed(schema):
    """A definition's schema lets unknown fields pass, as the server drops them. This one refuses them."""
    if "properties" in schema:
        fields = {name: closed(field) for name, field in schema["properties"].items()}
        return schema | {"properties": fields, "additionalProperties": False}
    return schema | {"items": closed(schema["items"])} if "items" in schema else schema


def test_ray_jobs_fit_kuberays_schema_and_a_misspelt_field_does_not(tmp_path):
    (served,) = (found for found in ray_job_definition()["spec"]["versions"] if found["name"] == "v1")
    schema = jsonschema.Draft4Validator(closed(served["schema"]["openAPIV3Schema"]))
    for needs in (Resources(), Resources(1, 2), Resources(4, 8)):
        schema.validate(job_for(tmp_path, needs))
    with pytest.raises(jsonschema.ValidationError, match="'claimname' was unexpected"):
        volumes = {"/shared": {"persistentVolumeClaim": {"claimName": "a", "claimname": "a"}}}
        schema.validate(job_for(tmp_path, Resources(), volumes=volumes))


def test_each_stage_asks_for_its_own_resources(tmp_path):
    training, preparing = (
        job_for(tmp_path, it)["spec"]["rayClusterSpec"] for it in (Resources(4, 8), Resources())
    )
    (workers,) = training["workerGroupSpecs"]
    assert (workers["replicas"], workers["template"]) == (3, training["headGroupSpec"]["template"])
    (ray,) = workers["template"]["spec"]["containers"]
    assert ray["resources"]["limits"] == {
        "cpu": "64",
        "memory": "1024Gi",
        "nvidia.com/gpu": "8",
        "rdma/ib": "1",
    }
    assert (ray["imagePullPolicy"], ray["image"]) == ("Always", manual()[0]["image"])

    pod = preparing["headGroupSpec"]["template"]["spec"]
    assert (preparing["workerGroupSpecs"], pod["nodeSelector"]) == ([], {})
    assert pod["containers"][0]["resources"]["limits"] == {"cpu": "16", "memory": "128Gi"}


def test_the_entrypoint_keeps_its_log_its_exit_code_and_its_folders_name(tmp_path):
    folder = tmp_path / "it's $(touch no); a folder"
    folder.mkdir()
    (tmp_path / "stage.py").write_text("import sys; print(sys.argv[1]); sys.exit(3)")
    entrypoint = job_for(folder, Resources())["spec"]["entrypoint"]
    assert subprocess.run(entrypoint, shell=True, cwd=tmp_path).returncode == 3
    assert (folder / "log").read_text() == f"{folder}\n"


def test_all_that_is_missing_is_reported_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    image, cluster = problems(ClusterSettings(runtime="kuberay"))
    assert "cluster.image" in image and "KUBECONFIG" in cluster
