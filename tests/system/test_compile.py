"""Triton's kernels compile for each GPU at the released models' widths, and fit it. Nothing is launched."""

from functools import partial
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from omnigrpo.core.families.registry import family_of, random_config
from omnigrpo.core.kernels.norms import NormWeights
from omnigrpo.core.kernels.segments import ROOT, Cursors, Segments
from omnigrpo.core.layers.adapter import Factors
from omnigrpo.core.layers.attention.cuda.decode import fast_attend_to_cache
from omnigrpo.core.layers.attention.cuda.heads import fast_prepare_heads
from omnigrpo.core.layers.attention.spec import AttentionSpec
from omnigrpo.core.layers.delta_net.cuda.decode import fast_delta_step
from omnigrpo.core.layers.delta_net.cuda.scan import fast_delta_scan
from omnigrpo.core.layers.delta_net.spec import DeltaNetSpec
from omnigrpo.core.layers.latent_attention.cuda.decode import fast_attend_to_latents
from omnigrpo.core.layers.latent_attention.spec import LatentAttentionSpec
from omnigrpo.core.layers.mamba.cuda.decode import fast_mamba_step
from omnigrpo.core.layers.mamba.cuda.mamba import fast_mamba_scan
from omnigrpo.core.layers.mamba.spec import MambaSpec
from omnigrpo.core.layers.moe.cuda.decode import fast_decode_experts
from omnigrpo.core.layers.moe.cuda.experts import fast_experts
from omnigrpo.core.layers.moe.cuda.fp8 import fp8_experts
from omnigrpo.core.layers.moe.spec import MoeSpec
from omnigrpo.core.layers.spec import CacheLayout
from omnigrpo.core.layers.state import (
    DeltaState,
    DeltaWeights,
    Fp8Experts,
    KeyValues,
    MambaState,
    ScanWeights,
    Softmax,
)
from omnigrpo.core.precision.cuda.blackwell import BlockScaled
from omnigrpo.core.precision.cuda.fp8 import Fp8
from omnigrpo.core.precision.formats import FORMATS

pytestmark = pytest.mark.system

# Compute capability, and the KiB of shared memory that one program may have.
GPUS = {"A100": (80, 163), "L40S": (89, 99), "H100": (90, 227), "B200": (100, 227), "RTX 5090": (120, 99)}
TENSOR_MEMORY_COLUMNS = 512
MODELS = ("omni-30b", "qwen3-vl-2b", "qwen3.5-4b", "qwen3-moe-slice", "gpt-oss-slice", "deepseek-v3-slice")
LAYERS = [(name, spec) for name in MODELS for spec in family_of(random_config(name)).language.kinds]
EXPERTS = "omnigrpo.core.layers.moe.cuda"
ROWS, ROW = 16, Segments((128, 64, 64), (ROOT, 0, 0))


def each_layer(kind):
    found = [pytest.param(spec, id=name) for name, spec in LAYERS if isinstance(spec, kind)]
    assert found
    return pytest.mark.parametrize("spec", found)


