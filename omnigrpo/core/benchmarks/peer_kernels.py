"""Gives transformers its fastest GPU kernels, for the benchmarks in which it is the peer."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec, module_from_spec
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationMixin
from transformers.models.nemotron_h import modeling_nemotron_h
from transformers.models.qwen3_5 import modeling_qwen3_5

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.layers.delta_net.spec import DeltaNetSpec
from omnigrpo.core.layers.mamba.spec import MambaSpec


@contextmanager
def fast_kernels(family: Family, device: torch.device) -> Iterator[None]:
    """Patch in mamba_ssm's scan and fla's convolution, and keep grouped expert matmuls in decoding."""
    if device.type != "cuda":
        yield
        return
    with ExitStack() as patches:
        patches.enter_context(patch.object(GenerationMixin, "_optimize_model_for_decode", _while_decoding))
        # Past the usual limit, FlexAttention would run unfused for a new micro-batch size.
        patches.enter_context(torch._dynamo.config.patch(recompile_limit=64))
        if MambaSpec.symbol in family.language.pattern:
            patches.enter_context(patch.multiple(modeling_nemotron_h, **_mamba_kernels()))
        if DeltaNetSpec.symbol in family.language.pattern:
            patches.enter_context(patch.object(modeling_qwen3_5, "causal_conv1d_fn", _fla_convolution()))
        yield


def _fla_convolution() -> Any:
    if not find_spec("fla"):
        raise UserError(
            "The peer needs its delta rule. Install it with `uv pip install flash-linear-attention`."
        )
    import fla.ops.gated_delta_rule  # noqa: F401  transformers would hide an error here, and run slowly
    from fla.modules.causal_conv1d import causal_conv1d

    return lambda x, weight, bias, activation, **_: (
        causal_conv1d(x.mT, weight, bias, activation=activation)[0].mT
    )


def _while_decoding(_model: Any) -> Any:
    """Replace transformers' decoding mode, which copies experts per token and replans cuDNN per length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _mamba_kernels() -> dict[str, Any]:
    if not (spec := find_spec("mamba_ssm")):
        raise UserError(
            "The peer needs mamba_ssm's scan. Install it with `MAMBA_FORCE_BUILD=TRUE "
            "MAMBA_SKIP_CUDA_BUILD=TRUE uv pip install --no-deps --no-build-isolation mamba-ssm`."
        )
    # The package's __init__ imports its compiled extension, which the Triton kernels do not need.
    sys.modules.setdefault("mamba_ssm", module_from_spec(spec))
    from mamba_ssm.ops.triton.selective_state_update import selective_state_update
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    kernels = {
        "mamba2_chunk_scan": _ignoring_extras(mamba_chunk_scan_combined),
        "mamba2_selective_state_update": _ignoring_extras(selective_state_update),
    }
    if not find_spec("causal_conv1d"):  # without it, mamba_ssm's fused convolution and scan cannot run
        kernels["mamba2_split_conv1d_scan_combined"] = lambda *_, **__: None
    return kernels


def _ignoring_extras(kernel: Any) -> Any:
    """Wrap a kernel to drop the keyword arguments that it does not take, as transformers' wrapper does."""
    known = inspect.signature(kernel).parameters
    return lambda *args, **kwargs: kernel(*args, **{key: kwargs[key] for key in kwargs if key in known})
