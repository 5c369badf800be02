"""JSON objects that carry a hash of their own values, so that damage to a small file is noticed."""

import json
from collections.abc import Mapping
from typing import Any

from omnigrpo.core.results.manifest import digest

SEAL = "seal"  # checked before a format's version, so no later format may compute it otherwise


def sealed(values: Mapping[str, Any], indent: int | None = None) -> str:
    """Return the values as JSON text, with their seal."""
    plain = json.loads(json.dumps(values))  # as a reader will see them: every key is a string
    return json.dumps(plain | {SEAL: digest(plain)}, indent=indent)


def unsealed(text: bytes | str) -> dict[str, Any]:
    """Return the values, or raise ValueError. The first release wrote no seals, so none is required."""
    values = json.loads(text)
    if not isinstance(values, dict):
        raise ValueError("it is not a JSON object")
    if SEAL in values:
        is_intact = values.pop(SEAL) == digest(values)
    else:  # the damage may have hit the seal's own name
        is_intact = digest(dict(list(values.items())[:-1])) not in values.values()
    if not is_intact:
        raise ValueError("it was changed after it was written")
    return values
