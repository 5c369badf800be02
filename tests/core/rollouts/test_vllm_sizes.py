"""What `plan` takes vLLM's cache and batches to be, against vLLM's own code."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from omnigrpo.core.hardware import GIB
from omnigrpo.core.rollouts.engines.vllm.sizes import BatchLimits, cache_blocks, default_limits
from tests.support.released import OMNI_30B

pytest.importorskip("vllm")

CONTEXT = 8192
KINDS = {layer.symbol: layer for layer in OMNI_30B.language.kinds}


def layer_specs(shape, tp):
    from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator
    from vllm.v1.kv_cache_interface import FullAttentionSpec, MambaSpec

    def attention(tokens):
        heads = max(KINDS["*"].kv_heads // tp, 1)
        return FullAttentionSpec(
            block_size=tokens, num_kv_heads=heads, head_size=KINDS["*"].head_dim, dtype=torch.bfloat16
        )

    specs = {"*": attention(16)}
    if "M" in shape.pattern:
        mamba = KINDS["M"]
        sizes = mamba.inner, mamba.groups, mamba.heads, mamba.head_dim, mamba.state_dim
        shapes = MambaStateShapeCalculator.mamba2_state_shape(tp, *sizes, 4)
        state = MambaSpec(block_size=CONTEXT, shapes=shapes, dtypes=(torch.bfloat16, torch.float32))
        while specs["*"].page_size_bytes < state.page_size_bytes:
            specs["*"] = attention(specs["*"].block_size + 16)
        specs["M"] = replace(state, page_size_padded=specs["*"].page_size_bytes)
    return {str(index): specs[kind] for index, kind in enumerate(shape.pattern) if kind in specs}


@pytest.mark.parametrize("tp", [1, 2, 8])
@pytest.mark.parametrize("pattern", [OMNI_30B.language.pattern, "M*M*M*M", "M***", "*E*E"])
def test_blocks_are_as_vllm_makes_them(pattern, tp):
    from vllm.v1.core.kv_cache_utils import _get_kv_cache_groups_uniform_page_size

    shape = replace(OMNI_30B.language, layers=tuple(KINDS[symbol] for symbol in pattern))
    groups = _get_kv_cache_groups_uniform_page_size(layer_specs(shape, tp))
    page = groups[0].kv_cache_spec.page_size_bytes
    ours = cache_blocks(shape, tp, 2, CONTEXT, 1024)
    assert ours.block_bytes == page * max(len(group.layer_names) for group in groups)
    assert ours.per_sequence == sum(-(-CONTEXT // group.kv_cache_spec.block_size) for group in groups)
    assert ours.least == (1024 if "M" in pattern else ours.per_sequence + 1)


@pytest.mark.parametrize(("name", "gib"), [("L40S", 44), ("A100", 79), ("H100", 79), ("B200", 178)])
def test_batch_limits_are_vllms_defaults(name, gib, monkeypatch):
    from vllm.engine import arg_utils
    from vllm.usage.usage_lib import UsageContext

    card = SimpleNamespace(
        get_device_total_memory=lambda: gib * GIB, get_device_name=lambda: name, is_tpu=bool, is_cpu=bool
    )
    monkeypatch.setattr(arg_utils, "current_platform", card)
    tokens, sequences = (each[UsageContext.LLM_CLASS] for each in arg_utils.EngineArgs.get_batch_defaults(1))
    assert default_limits(name, gib) == BatchLimits(sequences, tokens)
