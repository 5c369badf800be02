"""Names and values, within what MLflow takes."""

import hashlib
import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

from omnigrpo.infra.secrets import redacted

LONGEST_NAME = 250
LONGEST_PARAM = 1000  # a hundred of them must fit one request


def legal_name(name: str) -> str:
    """The name itself where MLflow takes it. Else a hash keeps `pass@1` apart from `pass#1`."""
    legal = re.sub(r"[^\w./ -]", "_", name)
    if posixpath.normpath(legal) != legal or legal.startswith((".", "/")):
        legal = re.sub(r"[./]", "_", legal)
    if legal == name and 0 < len(name) <= LONGEST_NAME:
        return name
    return f"{legal[: LONGEST_NAME - 7]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def shortened(value: Any) -> str:
    text = redacted(value if isinstance(value, str) else json.dumps(value))
    return text if len(text) <= LONGEST_PARAM else text[: LONGEST_PARAM - 1] + "…"
