"""The `generation` and `evaluate` sections: how responses are sampled in training and in evaluation."""

from functools import cache
from importlib.util import find_spec
from typing import Literal, Self

from pydantic import model_validator

from omnigrpo.core.recipes.section import Section, convergence, execution
from omnigrpo.core.recipes.train import ParallelSettings

type EngineName = Literal["vllm", "megatron"]
type DispatcherName = Literal["nccl", "nvls"]

CPU_BATCH_SIZE = 64
# Four times what an engine decodes together, so that waiting prompts replace those that finish.
_EVALUATION_SEQUENCES = 4096
_EVALUATION_TOKENS = 2**24  # if none stops early: half the default stall limit at 10,000 tokens a second


class GenerationSettings(Section):
    engine: Literal["auto", "vllm", "megatron"] = execution(
        "auto",
        "The engine that samples rollouts. `auto` is vLLM if the job has it installed, else `megatron`. "
        "Results are stored separately for each engine.",
    )
    max_new_tokens: int = convergence(
        1024, "The maximum tokens in a completion, within `model.context`.", ge=1
    )
    temperature: float = convergence(1.0, "The sampling temperature.", gt=0)
    top_p: float = convergence(1.0, "Sample from the likeliest tokens with this much mass.", gt=0, le=1)
    top_k: int = convergence(0, "Sample from this many likeliest tokens; 0 keeps all.", ge=0)
    logprobs: Literal["processed", "raw"] = convergence(
        "processed",
        "Take logprobs after temperature and token bans (`processed`) or before, in the trainer too.",
    )
    max_images: int = convergence(8, "Drop rows that have more images than this.", ge=1)
    tp: int = execution(1, "GPUs, or CPU processes, per engine replica (tensor parallelism).", ge=1)
    ep: int = execution(1, "For `megatron`: expert parallelism. A replica has max(tp, ep) ranks.", ge=1)
    dispatcher: DispatcherName = execution(
        "nccl", "For `megatron`: how tokens reach experts on other GPUs. `nvls` uses the NVLink switch."
    )
    colocated: bool = execution(
        True,
        "Share the trainer's GPUs in turns; `false` gives the engine its own. A colocated `megatron` engine "
        "samples in the trainer's layout, so `tp` and `ep` then apply only to evaluation.",
    )
    replicas: int = execution(
        1, "Engine replicas. When colocated on GPUs, it is ignored: they fill the GPUs.", ge=1
    )
    overlap: bool = convergence(
        False, "Sample the next step's rollouts while training, one step stale. Needs `colocated: false`."
    )
    max_staleness: int = convergence(
        0,
        "Carry unfinished rollouts over to later steps, for at most this many. The engine then keeps a full "
        "batch, and a step takes the first groups that finish.",
        ge=0,
    )
    precision: Literal["auto", "bf16", "fp8"] = convergence(
        "auto",
        "For `megatron`: `fp8` samples rollouts through an FP8 copy of the routed experts. `auto` and "
        "`bf16` read the weights as they are, as evaluation always does.",
    )
    gpu_memory_fraction: float = execution(
        0.5, "The share of each GPU's memory for vLLM, or for the `megatron` engine's cache.", gt=0, lt=1
    )
    cpu_cache_gib: float = execution(0.5, "The size of the engine's KV and Mamba cache on a CPU.", gt=0)

    @model_validator(mode="after")
    def _filters_need_raw_logprobs(self) -> Self:
        if self.logprobs == "processed" and (self.top_p < 1 or self.top_k):
            raise ValueError(
                "top_p and top_k renormalise processed logprobs over tokens that the trainer cannot "
                "reproduce; remove them, or set generation.logprobs to raw"
            )
        return self

    @model_validator(mode="after")
    def _overlap_needs_its_own_devices(self) -> Self:
        if self.overlap and self.colocated:
            raise ValueError("overlap samples while the trainer works; set generation.colocated to false")
        return self

    @model_validator(mode="after")
    def _expert_keys_are_for_megatron(self) -> Self:
        if (self.ep > 1 or self.dispatcher != "nccl") and self.engine != "megatron":
            raise ValueError("vLLM reads neither ep nor dispatcher; set generation.engine to megatron")
        if self.precision == "fp8" and self.engine != "megatron":
            raise ValueError("only the megatron engine samples in fp8; set generation.engine to megatron")
        if self.tp % self.ep and self.ep % self.tp:
            raise ValueError(f"one of tp ({self.tp}) and ep ({self.ep}) must divide the other")
        return self

    @property
    def chosen_engine(self) -> EngineName:
        """The engine, with `auto` resolved by what is installed in this process's environment."""
        return _default_engine() if self.engine == "auto" else self.engine

    @property
    def shares_weights(self) -> bool:
        """Whether rollouts are sampled from the trainer's own weights, and so in its parallel layout."""
        return self.colocated and self.chosen_engine == "megatron"

    @property
    def carry_over_steps(self) -> int:
        """How many steps after its first a group may take to finish. Overlap is one step of staleness."""
        return max(self.max_staleness - self.overlap, 0)

    @property
    def parallel(self) -> ParallelSettings:
        """The parallel layout of an engine that holds its own copy of the model."""
        return ParallelSettings(tp=self.tp, ep=self.ep)

    @property
    def replica_size(self) -> int:
        return max(self.tp, self.ep)

    @property
    def own_devices(self) -> int:
        """The number of GPUs, or CPU ranks, that the engine does not share with the trainer."""
        return 0 if self.colocated else self.replicas * self.replica_size

    def for_evaluation(self, gpus_per_node: int, engine: str | None = None) -> Self:
        """Return the settings of one replica on at most so many GPUs, of `engine` if that is given."""
        tp, ep = (min(degree, gpus_per_node or 1) for degree in (self.tp, self.ep))
        alone = {
            "tp": tp,
            "ep": ep,
            "colocated": False,
            "replicas": 1,
            "max_staleness": 0,
            "precision": "auto",
        }
        replica = self.model_copy(update={"engine": engine or self.engine, **alone})
        if replica.chosen_engine == "vllm":  # it divides experts by tp, and has no dispatcher
            return replica.model_copy(update={"ep": 1, "dispatcher": "nccl"})
        return replica


