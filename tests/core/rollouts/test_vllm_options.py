"""The options for GPUs, as vLLM's own code reads them."""

import os

import pytest
import torch

from omnigrpo.core.layers.moe.spec import MoeSpec
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.rollouts.engines.vllm.expert_tuning import tune_experts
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


def test_vllm_takes_the_tiles_that_tuning_found_fastest(monkeypatch, tmp_path):
    import_vllm().envs.disable_envs_cache()  # an earlier test's engine has frozen vLLM's variables
    from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs, try_get_optimal_moe_config

    def seconds(batch, tiles):
        return abs(tiles["BLOCK_SIZE_M"] - batch / 8) + abs(tiles["BLOCK_SIZE_K"] - 256)

    monkeypatch.setattr(os, "environ", dict(os.environ))
    layer = next(it for it in OMNI_30B.language.kinds if isinstance(it, MoeSpec))
    tune_experts(layer, tmp_path, seconds)
    tune_experts(layer, tmp_path, lambda *_: pytest.fail("tuned twice"))
    get_moe_configs.cache_clear()
    shapes = (128, layer.width, layer.hidden), (128, layer.hidden, layer.width)
    chosen = [try_get_optimal_moe_config(*shapes, layer.top_k, None, batch) for batch in (250, 500)]
    assert [(it["BLOCK_SIZE_M"], it["BLOCK_SIZE_K"]) for it in chosen] == [(32, 256), (64, 256)]
    get_moe_configs.cache_clear()
