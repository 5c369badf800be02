"""Derives seeds from names and counters. No RNG state is kept, so a resumed run draws the same."""

import hashlib
import json


def derive_seed(*parts: int | str) -> int:
    """Hash `parts` to a 62-bit seed. Consecutive seeds would collide, as vLLM adds a sample's index."""
    digest = hashlib.sha256(json.dumps(parts).encode()).digest()
    return int.from_bytes(digest[:8]) >> 2
