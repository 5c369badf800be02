"""The host's record of the groups in flight: their tokens so far, and their places in the cache."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from omnigrpo.core.groups import Completion, PerToken
from omnigrpo.core.kernels.segments import IDLE
from omnigrpo.core.rollouts.engine import Request
from omnigrpo.core.rollouts.engines.megatron.sampler import uniform_draws


@dataclass(eq=False)
class SequenceState:
    draws: np.ndarray  # [its limit, DRAWS]
    slot: int = IDLE
    pages: list[int] = field(default_factory=list)  # for its own tokens, after its prompt's
    token_ids: PerToken = field(default_factory=lambda: PerToken("i"))
    logprobs: PerToken = field(default_factory=lambda: PerToken("f"))
    versions: PerToken = field(default_factory=lambda: PerToken("i"))
    routes: list[np.ndarray] = field(default_factory=list)
    has_stopped: bool = False

    @property
    def left(self) -> int:
        return 0 if self.has_stopped else len(self.draws) - len(self.token_ids)


@dataclass(eq=False)
class SequenceGroup:
    key: int
    request: Request
    sequences: list[SequenceState] = field(default_factory=list)  # none until it starts
    running: list[SequenceState] = field(default_factory=list)  # those that have not finished
    prompt_pages: list[int] = field(default_factory=list)
    prompt_routes: np.ndarray | None = None
    swapped: list[Tensor] = field(default_factory=list)  # its part of the cache, while that is on the host

    def __lt__(self, other: "SequenceGroup") -> bool:
        return self.key < other.key

    def start(self, samples: int, prompt_pages: int) -> None:
        """Make its sequences, before `move_to` places them. Sample i is seeded `seed + i`, as in vLLM."""
        seed, limit = self.request.seed, self.request.max_new_tokens
        assert limit
        self.sequences = [SequenceState(uniform_draws(seed + i, limit)) for i in range(samples)]
        self.running, self.prompt_pages = list(self.sequences), [IDLE] * prompt_pages

    @property
    def slots(self) -> list[int]:
        return [sequence.slot for sequence in self.running]

    @property
    def pages(self) -> list[int]:
        return [*self.prompt_pages, *(page for sequence in self.running for page in sequence.pages)]

    def move_to(self, slots: list[int], pages: list[int]) -> None:
        """Take these in place of `slots` and `pages`, which are as many."""
        given = iter(pages)
        self.prompt_pages = [next(given) for _ in self.prompt_pages]
        for sequence, slot in zip(self.running, slots, strict=True):
            sequence.slot, sequence.pages = slot, [next(given) for _ in sequence.pages]

    def completions(self) -> tuple[Completion, ...]:
        return tuple(
            Completion(
                it.token_ids,
                it.logprobs,
                "stop" if it.has_stopped else "length",
                policy_versions=it.versions,
                routed_experts=np.concatenate(it.routes) if it.routes else None,
                prompt_experts=self.prompt_routes,
            )
            for it in self.sequences
        )
