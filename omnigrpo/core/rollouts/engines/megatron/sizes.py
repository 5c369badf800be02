"""The Megatron engine's limits. Loads no torch, so that `plan` counts the same bytes."""

MOST_SEQUENCES = 1024  # decoded together, on each DP replica
WORKING_BYTES = 6 * 2**30  # left free on a GPU, for a prefill's activations and that many rows of logits
_MOST_EXPERT_TOKENS = 2**15  # in one pass on one rank; Omni's take 2 GiB of those


def prefill_tokens(row_tokens: int, tp: int, ep: int) -> int:
    """Return a replica's tokens in one pass. A rank's experts take those of all replicas that share them."""
    return min(row_tokens, _MOST_EXPERT_TOKENS * tp // max(tp, ep))
