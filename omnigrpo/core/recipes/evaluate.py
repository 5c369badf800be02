"""The `evaluate` section: how a model is scored on held-out rows."""

from typing import Literal, Self

from pydantic import model_validator

from omnigrpo.core.recipes.section import Section, convergence, execution

CPU_BATCH_SIZE = 64
# Four times what an engine decodes together, so that waiting prompts replace those that finish.
_BATCH_SEQUENCES = 4096
_BATCH_TOKENS = 2**24  # if none stops early: half the default stall limit at 10,000 tokens a second


class EvaluateSettings(Section):
    engine: Literal["auto", "vllm", "megatron"] | None = execution(
        None,
        "The engine for evaluation. Unset uses `generation.engine`. Each engine's results are stored "
        "separately.",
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
        sequences = min(_BATCH_SEQUENCES, _BATCH_TOKENS // max_new_tokens)
        return self.batch_size or max(sequences // self.samples, 1)
