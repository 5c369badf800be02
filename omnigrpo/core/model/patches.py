"""Every patch to megatron-core and what it assumes of torch. They apply in memory, to this process only."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.fusions import fused_embedding_wgrad
from megatron.core.optimizer import clip_grads
from megatron.core.ssm import mamba_mixer
from megatron.core.tensor_parallel import layers as megatron_layers
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.utils import local_multi_tensor_applier

from omnigrpo.core.kernels.gradients import add_product
from omnigrpo.core.layers.mamba.module import GroupedNorm
from omnigrpo.core.patching import replace_attribute


@functools.cache
def patch_megatron() -> None:
    _run_mamba_without_mamba_ssm()
    _do_without_apex()
    _add_embedding_gradients_in_place()
    if not torch.cuda.is_available():
        _point_cuda_at_the_cpu()
        _share_equal_groups()
        # Megatron compiles its small fusions, which on a CPU takes a C++ compiler and minutes.
        torch.compiler.set_stance("force_eager")


def _run_mamba_without_mamba_ssm() -> None:
    """The mixer takes our scan through its spec, but still demands mamba_ssm and takes its norm from it."""
    replace_attribute(mamba_mixer, "HAVE_MAMBA_SSM", True)
    replace_attribute(mamba_mixer, "ExtendedRMSNorm", GroupedNorm)
    replace_attribute(mamba_mixer, "_check_mamba_sequence_packing_support", lambda **_: (True, None))


def _do_without_apex() -> None:
    """Without Apex, Megatron adds up weight gradients in a second pass, and waits for each tensor's norm."""

    def add_weight_gradient(inputs: torch.Tensor, grad: torch.Tensor, total: torch.Tensor) -> None:
        add_product(total, grad.T, inputs)

    def norm(_chunk: int, _flag: Any, lists: list[list[torch.Tensor]], _per_tensor: bool) -> tuple[Any, None]:
        return torch.nn.utils.get_total_norm(lists[0]).view(1), None

    replace_attribute(megatron_layers, "_grad_accum_fusion_available", True)
    megatron_layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
        wgrad_gemm_accum_fp32=add_weight_gradient
    )
    replace_attribute(clip_grads, "l2_norm_impl", norm)
    replace_attribute(clip_grads, "multi_tensor_applier", local_multi_tensor_applier)


def _add_embedding_gradients_in_place() -> None:
    """Megatron's kernel compiles anew as lengths change, and its fallback writes the whole vocabulary."""

    def add_rows(ids: torch.Tensor, grad: torch.Tensor, total: torch.Tensor) -> None:
        total.index_add_(0, ids.flatten(), grad.flatten(0, -2).float())

    replace_attribute(fused_embedding_wgrad, "can_accumulate_embedding_wgrad", lambda *_: True)
    replace_attribute(fused_embedding_wgrad, "accumulate_embedding_wgrad", add_rows)


def _share_equal_groups() -> None:
    """Megatron makes some thirty groups of only a few kinds, and each of gloo's polls in a thread."""
    create, destroy = parallel_state.create_group, parallel_state.destroy_model_parallel
    groups: dict[tuple[int, ...], Any] = {}

    def create_once(ranks: Sequence[int], *args: Any, **kwargs: Any) -> Any:
        if (key := tuple(ranks)) not in groups:
            groups[key] = create(ranks, *args, **kwargs)
        return groups[key]

    def destroy_and_forget() -> None:
        groups.clear()
        destroy()

    replace_attribute(parallel_state, "create_group", create_once)
    replace_attribute(parallel_state, "destroy_model_parallel", destroy_and_forget)


class _NoStream:
    """A stream or an event where all work is synchronous."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> type["_NoStream"]:
        return _NoStream


def _point_cuda_at_the_cpu() -> None:
    """Megatron names CUDA wherever it allocates, synchronises or forks a random state."""
    for name in ("Stream", "Event", "current_stream", "default_stream", "synchronize"):
        replace_attribute(torch.cuda, name, _NoStream)
    replace_attribute(torch.cuda, "stream", lambda _: contextlib.nullcontext())
    replace_attribute(torch.cuda, "current_device", lambda: torch.device("cpu"))
    replace_attribute(torch.cuda, "is_current_stream_capturing", lambda: False)
    # With no dropout, and every weight loaded, nothing draws from the device's random state.
    for owner, name in ((torch.cuda, "get_rng_state"), (megatron_random, "_get_cuda_rng_state")):
        replace_attribute(owner, name, lambda *_, **__: torch.empty(0))
    replace_attribute(megatron_random, "_set_cuda_rng_state", lambda *_, **__: None)
    replace_attribute(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor)
    replace_attribute(torch.Tensor, "type", _with_cuda_type_names(torch.Tensor.type))
    # At its first use, `with torch.device(...)` notes for good which functions make tensors. It must note
    # torch's own, which are the ones that it is shown, and not our wrappers.
    with torch.device("meta"):
        torch.empty(0)
    for name in ("zeros", "empty", "tensor"):
        replace_attribute(torch, name, _on_the_cpu(getattr(torch, name)))


def _with_cuda_type_names(original: Callable[..., Any]) -> Callable[..., Any]:
    """The optimizer sorts parameters by comparing `type()` with 'torch.cuda.FloatTensor' and the like."""

    def type_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    return type_


def _on_the_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return create