@pytest.fixture(params=GPUS)
def gpu(request, monkeypatch):
    """Turns every launch into a compilation for this GPU. `assert_fits` checks the kernels since."""
    (capability, shared_kib), kernels, launch = GPUS[request.param], [], JITFunction.run
    pretended = SimpleNamespace(
        get_current_device=lambda: request.param,  # Triton keeps compiled kernels by device
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(driver, "_active", pretended)
    monkeypatch.setattr(f"{EXPERTS}.experts.is_hopper", lambda _: capability == 90)
    for module in ("fp8_products", "weight_gradient"):
        monkeypatch.setattr(f"{EXPERTS}.{module}.has_small_shared_memory", lambda _: shared_kib == 99)
    monkeypatch.setattr(
        JITFunction, "run", lambda *args, **named: kernels.append(launch(*args, **named | {"warmup": True}))
    )

    def assert_fits():
        assert kernels
        assert not {it.name: it.metadata.shared for it in kernels if it.metadata.shared > shared_kib * 1024}
        assert not [it.name for it in kernels if (it.metadata.tmem_size or 0) > TENSOR_MEMORY_COLUMNS]

    return SimpleNamespace(major=capability // 10, assert_fits=assert_fits)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def integers(*shape):
    return empty(*shape, dtype=torch.long)


def cache_of(kind, spec):
    tensors = [empty(ROWS, *it.shape) for it in spec.cache(CacheLayout())]
    return kind(*tensors, integers(len(tensors)))


def cursors():
    return Cursors(*(integers(ROWS) for _ in range(4)), integers(ROWS, 40))


def forward_and_backward(function, *inputs):
    out = function(*(it.requires_grad_() for it in inputs))
    out.backward(torch.empty_like(out))


def expert_weights(spec, rank):
    shapes = [weight.shape for weight in spec.expert.weights]
    factors = [Factors(empty(16, rank, inputs), empty(16, outputs, rank), 1.0) for outputs, inputs in shapes]
    return [empty(16, *it) for it in shapes], factors if rank else None


@each_layer(AttentionSpec)
def test_attention(gpu, spec):
    heads, width = empty(ROWS, spec.kv_heads, spec.heads // spec.kv_heads + 2, spec.head_dim), spec.head_dim
    norms = [NormWeights(empty(width), 1e-6, True)] * 2 if spec.qk_norm else None
    cos_sin = spec.rope and [empty(ROWS, 1, int(width * spec.rope.share) // 2, dtype=torch.float32)] * 2
    qkv = fast_prepare_heads(heads[:, :, :-2], heads[:, :, -2], heads[:, :, -1], norms, cos_sin)
    softmax = Softmax(None, spec.window, empty(spec.heads) if spec.sinks else None)
    fast_attend_to_cache(
        *qkv, KeyValues(empty(9, 64, 2, spec.kv_heads, width), integers(1)), cursors(), softmax
    )
    gpu.assert_fits()


@each_layer(LatentAttentionSpec)
def test_latent_attention(gpu, spec):
    width = sum(spec.down_widths[1:])
    q, cache = empty(ROWS, spec.heads, width), KeyValues(empty(9, 64, 1, 1, width), integers(1))
    fast_attend_to_latents(q, empty(ROWS, 1, width), cache, cursors(), spec.kv_lora_rank, 0.1)
    gpu.assert_fits()


@each_layer(MambaSpec)
def test_mamba(gpu, spec):
    state = cache_of(MambaState, spec)
    channels, by_head = state.windows.shape[2], [empty(spec.heads, dtype=torch.float32) for _ in range(3)]
    zxbcdt = empty(ROW.total, spec.heads * spec.head_dim + channels + spec.heads)
    weights = ScanWeights(empty(channels, 4), empty(channels), *by_head)
    fast_mamba_step(zxbcdt[:ROWS], weights, state, cursors())
    sizes = {"groups": spec.groups, "head_dim": spec.head_dim, "state_dim": spec.state_dim}
    forward_and_backward(lambda *it: fast_mamba_scan(*it, **sizes, segments=ROW)[0], zxbcdt, *weights)
    gpu.assert_fits()


@each_layer(DeltaNetSpec)
def test_the_delta_net(gpu, spec):
    heads, state = spec.value_heads, cache_of(DeltaState, spec)
    weights = DeltaWeights(empty(spec.channels, 4), empty(heads), empty(heads))
    fast_delta_step(empty(ROWS, spec.channels), *empty(2, ROWS, heads), weights, spec, state, cursors())
    gates = [empty(ROW.total, heads, dtype=torch.float32) for _ in range(2)]
    inputs = empty(ROW.total, spec.channels), *gates, weights.conv_weight
    forward_and_backward(lambda *it: fast_delta_scan(*it, spec, ROW)[0], *inputs)
    gpu.assert_fits()


@each_layer(MoeSpec)
@pytest.mark.parametrize("rank", [0, 16, 64, 128, 256])
def test_experts(gpu, spec, rank):
    weights, adapters = expert_weights(spec, rank)
    x, chosen = empty(256, spec.hidden), integers(256, spec.top_k)
    probs, bias = empty(*chosen.shape, dtype=torch.float32), empty(*weights[0].shape[:2])
    rest = spec.activation, adapters, bias if spec.biased else None
    parts = [(it.to(torch.float8_e4m3fn), empty(*it.shape[:2], dtype=torch.float32)) for it in weights]
    copies = [Fp8Experts(*parts[0], *parts[1], integers(4))] * (gpu.major >= FORMATS["fp8"].first_capability)
    for fp8, tokens in product([None, *copies], (4, 32, len(x))):  # a tile of each size
        fast_decode_experts(x[:tokens], chosen[:tokens], probs[:tokens], *weights, *rest[:2], fp8, rest[2])
    forward_and_backward(lambda x, *it: fast_experts(x, chosen, *it, *rest), x, probs, *weights)
    gpu.assert_fits()


@each_layer(MoeSpec)
def test_low_precision(gpu, spec):
    if gpu.major < FORMATS["fp8"].first_capability:
        pytest.skip("it has no low precision")
    weights, chosen = expert_weights(spec, 0)[0], integers(256, spec.top_k)
    experts = partial(fp8_experts, activation=spec.activation, arithmetic=Fp8(FORMATS["fp8"]))
    inputs = empty(256, spec.hidden), empty(*chosen.shape, dtype=torch.float32), *weights
    forward_and_backward(lambda x, *it: experts(x, chosen, *it), *inputs)
    for name in ("mxfp8", "nvfp4"):
        for role in ("input", "weight", "gradient"):
            BlockScaled(FORMATS[name]).cast_both(empty(256, spec.hidden), role)
    gpu.assert_fits()
