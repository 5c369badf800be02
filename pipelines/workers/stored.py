"""Passes a large value between actors as a reference into Ray's object store."""

from functools import cached_property
from typing import Any

import ray


class Stored[T]:
    """Travels as a reference, even once fetched. A process fetches the value on first use."""

    def __init__(self, reference: Any) -> None:
        self._reference = reference

    @cached_property
    def value(self) -> T:
        return ray.get(self._reference)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._reference,)
