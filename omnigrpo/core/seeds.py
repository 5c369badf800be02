"""Randomness is derived, never carried, so a resumed run draws what an unbroken one would."""

import hashlib
import json


def derive_seed(*parts: int | str) -> int:
    """A 62-bit seed from `parts`. Hashed, because vLLM seeds a request's samples `seed + index`."""
    digest = hashlib.sha256(json.dumps(parts).encode()).digest()
    return int.from_bytes(digest[:8]) >> 2
