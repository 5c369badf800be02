"""A language model's hub tensors, under the keys that Megatron's own checkpoints give them."""

from collections.abc import Iterator
from dataclasses import dataclass

from omnigrpo.core.hub.tensors import (
    HubTensor,
    Shape,
    interleaved_regions,
    whole_region,
    whole_tensor,
)
from omnigrpo.core.layers.spec import ATTENTION, MAMBA, MLP, MOE, LanguageShape


@dataclass(frozen=True)
class LanguageNames:
    embedding: str
    final_norm: str
    head: str
    layers: str  # the prefix before a hub layer's number
    # The (norm, mixer) names of the residual layers that one hub layer holds.
    sublayers: tuple[tuple[str, str], ...]
    stored_prefix: str = "language_model."


@dataclass(frozen=True)
class _Layer:
    mixer: str
    key: str

    def tensor(self, name: str, key: str, *shape: int) -> HubTensor:
        return whole_tensor(f"{self.mixer}.{name}", shape, "language_model", f"{self.key}.{key}")

    def fused(self, rows: dict[str, int], key: str, groups: int, hidden: int) -> Iterator[HubTensor]:
        regions = interleaved_regions(f"{self.key}.{key}", list(rows.values()), groups, (hidden,))
        for (name, count), own in zip(rows.items(), regions, strict=True):
            yield HubTensor(f"{self.mixer}.{name}", (count, hidden), own, "language_model")

    def split(self, name: str, sections: dict[str, int], tail: Shape) -> HubTensor:
        regions = tuple(
            whole_region(f"{self.key}.mixer.{name}.{section}", (rows, *tail))
            for section, rows in sections.items()
        )
        return HubTensor(f"{self.mixer}.{name}", (sum(sections.values()), *tail), regions, "language_model")


def _attention(layer: _Layer, shape: LanguageShape) -> Iterator[HubTensor]:
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    rows = {"q_proj.weight": queries, "k_proj.weight": keys, "v_proj.weight": keys}
    yield from layer.fused(rows, "self_attention.linear_qkv.weight", shape.kv_heads, shape.hidden)
    yield layer.tensor("o_proj.weight", "self_attention.linear_proj.weight", shape.hidden, queries)


def _mlp(layer: _Layer, shape: LanguageShape) -> Iterator[HubTensor]:
    names = ["gate_proj.weight", "up_proj.weight"] if shape.gated_mlp else ["up_proj.weight"]
    yield from layer.fused(dict.fromkeys(names, shape.mlp_width), "mlp.linear_fc1.weight", 1, shape.hidden)
    yield layer.tensor("down_proj.weight", "mlp.linear_fc2.weight", shape.hidden, shape.mlp_width)


def _mamba(layer: _Layer, shape: LanguageShape) -> Iterator[HubTensor]:
    assert shape.mamba
    sections = shape.mamba.sections
    convolved = {name: sections[name] for name in "xBC"}
    yield layer.split("in_proj.weight", sections, (shape.hidden,))
    yield layer.split("conv1d.weight", convolved, (1, shape.mamba.conv_width))
    yield layer.split("conv1d.bias", convolved, ())
    for name in ("A_log", "D", "dt_bias"):
        yield layer.tensor(name, f"mixer.{name}", shape.mamba.heads)
    yield layer.tensor("norm.weight", "mixer.norm.weight", sections["x"])
    yield layer.tensor("out_proj.weight", "mixer.out_proj.weight", shape.hidden, sections["x"])


def _moe(layer: _Layer, shape: LanguageShape) -> Iterator[HubTensor]:
    assert shape.moe
    moe, gate, router = shape.moe, f"{layer.mixer}.gate", f"{layer.key}.mlp.router"
    yield whole_tensor(f"{gate}.weight", (moe.experts, shape.hidden), "router", f"{router}.weight")
    yield whole_tensor(f"{gate}.e_score_correction_bias", (moe.experts,), "router", f"{router}.expert_bias")
    for name, key, order in (("up_proj", "linear_fc1", 1), ("down_proj", "linear_fc2", -1)):
        shared = (moe.shared_width, shape.hidden)[::order]
        yield layer.tensor(f"shared_experts.{name}.weight", f"mlp.shared_experts.{key}.weight", *shared)
        one = whole_region(
            f"{layer.key}.mlp.experts.experts.{key}.weight", (moe.width, shape.hidden)[::order]
        )
        for expert in range(moe.experts):
            hub_name = f"{layer.mixer}.experts.{expert}.{name}.weight"
            yield HubTensor(hub_name, one.stored_shape, (one.stacked(expert, moe.experts),), "language_model")


# Megatron's checkpoints file a layer's norm under the projection that Transformer Engine fuses it with.
_LAYER_KINDS = {
    ATTENTION: (_attention, "self_attention.linear_qkv.layer_norm_weight"),
    MLP: (_mlp, "mlp.linear_fc1.layer_norm_weight"),
    MAMBA: (_mamba, "mixer.in_proj.layer_norm_weight"),
    MOE: (_moe, "pre_mlp_layernorm.weight"),
}


def language_tensors(shape: LanguageShape, names: LanguageNames) -> list[HubTensor]:
    def outer(name: str, key: str, *extents: int) -> HubTensor:
        return whole_tensor(name, extents, "language_model", names.stored_prefix + key)

    tensors = [outer(names.embedding, "embedding.word_embeddings.weight", shape.vocab, shape.hidden)]
    for index, symbol in enumerate(shape.pattern):
        number, sublayer = divmod(index, len(names.sublayers))
        norm, mixer = (f"{names.layers}.{number}.{name}" for name in names.sublayers[sublayer])
        mixer_tensors, norm_key = _LAYER_KINDS[symbol]
        tensors.append(outer(f"{norm}.weight", f"decoder.layers.{index}.{norm_key}", shape.hidden))
        tensors += mixer_tensors(_Layer(mixer, f"{names.stored_prefix}decoder.layers.{index}"), shape)
    tensors.append(outer(names.final_norm, "decoder.final_norm.weight", shape.hidden))
    if not shape.tied_head:
        tensors.append(outer(names.head, "output_layer.weight", shape.vocab, shape.hidden))
    return tensors
