"""Describes a language model as a tuple of layers, with no torch."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from omnigrpo.core.hub.tensors import HubTensor, whole_tensor
from omnigrpo.core.layers.spec import Count, LayerSpec, division_problems, require_sizes
from omnigrpo.core.recipes.train import ParallelSettings


@dataclass(frozen=True)
class LanguageNames:
    """A family's hub names, down to each layer's mixer."""

    embedding: str
    final_norm: str
    head: str
    layers: str  # the prefix before a block's number
    block: tuple[tuple[str, str], ...]  # the norm's and the mixer's name, for each layer of one block
    stored_prefix: str = "language_model."
    mixers: tuple[tuple[str, str], ...] = ()  # by a layer's symbol, a name in place of the block's

    def of(self, index: int, layer: LayerSpec) -> tuple[str, str]:
        """Return the whole names of a layer's norm and mixer."""
        block, place = divmod(index, len(self.block))
        norm, mixer = self.block[place]
        return (
            f"{self.layers}.{block}.{norm}",
            f"{self.layers}.{block}.{dict(self.mixers).get(layer.symbol, mixer)}",
        )


@dataclass(frozen=True)
class LanguageSpec:
    layers: tuple[LayerSpec, ...]  # residual ones, so a Llama block is two
    names: LanguageNames
    hidden: int
    vocab: int
    longest_context: int
    norm_eps: float
    tied_head: bool = False
    mtp_forbids_cp: bool = False  # its multi-token-prediction heads rule out context parallelism
    zero_centred_norms: bool = False  # a norm scales by 1 + its weight
    deepstack_blocks: Count = 0  # further image features are added after each of so many first blocks

    def __post_init__(self) -> None:
        require_sizes(self)
        if not self.layers:
            raise ValueError("it has no layers")

    @cached_property
    def kinds(self) -> tuple[LayerSpec, ...]:
        """The distinct layers, in order."""
        return tuple(dict.fromkeys(self.layers))

    @cached_property
    def kind_counts(self) -> Counter[LayerSpec]:
        return Counter(self.layers)

    @property
    def pattern(self) -> str:
        return "".join(layer.symbol for layer in self.layers)

    @property
    def has_experts(self) -> bool:
        return any(layer.has_experts for layer in self.kinds)

    @cached_property
    def moe_layers(self) -> tuple[int, ...]:
        """The indices of the layers that route tokens to experts."""
        return tuple(index for index, layer in enumerate(self.layers) if layer.has_experts)

    @property
    def deepstack_layers(self) -> range:
        """The indices of the layers that end those blocks."""
        size = len(self.names.block)
        return range(size - 1, size * self.deepstack_blocks, size)

    def stage_range(self, stage: int, stages: int) -> range:
        """Return the indices of one pipeline stage's layers."""
        return range(len(self.layers) * stage // stages, len(self.layers) * (stage + 1) // stages)

    def stage_layers(self, stage: int, stages: int) -> list[LayerSpec]:
        return [self.layers[index] for index in self.stage_range(stage, stages)]

    def layout_problems(self, parallel: ParallelSettings, ranks: int) -> list[str]:
        """Return why Megatron cannot spread the model over `ranks` in this layout."""
        problems = division_problems(
            [("tp x pp x cp", parallel.ranks_per_replica, "the trainer's ranks", ranks)]
        )
        problems += [problem for layer in self.kinds for problem in layer.layout_problems(parallel)]
        problems += division_problems([("tp", parallel.tp, "the vocabulary", self.vocab)])
        if parallel.pp > len(self.layers):
            problems.append(f"pp ({parallel.pp}) is more than the {len(self.layers)} layers")
        if self.deepstack_blocks and self.deepstack_layers[-1] not in self.stage_range(0, parallel.pp):
            problems.append(
                f"pp ({parallel.pp}) leaves the first stage without the {self.deepstack_blocks} blocks "
                "that take image features"
            )
        if self.has_experts:
            problems += division_problems(
                [("ep x pp", parallel.ep * parallel.pp, "the trainer's ranks", ranks)]
            )
        elif parallel.ep > 1:
            problems.append(f"ep is {parallel.ep}, but the model has no experts")
        if parallel.cp > 1 and self.mtp_forbids_cp:
            problems.append(
                "cp must be 1, as multi-token prediction (MTP) cannot cut a row that the caller packed"
            )
        return problems

    def hub_tensors(self) -> list[HubTensor]:
        """Return every hub tensor, under the keys that Megatron's own checkpoints give it."""
        names, table = self.names, (self.vocab, self.hidden)

        def whole(name: str, key: str, *shape: int) -> HubTensor:
            return whole_tensor(name, shape, "language_model", names.stored_prefix + key)

        tensors = [whole(names.embedding, "embedding.word_embeddings.weight", *table)]
        for index, layer in enumerate(self.layers):
            norm, mixer = names.of(index, layer)
            key = f"decoder.layers.{index}."
            tensors.append(whole(f"{norm}.weight", key + layer.norm_key, self.hidden))
            for weight in layer.weights:
                tensors += weight.hub_tensors(mixer, names.stored_prefix + key)
        tensors.append(whole(names.final_norm, "decoder.final_norm.weight", self.hidden))
        return tensors if self.tied_head else [*tensors, whole(names.head, "output_layer.weight", *table)]
