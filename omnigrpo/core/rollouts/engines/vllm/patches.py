"""Every patch to vLLM. They apply in memory, in the processes that hold our engines' models."""

from collections.abc import Callable, Iterator
from functools import cache, partialmethod
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.models import nano_nemotron_vl, nemotron_h
from vllm.platforms import current_platform
from vllm.v1.attention.ops import vit_attn_wrappers
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import RequestStatus
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from omnigrpo.core.layers.attention.kernels import tile_attention
from omnigrpo.core.patching import replace_attribute


@cache
def patch_vllm() -> None:
    replace_attribute(nano_nemotron_vl.NemotronH_Nano_VL_V2, "extract_feature_dynamic", _image_features)
    # The trainer routes on fp32 logits. bf16 ones would tie experts, and so choose others.
    replace_attribute(GateLinear, "__init__", partialmethod(GateLinear.__init__, out_dtype=torch.float32))
    allocate = partialmethod(_allocate_at_block_starts, KVCacheManager.allocate_slots)
    replace_attribute(KVCacheManager, "allocate_slots", allocate)
    if current_platform.is_cpu():
        from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
        from vllm.model_executor.layers.fused_moe.experts import cpu_moe
        from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
        from vllm.v1.worker.cpu_model_runner import CPUModelRunner

        replace_attribute(layer_utils, "dispatch_cpu_unquantized_gemm", _keep_weight_unpacked)
        replace_attribute(vit_attn_wrappers, "apply_sdpa", _tower_attention)
        _pack_experts_at_each_call(cpu_moe)
        replace_attribute(nemotron_h, "NemotronHMoE", _PlainMoe)
        replace_attribute(QwenGatedDeltaNetAttention, "forward_cpu", _plain_delta_net)
        replace_attribute(CPUModelRunner, "sample_tokens", _sample_sparing_unfinished_prompts)
        replace_attribute(CpuCommunicator, "_all_group_ranks_share_shm_group_name", _use_gloo)


def sleep_unchecked(sleep: Callable[..., None], level: int = 1) -> None:
    """Sleep without vLLM's check that memory was freed: another process may just have taken more."""
    before = torch.accelerator.get_memory_info()
    with mock.patch.object(torch.accelerator, "get_memory_info", return_value=before):
        sleep(level)


def reset_layer_scales(model: nn.Module) -> list[str]:
    """Set RADIO's LayerScale to 1, and return its names. vLLM never loads it, so it may be random."""
    scales = {name: value for name, value in model.named_parameters() if name.endswith((".ls1", ".ls2"))}
    for scale in scales.values():
        scale.data.fill_(1)
    return list(scales)


def _allocate_at_block_starts(
    cache: Any, allocate: Callable[..., Any], request: Any, tokens: int, **options: Any
) -> Any:
    """Ask for blocks only when a running request's next token starts one.

    vLLM asks each group of layers at every step. For a hybrid, that is half of what its scheduler and output
    processor spend on a token, and with hundreds of sequences the GPU waits for them. The price is that a
    block may enter the prefix cache, or leave a sliding window's, up to one block later.
    """
    if tokens == 1 and request.status == RequestStatus.RUNNING and not any(options.values()):
        for group in cache.coordinator.single_type_managers:
            moves_states = getattr(group, "mamba_cache_mode", None) == "align"
            if moves_states or request.num_computed_tokens % group.block_size == 0:
                break
        else:
            return cache.empty_kv_cache_blocks
    return allocate(cache, request, tokens, **options)


def _image_features(model: Any, pixel_values: Tensor, imgs_sizes: list[tuple[int, int]]) -> Tensor:
    """Encode images without vLLM's cast of the tower's output to bf16, whatever the model's dtype."""
    _, features = model.vision_model(pixel_values, imgs_sizes=imgs_sizes)
    return model.mlp1(model.pixel_shuffle_dynamic_res(features, imgs_sizes=imgs_sizes))


def _keep_weight_unpacked(layer: Any, remove_weight: bool) -> None:
    """Multiply by the weight itself: a refit in place would not reach vLLM's packed copy on a CPU."""
    layer.cpu_linear = functional.linear


def _pack_experts_at_each_call(cpu_moe: Any) -> None:
    """Keep gated experts' weights unpacked too, and pack them as vLLM's own kernel is called."""
    pack, run = cpu_moe.cpu_prepack_moe_weight, cpu_moe.cpu_fused_moe

    def pack_and_run(out: Tensor, tokens: Tensor, up: Tensor, down: Tensor, *rest: Any) -> None:
        *_, isa, _weights_on_input = rest
        run(out, tokens, pack(up, isa), pack(down, isa), *rest)

    replace_attribute(cpu_moe, "cpu_prepack_moe_weight", lambda weight, _isa: weight)
    replace_attribute(cpu_moe, "cpu_fused_moe", pack_and_run)


def _tower_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None, enable_gqa: bool) -> Tensor:
    """Attend through `tile_attention`, which is faster on a CPU."""
    assert not enable_gqa
    return tile_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale).transpose(1, 2)


