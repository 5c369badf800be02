"""Checkpoints as Megatron-Bridge lays them out, from a separate mapping, written by Megatron's saver."""

import re
from collections import defaultdict

import torch
import yaml
from einops import rearrange

CANONICAL = {"_target_": "bridge.NemotronOmniModelProvider", "nemotron_omni_contract": "expanded_sequence_v1"}
_RENAMES = [
    (r"backbone\.embeddings", "embedding.word_embeddings"),
    (r"backbone\.norm_f", "decoder.final_norm"),
    (r"backbone\.layers", "decoder.layers"),
    (r"lm_head", "output_layer"),
    (r"mixer\.o_proj", "self_attention.linear_proj"),
    (r"mixer\.gate\.e_score_correction_bias", "mlp.router.expert_bias"),
    (r"mixer\.gate", "mlp.router"),
    (r"mixer\.(shared_experts|experts\.\d+)\.up_proj", r"mlp.\1.linear_fc1"),
    (r"mixer\.(shared_experts|experts\.\d+)\.down_proj", r"mlp.\1.linear_fc2"),
    (r"radio_model\.model\.patch_generator\.pos_embed", "position_embeddings"),
    (r"radio_model\.model\.patch_generator\.cls_token\.token", "class_token"),
    (r"radio_model\.model\.patch_generator\.", ""),
    (r"radio_model\.model\.blocks", "decoder.layers"),
    (r"attn\.(qkv|proj)", r"self_attention.linear_\1"),
    (r"mlp\.fc", "mlp.linear_fc"),
    (r"norm1\.", "self_attention.linear_qkv.layer_norm_"),
    (r"norm2\.", "mlp.linear_fc1.layer_norm_"),
    (r"mlp1\.0\.", "vision_projection.encoder.linear_fc1.layer_norm_"),
    (r"mlp1\.1", "vision_projection.encoder.linear_fc1"),
    (r"mlp1\.3", "vision_projection.encoder.linear_fc2"),
]
_NORM_KEYS = {
    "M": "mixer.in_proj.layer_norm_weight",
    "*": "self_attention.linear_qkv.layer_norm_weight",
    "E": "pre_mlp_layernorm.weight",
}


def bridge_tensors(hub, stacked_tower=True):
    """The tiny Omni's hub tensors under Bridge's keys."""
    renamed = {}
    for name, tensor in hub.items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if name.startswith("vision") and re.search(r"linear_qkv\.(weight|bias)", name):
            tensor = rearrange(tensor, "(qkv head d) ... -> (head qkv d) ...", qkv=3, head=2)
        renamed[name] = tensor
    for index, kind in enumerate("ME*EME"):
        _fuse_layer(renamed, f"language_model.decoder.layers.{index}.", kind)
    stacked = _stack(renamed, r"experts\.(\d+)\.", "experts.experts.")
    return (
        _stack(stacked, r"vision_model\.decoder\.layers\.(\d+)\.", "vision_model.decoder.layers.")
        if stacked_tower
        else stacked
    )


def _fuse_layer(tensors, layer, kind):
    tensors[layer + _NORM_KEYS[kind]] = tensors.pop(layer + "norm.weight")
    if kind == "*":
        by_kv_head = [tensors.pop(f"{layer}mixer.{name}_proj.weight").unflatten(0, (2, -1)) for name in "qkv"]
        tensors[layer + "self_attention.linear_qkv.weight"] = torch.cat(by_kv_head, dim=1).flatten(0, 1)
    if kind == "M":
        sizes = {"z": 256, "x": 256, "B": 128, "C": 128, "dt": 8}
        for name, sections in (("in_proj.weight", sizes), ("conv1d.weight", "xBC"), ("conv1d.bias", "xBC")):
            parts = tensors.pop(f"{layer}mixer.{name}").split([sizes[section] for section in sections])
            tensors |= {f"{layer}mixer.{name}.{s}": part for s, part in zip(sections, parts, strict=True)}


def _stack(tensors, pattern, replacement):
    stacks = defaultdict(dict)
    for name, tensor in tensors.items():
        if found := re.search(pattern, name):
            stacks[re.sub(pattern, replacement, name)][int(found[1])] = tensor
    rest = {name: tensor for name, tensor in tensors.items() if not re.search(pattern, name)}
    return rest | {key: torch.stack([stack[i] for i in sorted(stack)]) for key, stack in stacks.items()}


def save_with_megatron(root, tensors, model_config=CANONICAL):
    """Each matrix goes in two chunks, as from two ranks, among the other state that a training run saves."""
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

    from omnigrpo.core.model.patches import patch_megatron
    from omnigrpo.core.model.process_groups import join_world

    join_world()
    patch_megatron()
    state = {
        "iteration": 7,
        "extra": ShardedObject("language_model.output_layer._extra_state", b"", (1,), (0,)),
    }
    for key, tensor in (tensors | {"optimizer.state.exp_avg.x": torch.ones(2)}).items():
        parts = tensor.chunk(2 if tensor.ndim > 1 else 1, dim=-1)
        state[key] = [
            ShardedTensor.from_rank_offsets(key, part.contiguous(), (tensor.ndim - 1, place, len(parts)))
            for place, part in enumerate(parts)
        ]
    (iteration := root / "iter_0000007").mkdir(parents=True)
    dist_checkpointing.save(state, iteration)
    (root / "latest_checkpointed_iteration.txt").write_text("7\n")
    if model_config:
        (iteration / "run_config.yaml").write_text(yaml.safe_dump({"model": model_config}))
    return root
