"""The CUDA image builds, and every stage imports in it. This needs no GPU."""

import pytest

from tests.support import podman

pytestmark = [pytest.mark.system, pytest.mark.timeout(3600)]

PROGRAM = """
import importlib, importlib.metadata, os, sys
for module in sys.argv[1:]:
    importlib.import_module(module)
import torch
print(os.getuid(), torch.version.cuda, *importlib.metadata.packages_distributions()["vllm"])
"""
# The stages import these only once they need them.
LATE = ["omnigrpo.core.training.checkpoint_trainer", "omnigrpo.core.generation.vllm.engine"]


def test_every_stage_imports_in_the_cuda_image():
    programs = [file.stem for file in (podman.ROOT / "pipelines").glob("[!_]*.py")]
    assert {"convert", "prepare", "train", "export", "evaluate", "publish"} <= set(programs)
    modules = [*(f"omnigrpo.pipelines.{name}" for name in programs), *LATE, "omnigrpo.flows.grpo"]
    image = podman.build("cuda", "omnigrpo:cuda")
    printed = podman.podman("run", "--rm", "--network=none", image, "python", "-c", PROGRAM, *modules)
    assert printed.splitlines()[-1].split() == ["1000", "13.0", "vllm"]