class EvaluateSettings(Section):
    engine: Literal["auto", "vllm", "megatron"] | None = execution(
        None,
        "The engine for evaluation. Unset uses `generation.engine`. Each engine's results are stored "
        "separately.",
    )
    across_nodes: bool = execution(
        False,
        "Let evaluation's replica span nodes, for a model that one node cannot hold. Otherwise "
        "`generation.tp` and `generation.ep` are cut to one node's GPUs.",
    )
    metric: str = convergence(
        "accuracy",
        "The score that validation, the gate and the monitor go by; higher is better. It is `accuracy`, "
        "`reward`, one reward's name, or `NAME/PART`.",
    )
    max_rows: int | None = convergence(None, "Score only this many rows of each set, drawn at random.", ge=1)
    samples: int = convergence(1, "Responses per row. More than one gives pass@k.", ge=1)
    temperature: float = convergence(0.0, "The sampling temperature; 0 is greedy.", ge=0)
    seed: int = convergence(0, "The seed for choosing rows and for sampling.", ge=0)
    batch_size: int | None = execution(
        None, "Prompts sent to the engine at once. Unset is enough to fill it, or 64 on CPUs.", ge=1
    )

    @model_validator(mode="after")
    def _samples_can_differ(self) -> Self:
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("greedy samples are all the same; set a temperature above 0, or samples to 1")
        return self

    def prompts_per_batch(self, max_new_tokens: int) -> int:
        sequences = min(_EVALUATION_SEQUENCES, _EVALUATION_TOKENS // max_new_tokens)
        return self.batch_size or max(sequences // self.samples, 1)


@cache
def _default_engine() -> EngineName:
    return "vllm" if find_spec("vllm") else "megatron"
