"""The options for GPUs, as vLLM's own code reads them."""

import os

import pytest
import torch

from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.rollouts.engines.vllm.options import WITHOUT_NVCC, gpu_options, import_vllm
from tests.support.released import OMNI_30B

pytest.importorskip("vllm")


def test_nothing_that_compiles_with_nvcc_is_left_on(monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k not in WITHOUT_NVCC})
    monkeypatch.setattr(torch.compiler, "set_stance", lambda _: None)
    from vllm.envs import environment_variables

    def switched_on():
        return {name for name in WITHOUT_NVCC if environment_variables[name]()}

    assert "VLLM_ALLREDUCE_USE_FLASHINFER" in switched_on()
    arguments = import_vllm().EngineArgs(**gpu_options(OMNI_30B, GenerationSettings(tp=8), torch.bfloat16))
    assert switched_on() == set()
    assert arguments.compilation_config.pass_config.fuse_allreduce_rms is False
    assert arguments.enable_flashinfer_autotune is False


def test_engines_with_compile_caches_of_their_own_share_tritons(monkeypatch, tmp_path):
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    import_vllm()
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != "TRITON_CACHE_DIR"})

    def folders():
        for engine in ("training", "evaluation"):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / engine)
            yield triton_cache_dir(0)

    assert len(set(folders())) == 2
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    import_vllm()
    assert len(set(folders())) == 1


def test_inductor_knows_the_settings_that_keep_strides_whole():
    from torch._inductor import config

    options = gpu_options(OMNI_30B, GenerationSettings(), torch.bfloat16)
    with config.patch(options["compilation_config"]["inductor_compile_config"]):
        assert (config.shape_padding, config.size_asserts) == (False, True)
