"""Describes a layer once, with no torch. Conversion, planning, precision and MFU derive from this."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self

from omnigrpo.core.hub.tensors import HubTensor, Shape, in_turn, interleaved_regions, whole_region
from omnigrpo.core.recipes.train import LoraTarget, ParallelSettings, Part

FP32 = 4
TOKENS_PER_STATE_WRITE = 16  # of a recurrent layer, in decoding on a GPU
type Count = int  # unlike a size, it may be zero
type Division = tuple[str, int, str, int]  # a degree's name and value, and those of what it must divide
type CacheUnit = Literal["page", "slot", "rank"]  # some tokens, one running sequence, or once in all


@dataclass(frozen=True)
class Weight:
    """One tensor of a layer, as Megatron's checkpoints and the hub each store it."""

    key: str  # Megatron's, within the layer
    shape: Shape
    # Its hub name within the mixer, or the rows of each that it fuses. One may be several parts in turn.
    hub: str | Mapping[str, int | tuple[int, ...]]
    role: Literal["linear", "router", "other"] = "other"
    shard_axis: int | None = 0  # what tensor parallelism cuts
    label: str = ""  # of a linear layer, for messages
    lora_target: LoraTarget | None = None
    groups: int = 1  # fused tensors are interleaved in this many shares
    alternating_rows: int = 0  # a hub tensor's parts take turns every so many rows, not one after another
    sections: Mapping[str, int] | None = None  # Megatron stores these runs of rows under keys of their own
    experts: int = 0  # there is one for each of these, and expert parallelism deals them out
    uses: int = 1  # how many of them one token passes through

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (self.experts or 1)

    @property
    def part(self) -> Part:
        return "router" if self.role == "router" else "language_model"

    def rank_size(self, parallel: ParallelSettings) -> float:
        return self.size / (parallel.ep if self.experts else 1 if self.shard_axis is None else parallel.tp)

    def rank_shape(self, tp: int) -> Shape:
        return tuple(size // tp if axis == self.shard_axis else size for axis, size in enumerate(self.shape))

    def adapter_size(self, rank: int, parallel: ParallelSettings) -> float:
        """Count a rank's parameters of this weight's LoRA adapter. An expert's fused tensors share one A."""
        outputs, inputs = self.rank_shape(parallel.tp)
        fused = 1 if self.experts or isinstance(self.hub, str) else len(self.hub)
        return rank * (outputs + fused * inputs) * (self.experts / parallel.ep or 1)

    def hub_tensors(self, mixer: str, layer_key: str) -> Iterator[HubTensor]:
        key, tail = layer_key + self.key, self.shape[1:]
        rows = {self.hub: self.shape[0]} if isinstance(self.hub, str) else self.hub
        parts = [own if isinstance(own, tuple) else (own,) for own in rows.values()]
        by_part = iter(interleaved_regions(key, [n for own in parts for n in own], self.groups, tail))
        regions = [in_turn([next(by_part) for _ in own], self.alternating_rows) for own in parts]
        if self.sections:
            regions = [tuple(whole_region(f"{key}.{name}", (n, *tail)) for name, n in self.sections.items())]
        for expert in range(self.experts or 1):
            for name, count, own in zip(rows, map(sum, parts), regions, strict=True):
                own = tuple(it.stacked(expert, self.experts) for it in own) if self.experts else own
                hub_name = f"{mixer}.{name.format(expert=expert)}"
                yield HubTensor(hub_name, (count, *tail), own, self.part, lora_target=self.lora_target)


class Yarn(NamedTuple):
    """Slows RoPE's slow frequencies by `factor`, keeps its fast ones, and blends those between."""

    factor: float
    context: int  # that the model first learnt
    beta_fast: float  # a frequency that turns this often within that context is kept
    beta_slow: float
    truncate: bool
    attention_factor: float  # of queries and of keys


@dataclass(frozen=True)
class RopeSpec:
    theta: float
    share: float = 1  # of a head's channels, from the first, that are rotated
    sections: tuple[int, ...] = ()  # M-RoPE: how many frequencies go by a token's time, row and column
    interleaved: bool = False  # those three take turns, and time keeps what is left
    yarn: Yarn | None = None

    @property
    def axes(self) -> list[int]:
        """Which of a token's three positions each frequency goes by."""
        if self.interleaved:
            return [at % 3 if at < 3 * self.sections[at % 3] else 0 for at in range(sum(self.sections))]
        return [axis for axis, count in enumerate(self.sections) for _ in range(count)]

    def for_head(self, width: int) -> "RopeSpec":
        """Return the same rotation for heads of another width."""
        count = int(width * self.share) // 2
        return replace(
            self, sections=(count - 2 * (count // 3), count // 3, count // 3) * bool(self.sections)
        )


class Activations(NamedTuple):
    """What training holds, in values for each token. An fp32 value among bf16 ones counts twice."""

    kept: float  # from the forward pass until the backward pass
    peak: float  # within the backward pass: what is still kept, gradients and scratch


class CacheLayout(NamedTuple):
    """What decides the shapes in one rank's cache of the Megatron engine."""

    tp: int = 1
    ep: int = 1
    fp8_experts: bool = False
    page_tokens: int = 64


class CacheTensor(NamedTuple):
    per: CacheUnit  # the cache has a first axis of these
    shape: Shape
    dtype: Literal["float32", "float8_e4m3fn"] | None = None  # None: the weights' own
    passes: float = 1  # how often a decoding step on a GPU reads or writes it, on average
    has_remainder: bool = False  # its second half is what rounding took from its first

    def size(self, value_bytes: int) -> int:
        return math.prod(self.shape) * {"float32": FP32, "float8_e4m3fn": 1, None: value_bytes}[self.dtype]


def recurrent_cache(taps: int, channels: int, state: Shape) -> tuple[CacheTensor, ...]:
    """Return a slot's inputs to the convolution, its heads' states in two halves, and its recent tokens."""
    return (
        CacheTensor("slot", (taps - 1, channels), passes=2),
        CacheTensor("slot", (2, *state), passes=1 / 2 + 2 / TOKENS_PER_STATE_WRITE, has_remainder=True),
        CacheTensor("slot", (TOKENS_PER_STATE_WRITE, channels + state[0]), passes=1 / 2),
    )


@dataclass(frozen=True)
class Shrinking:
    """How far a rehearsal may shrink a layer."""

    keep_widths: bool  # GPU kernels and compilers pad and align by them
    multiple: int  # of a width that tensor parallelism cuts
    ep: int

    def width(self, real: int, small: int) -> int:
        return real if self.keep_widths else small + -small % self.multiple


@dataclass(frozen=True, kw_only=True)
class LayerSpec(ABC):
    """A residual layer: an RMS norm, then a mixer. Each `int` field is a size, and must be positive."""

    symbol: ClassVar[str]  # in Megatron's hybrid pattern
    module: ClassVar[str]  # the `Layer` that runs it
    norm_key: ClassVar[str]  # Megatron files the norm where Transformer Engine's fused layers keep it
    vllm_takes_fp32: ClassVar[bool] = True  # on a GPU
    vllm_gpu_attention: ClassVar[str | None] = None  # a backend, if the usual one cannot run it

    hidden: int

    def __post_init__(self) -> None:
        require_sizes(self)

    @cached_property
    @abstractmethod
    def weights(self) -> tuple[Weight, ...]:
        """The mixer's tensors."""

    @abstractmethod
    def megatron_config(self) -> dict[str, Any]:
        """Return the fields of Megatron's TransformerConfig that build this layer."""

    @abstractmethod
    def divisions(self, parallel: ParallelSettings) -> list[Division]:
        """Return what must divide for Megatron to spread this layer."""

    @abstractmethod
    def vllm_divisions(self, tp: int) -> dict[str, int]:
        """Return the sizes that vLLM's tensor parallelism must divide, by name."""

    @abstractmethod
    def activations(self, parallel: ParallelSettings) -> Activations:
        """Count the tensors that the mixer's fast kernels allocate. Change it when they change."""

    @abstractmethod
    def shrunken(self, to: Shrinking) -> Self:
        """Return a small layer that takes the same code paths in the same layouts."""

    @cached_property
    def flops(self) -> int:
        """One token's forward pass, without attention's scores. A multiply-add counts two."""
        products = (it for it in self.weights if it.role != "other" and len(it.shape) == 2)
        return 2 * sum(math.prod(it.shape) * it.uses for it in products)

    @property
    def pair_flops(self) -> int:
        """The forward pass's cost for each token and each token that it attends to."""
        return 0

    def pairs(self, tokens: int) -> int:
        """Count each of a sequence's tokens once for each that it may attend to."""
        return tokens * (tokens + 1) // 2

    @property
    def has_experts(self) -> bool:
        return any(weight.experts for weight in self.weights)

    def layout_problems(self, parallel: ParallelSettings) -> list[str]:
        return division_problems(self.divisions(parallel))

    def cache(self, layout: CacheLayout) -> tuple[CacheTensor, ...]:
        """Return what one rank of the Megatron engine keeps between decoding steps."""
        return ()

    def vllm_cache_bytes(self, tp: int, value_bytes: int) -> tuple[int, float]:
        """Return what one rank of vLLM keeps for each token, and for each sequence."""
        return 0, 0


def division_problems(divisions: list[Division]) -> list[str]:
    return [f"{by} ({n}) must divide {name} ({count})" for by, n, name, count in divisions if count % n]


def require_sizes(spec: Any) -> None:
    for field in (field for field in fields(spec) if field.type in (int, Count, tuple[int, ...])):
        value = getattr(spec, field.name)
        for size in value if isinstance(value, tuple) else [value]:
            if type(size) is not int or size < (field.type is not Count):
                raise ValueError(f"{size!r} is no size")
