"""Runs requests on an engine's replicas in rounds, and gives each waiting group to the least loaded one.

A round is a fixed number of decoding steps, not a time, so the same requests always finish in the same order.
"""

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from omnigrpo.core.groups import Group
from omnigrpo.core.rollouts.engine import Completions, Request, Sampling, token_limit

_LONGEST_ROUND = 64
_OVERSUBSCRIPTION = 1.5  # a replica has groups waiting, for the slots that free up within a round


def round_steps(sampling: Sampling) -> int:
    return min(math.ceil(sampling.max_new_tokens / 8), _LONGEST_ROUND)


@dataclass(frozen=True)
class Demand:
    """What a replica must be ready for."""

    groups: int  # at once, if it has the room
    prompt_tokens: int  # of the longest prompt
    new_tokens: int

    def covers(self, other: "Demand") -> bool:
        return all(mine >= vars(other)[name] for name, mine in vars(self).items())


@dataclass(frozen=True)
class Progress:
    """What a replica did in a round."""

    finished: Completions
    unfinished: int  # sequences, running or waiting
    seconds: float


class Replica(Protocol):
    """One rank of a replica. All its ranks get the same calls, and only the first returns completions."""

    def begin(self, stream: int, sampling: Sampling, demand: Demand, version: int) -> int:
        """Take up a stream, new or paused, and return how many sequences can run at once."""

    def run_round(self, requests: Mapping[int, Request]) -> Progress:
        """Queue these requests, whose `max_new_tokens` are set, and take up to `round_steps`."""

    def pause(self) -> int:
        """Set the stream's unfinished sequences aside, and return the tokens sampled since `begin`."""


class ReplicatedEngine(ABC):
    """The part of an engine that does not depend on where its replicas run."""

    replica_count: int
    context: int
    version = 0  # the training steps behind its weights
    _streams = 0

    @abstractmethod
    def call_replicas(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a `Replica` method on each replica at once, and return their first ranks' results."""

    def stream(self, sampling: Sampling) -> "ReplicatedStream":
        self._streams += 1
        return ReplicatedStream(self, self._streams, sampling)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
        stream, groups = self.stream(sampling), dict[int, Group]()
        for key, request in enumerate(requests):
            stream.add(key, request)
        while len(groups) < len(requests):
            groups |= stream.advance()
        stream.pause()
        return [groups[key] for key in range(len(requests))]


class ReplicatedStream:
    def __init__(self, engine: ReplicatedEngine, number: int, sampling: Sampling) -> None:
        self._engine, self._number, self._sampling = engine, number, sampling
        self._unfinished: dict[int, Request] = {}
        self._waiting: list[int] = []  # a heap of the keys that no replica has yet
        self._loads = [0] * engine.replica_count  # in sequences
        self._capacities: list[int] = []
        self._ready_for: Demand | None = None
        self._has_grown = False
        self._sampled_tokens = 0
        self.busy_seconds = 0.0

    def add(self, key: int, request: Request) -> None:
        limit = token_limit(request, self._sampling, self._engine.context)
        self._unfinished[key], self._has_grown = replace(request, max_new_tokens=limit), True
        heapq.heappush(self._waiting, key)

    def advance(self) -> dict[int, Group]:
        if self._has_grown or not self._ready_for:
            self._make_ready()
        reports: list[Progress] = self._engine.call_replicas("run_round", [(it,) for it in self._deal()])
        self._loads = [report.unfinished for report in reports]
        self.busy_seconds += max(report.seconds for report in reports)
        return {
            key: Group(self._unfinished.pop(key).prompt, completions)
            for report in reports
            for key, completions in report.finished.items()
        }

    def pause(self) -> int:
        sampled = self._sampled_tokens + (sum(self._call_all("pause")) if self._ready_for else 0)
        self._ready_for, self._sampled_tokens = None, 0
        return sampled

    def _make_ready(self) -> None:
        requests = self._unfinished.values()
        demand = Demand(
            math.ceil(len(requests) / len(self._loads)),
            max(len(it.prompt.token_ids) for it in requests),
            max(it.max_new_tokens or 0 for it in requests),
        )
        if not (self._ready_for and self._ready_for.covers(demand)):
            self._sampled_tokens = self.pause()
            begin = self._number, self._sampling, demand, self._engine.version
            self._capacities, self._ready_for = self._call_all("begin", *begin), demand
        self._has_grown = False

    def _deal(self) -> list[dict[int, Request]]:
        """Hold groups back while every replica is full, so that whichever empties first gets them."""
        shares: list[dict[int, Request]] = [{} for _ in self._loads]
        while self._waiting:
            fullness = [load / most for load, most in zip(self._loads, self._capacities, strict=True)]
            if min(fullness) >= _OVERSUBSCRIPTION and len(shares) > 1:
                break
            emptiest, key = fullness.index(min(fullness)), heapq.heappop(self._waiting)
            shares[emptiest][key] = self._unfinished[key]
            self._loads[emptiest] += self._sampling.samples
        return shares

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        return self._engine.call_replicas(method, [arguments] * len(self._loads))
