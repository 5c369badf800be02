"""The CUDA image builds, and every stage imports in it. This needs no GPU."""

import json

import pytest

from tests.support import podman

pytestmark = [pytest.mark.system, pytest.mark.timeout(3600)]

# All of the package, as the stages import vLLM, Megatron and the kernels only once they need them.
IMPORTS = """
import importlib, importlib.metadata, json, os, pkgutil
import omnigrpo, torch
errors = {}
for module in pkgutil.walk_packages(omnigrpo.__path__, "omnigrpo.", onerror=lambda name: None):
    if not module.name.endswith("__main__") and ".benchmarks." not in module.name:
        try:
            errors[module.name] = importlib.import_module(module.name) and None
        except Exception as error:
            errors[module.name] = repr(error)
builds = importlib.metadata.packages_distributions()["vllm"]
print(json.dumps({"errors": errors, "user": os.getuid(), "cuda": torch.version.cuda, "vllm": builds}))
"""
LIBRARIES = """
import json, pathlib, re, subprocess, sysconfig
packages = pathlib.Path(sysconfig.get_path("purelib"))
kernels = list(packages.glob("vllm/**/*.so"))
listing = subprocess.run(["ldd", *kernels], capture_output=True, text=True).stdout
in_wheels = {file.name for file in packages.rglob("lib*.so*")}
unfound = set(re.findall(r"(\\S+) => not found", listing)) - in_wheels
print(json.dumps({"kernels": len(kernels), "unfound": sorted(unfound)}))
"""
STAGES = ("convert", "prepare", "sft", "train", "export", "evaluate", "publish", "doctor.main")


@pytest.fixture(scope="module")
def in_image():
    image = podman.build("cuda", "omnigrpo:cuda")

    def run(program):
        printed = podman.podman("run", "--rm", "--network=none", image, "python", "-c", program)
        return json.loads(printed.splitlines()[-1])

    return run


def test_every_stage_imports_in_the_cuda_image(in_image):
    found = in_image(IMPORTS)
    print(len(found["errors"]), "modules")
    assert {name: error for name, error in found["errors"].items() if error} == {}
    assert {f"omnigrpo.pipelines.{stage}" for stage in STAGES} <= found["errors"].keys()
    assert (found["user"], found["cuda"], found["vllm"]) == (1000, "13.0", ["vllm"])


def test_vllms_kernels_need_nothing_from_the_host_but_the_driver(in_image):
    found = in_image(LIBRARIES)
    assert found["kernels"] and found["unfound"] == ["libcuda.so.1"]
