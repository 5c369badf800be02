"""Chooses the environment and the options with which vLLM starts."""

import os
import socket
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.rollouts.engines.vllm.sizes import LARGE_GPU_LIMITS, SHARED_GPU_LIMITS
from omnigrpo.core.rollouts.weight_sync import Rendezvous

# FlashInfer and DeepGEMM compile at first use, with nvcc. Hosts with and without it must take one path.
WITHOUT_NVCC = {
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


def import_vllm() -> Any:
    if find_spec("vllm") is None:
        raise UserError(
            "vLLM is not installed. Install omnigrpo[cuda], or set generation.engine to megatron."
        )
    # The engine's core stays in this process, so that a refit hands tensors over without serialising.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    # Asking torch whether there is a GPU starts CUDA's driver, which vLLM misses, and a fork then fails.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    for name, value in (WITHOUT_NVCC | {"VLLM_LOGGING_LEVEL": "ERROR"}).items():
        os.environ.setdefault(name, value)
    if torch.cuda.is_available():
        import triton

        # Inductor would move it into a folder for this replica and these options. Each evaluation and
        # training would then compile and tune the same Mamba kernels again.
        os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)
    else:
        # Even an eager engine compiles its sampler, which on a CPU takes a C++ compiler and minutes.
        torch.compiler.set_stance("force_eager")
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    import vllm

    return vllm


def join_replica(replica: int, rendezvous: Rendezvous, listener: socket.socket | None) -> None:
    """Make this process a rank of a replica, on the GPU that LOCAL_RANK names. vLLM adopts the world."""
    # Replicas that compile at the same time would write the same files.
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get("VLLM_CACHE_ROOT") or caches / "vllm")
    os.environ["VLLM_CACHE_ROOT"] = os.fspath(root / f"replica-{replica}")
    if rendezvous.size == 1:
        if listener:
            listener.close()
        return
    os.environ["RANK"] = str(rendezvous.rank)
    if gpu := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    store = rendezvous.store(listener)
    dist.init_process_group(
        "nccl" if gpu else "gloo", store=store, rank=rendezvous.rank, world_size=rendezvous.size
    )


def engine_options(
    family: Family,
    folder: Path,
    model: ModelSettings,
    generation: GenerationSettings,
    dtype: torch.dtype,
    load_weights: bool,
) -> dict[str, Any]:
    options: dict[str, Any] = {
        "dtype": dtype,
        "load_format": "auto" if load_weights else "dummy",
        "max_model_len": model.context,
        "tensor_parallel_size": generation.tp,
        "distributed_executor_backend": _executor(generation.tp),
        "logprobs_mode": f"{generation.logprobs}_logprobs",
        "generation_config": "vllm",  # the checkpoint's own sampling defaults must not apply unseen
        "worker_extension_cls": "omnigrpo.core.rollouts.engines.vllm.worker.RefitExtension",
        "disable_log_stats": True,
    }
    if family.tower:
        options |= {
            "limit_mm_per_prompt": {"image": generation.max_images, "video": 0, "audio": 0},
            "mm_processor_cache_gb": 0,  # its two sides fall out of step when the engine sleeps
            # Omni's pixels and its tower take their dtypes from these, not from the engine's.
            "hf_overrides": {"dtype": dtype, "text_config": {"dtype": dtype}},
            "skip_mm_profiling": True,
        }
    device = gpu_options(family, generation, dtype) if torch.cuda.is_available() else _cpu_options(generation)
    return options | device | family.engine_options(folder, model)


def _executor(tp: int) -> str:
    if tp == 1:
        return "uni"
    return "external_launcher" if dist.is_initialized() else "mp"  # `mp` starts the other ranks itself


def gpu_options(family: Family, generation: GenerationSettings, dtype: torch.dtype) -> dict[str, Any]:
    # vLLM compiles a model in pieces, and each takes its inputs' strides on trust. Inductor may pad a
    # product whose width is no multiple of 8, and return a slice with the padded stride: the next piece
    # then reads Mamba's gate from the wrong places. So nothing is padded, and strides are checked.
    inductor = {"shape_padding": False, "size_asserts": True}
    own_backends = filter(None, (layer.vllm_gpu_attention for layer in family.language.kinds))
    return {
        "gpu_memory_utilization": generation.gpu_memory_fraction,
        "enable_sleep_mode": generation.colocated,
        "moe_backend": "triton",  # the others reorder expert weights, which a refit in place would undo
        # These four keep FlashInfer out, which vLLM would otherwise take for attention and the delta net.
        "gdn_prefill_backend": "triton",
        "attention_backend": next(own_backends, "TRITON_ATTN" if dtype == torch.float32 else "FLASH_ATTN"),
        "enable_flashinfer_autotune": False,
        "max_cudagraph_capture_size": LARGE_GPU_LIMITS.sequences,  # on Hopper, its own graphs stop at half
        "compilation_config": {
            "pass_config": {"fuse_allreduce_rms": False},
            "inductor_compile_config": inductor,
        },
    }


def shared_gpu_options(generation: GenerationSettings, ranks: int) -> dict[str, Any]:
    """Return the options of one of `ranks` engine ranks that divide a GPU's share between them."""
    os.environ["VLLM_ALLREDUCE_USE_SYMM_MEM"] = "0"  # like the custom all-reduce, it needs a GPU for each
    share = generation.gpu_memory_fraction / ranks
    return {
        "disable_custom_all_reduce": True,
        "gpu_memory_utilization": share,
        # vLLM would size its cache by how much memory goes while it starts, to whichever process.
        "kv_cache_memory_bytes": int(share * torch.cuda.get_device_properties().total_memory),
        "max_num_seqs": SHARED_GPU_LIMITS.sequences,
        "max_num_batched_tokens": SHARED_GPU_LIMITS.tokens,
        "max_cudagraph_capture_size": SHARED_GPU_LIMITS.sequences,
    }


def _cpu_options(generation: GenerationSettings) -> dict[str, Any]:
    return {
        "enforce_eager": True,
        "kv_cache_memory_bytes": int(generation.cpu_cache_gib * 2**30),
        "max_num_batched_tokens": 1024,  # also bounds how many images go through the tower at once
        "block_size": 32,  # a group shares its prompt's whole blocks, and the default is longer than many
    }
