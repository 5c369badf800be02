"""What the engine's cache holds on one rank. Loads no torch, so that `plan` counts the same bytes."""

import math
from dataclasses import dataclass

from omnigrpo.core.layers.spec import ATTENTION, MAMBA, LanguageShape

MOST_SEQUENCES = 1024  # decoded together, on each lane
WORKING_BYTES = 6 * 2**30  # left free on a GPU, for a prefill's activations and that many rows of logits
_MOST_EXPERT_TOKENS = 2**15  # in one pass on one rank; Omni's take 2 GiB of those
STATE_BYTES = 4
TOKENS_PER_STATE_WRITE = 4  # on a GPU, where a step costs what it reads and writes


def prefill_tokens(row_tokens: int, tp: int, ep: int) -> int:
    """For one lane's pass. A rank's experts take the prompts of all the lanes that share them, at once."""
    return min(row_tokens, _MOST_EXPERT_TOKENS * tp // max(tp, ep))


@dataclass(frozen=True)
class CacheSizes:
    shape: LanguageShape
    tp: int
    samples: int  # in a group
    prompt_tokens: int  # of the longest prompt
    new_tokens: int

    @property
    def key_value(self) -> tuple[int, ...]:
        return 2, max(1, self.shape.kv_heads // self.tp), self.shape.head_dim

    @property
    def window(self) -> tuple[int, ...]:
        mamba = self.shape.mamba
        assert mamba
        return mamba.conv_width - 1, sum(mamba.sections[name] for name in "xBC") // self.tp

    @property
    def state(self) -> tuple[int, ...]:
        mamba = self.shape.mamba
        assert mamba
        return mamba.heads // self.tp, mamba.head_dim, mamba.state_dim

    @property
    def recent(self) -> tuple[int, ...]:
        return TOKENS_PER_STATE_WRITE, self.window[1] + self.state[0]

    def group_bytes(self, pattern: str, value_bytes: int) -> int:
        """For the layers of `pattern`. A group's prompt is held once."""
        tokens = self.prompt_tokens + self.samples * self.new_tokens
        total = pattern.count(ATTENTION) * tokens * math.prod(self.key_value) * value_bytes
        if MAMBA in pattern:
            inputs = math.prod(self.window) + math.prod(self.recent)
            each = inputs * value_bytes + math.prod(self.state) * STATE_BYTES
            total += pattern.count(MAMBA) * self.samples * each
        return total