def _sample_sparing_unfinished_prompts(runner: Any, *args: Any) -> Any:
    """Sample, but draw nothing for a partial prompt, as a CPU's generator cannot be rewound."""
    generators = runner.input_batch.generators
    unfinished = runner.discard_request_mask.np[: runner.input_batch.num_reqs].nonzero()[0].tolist()
    spared = {index: generators.pop(index) for index in unfinished if index in generators}
    try:
        return GPUModelRunner.sample_tokens(runner, *args)
    finally:
        generators.update(spared)


def _use_gloo(_: Any) -> bool:
    """Turn shared memory off: ranks that vLLM did not start would name theirs alike across replicas."""
    return False


def _plain_delta_net(layer: Any, hidden_states: Tensor) -> Tensor:
    """Run the delta rule as transformers does. vLLM's CPU kernels take only bf16, and packed weights."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    keys, values = layer.key_dim // layer.tp_size, layer.value_dim // layer.tp_size
    qkv, z = layer.in_proj_qkvz(hidden_states)[0].split([2 * keys + values, values], dim=1)
    b, a = layer.in_proj_ba(hidden_states)[0].float().chunk(2, dim=1)
    beta, log_decay = b.sigmoid(), -layer.A_log.float().exp() * functional.softplus(a + layer.dt_bias)
    z = z.unflatten(1, (-1, layer.head_v_dim))
    out = torch.zeros_like(z)
    for tokens, slot, continues in _sequences_of(layer):
        window, state = layer.kv_cache[0][slot], layer.kv_cache[1][slot]
        window = window if is_conv_state_dim_first() else window.T
        inputs = torch.cat(
            [window if continues else torch.zeros_like(window), qkv[tokens].T.to(window)], dim=1
        )
        convolved = functional.conv1d(inputs.float(), layer.conv1d.weight.float(), groups=len(inputs))
        q, k, v = functional.silu(convolved).T[None].split([keys, keys, values], dim=2)
        repeats = layer.num_v_heads // layer.num_k_heads
        q, k = (it.unflatten(2, (-1, layer.head_k_dim)).repeat_interleave(repeats, dim=2) for it in (q, k))
        own, end = torch_chunk_gated_delta_rule(
            q,
            k,
            v.unflatten(2, (-1, layer.head_v_dim)),
            g=log_decay[None, tokens],
            beta=beta[None, tokens],
            chunk_size=min(q.shape[1], 64),
            initial_state=state.mT[None] if continues else None,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        out[tokens], window[:], state[:] = own[0], inputs[:, -window.shape[1] :], end[0].mT
    return layer._output_projection(out, z)


def _sequences_of(layer: Any) -> Iterator[tuple[slice, int, bool]]:
    """Yield each sequence's tokens in this step, its slot, and whether that holds its state yet."""
    step = (get_forward_context().attn_metadata or {}).get(layer.prefix)
    if step and step.num_actual_tokens:
        starts = step.non_spec_query_start_loc.tolist()
        for index in range(step.num_decodes + step.num_prefills):
            continues = index < step.num_decodes or bool(step.has_initial_state[index])
            yield slice(*starts[index : index + 2]), int(step.non_spec_state_indices_tensor[index]), continues


class _PlainMlp(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.up_proj = nn.Linear(hidden, width, bias=False)
        self.down_proj = nn.Linear(width, hidden, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.down_proj(self.up_proj(tokens).relu().square())


class _PlainMoe(nn.Module):
    """Ungated experts, which vLLM lacks on a CPU. They share no code with the trainer's, to check them."""

    def __init__(self, config: Any, **_: Any) -> None:
        super().__init__()
        count, hidden = config.n_routed_experts, config.hidden_size
        self.top_k, self.scale = config.num_experts_per_tok, config.routed_scaling_factor
        self.gate = nn.Linear(hidden, count, bias=False)
        self.gate.register_parameter("e_score_correction_bias", nn.Parameter(torch.zeros(count).float()))
        self.experts = nn.ModuleList(_PlainMlp(hidden, config.moe_intermediate_size) for _ in range(count))
        self.shared_experts = _PlainMlp(hidden, config.moe_shared_expert_intermediate_size)
        self.requires_grad_(False)
        # The model copies these for expert load balancing, which is off.
        self.n_logical_experts = self.n_physical_experts = self.n_local_physical_experts = count
        self.n_routed_experts, self.n_shared_experts, self.n_redundant_experts = count, 1, 0

    def forward(self, tokens: Tensor) -> Tensor:
        gate: Any = self.gate
        scores = functional.linear(tokens.float(), gate.weight.float()).sigmoid()
        chosen = (scores + gate.e_score_correction_bias).topk(self.top_k).indices
        weights = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        weights *= self.scale / weights.sum(dim=1, keepdim=True)
        out = self.shared_experts(tokens).float()
        for index in chosen.unique().tolist():
            routed = weights[:, index].nonzero()[:, 0]
            out[routed] += self.experts[index](tokens[routed]) * weights[routed, index, None]
        return out.to(tokens.dtype)
