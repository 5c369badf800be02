"""Calls a group of Ray actors together, and fails the call as soon as any one of them fails."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from omnigrpo.core.errors import UserError
from omnigrpo.core.rollouts.stream import Progress
from omnigrpo.core.rollouts.weight_sync import Address, Rendezvous
from omnigrpo.infra.ray.placement import ActorPlacement
from omnigrpo.infra.ray.topology import address_environment
from omnigrpo.pipelines.workers.routes import share_routes

_BLAME_SECONDS = 2

type Calls = Mapping[Any, str]  # Ray's references to calls under way, each with the name of its actor


class ActorError(RuntimeError):
    """An actor failed or died. The others may be waiting for it, so its worker group is of no more use."""


class Worker:
    """The base of every actor in a worker group."""

    def __init__(self) -> None:
        self._host: str = ray.util.get_node_ip_address()
        self._listener: socket.socket | None = None
        os.environ.update(address_environment(self._host) | dict(os.environ))

    def listen(self) -> Address:
        """Open the rendezvous point of the next group that this actor leads."""
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        self._listener = socket.create_server((self._host, 0), family=family, backlog=socket.SOMAXCONN)
        return self._host, self._listener.getsockname()[1]

    def join(self, rendezvous: Rendezvous) -> Any:
        """Return a new process group. Its rank 0 must have called `listen`."""
        return rendezvous.process_group(self._listener if rendezvous.rank == 0 else None)

    def run(self, function: Callable[[], Any]) -> Any:
        return function()


class SamplingWorker(Worker):
    """A worker that may hold one rank of an engine."""

    _engine: Any

    def replica(self) -> int:
        return self._engine.replica

    def call_engine(self, method: str, arguments: tuple[Any, ...]) -> Any:
        result = getattr(self._engine, method)(*arguments)
        if isinstance(result, Progress):
            return replace(result, finished={key: share_routes(it) for key, it in result.finished.items()})
        return result


class WorkerGroup:
    def __init__(
        self, kind: type[Worker], placements: Sequence[ActorPlacement], roles: Sequence[str]
    ) -> None:
        self.places = [placement.place for placement in placements]
        self.hosts = [place.node.name for place in self.places]
        self.names = [f"{role} on {host}" for role, host in zip(roles, self.hosts, strict=True)]
        self.actors = [ray.remote(kind).options(**placement.options).remote() for placement in placements]

    def start_call(self, index: int, method: str, *args: Any) -> dict[Any, str]:
        return {getattr(self.actors[index], method).remote(*args): self.names[index]}

    def start_calls(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> dict[Any, str]:
        """Start a call on each actor whose index is a key, with that key's arguments."""
        return {
            call: name
            for index, own in arguments.items()
            for call, name in self.start_call(index, method, *own).items()
        }

    def start_on_all(self, method: str, *args: Any) -> dict[Any, str]:
        return self.start_calls(method, dict.fromkeys(range(len(self.actors)), args))

    def call_all(self, method: str, *args: Any) -> list[Any]:
        return results(self.start_on_all(method, *args))

    def on_ranks[T](self, function: Callable[[], T]) -> list[T]:
        """Call `function` in every actor at once."""
        return self.call_all("run", function)

    def stop(self) -> None:
        for actor in self.actors:
            ray.kill(actor)


def results(calls: Calls) -> list[Any]:
    """Wait for the calls' results, in order. Raise at the first failure: the others may never return."""
    waiting, returned = list(calls), {}
    while waiting:
        (call,), waiting = ray.wait(waiting)
        try:
            returned[call] = ray.get(call)
        except RayError as error:
            raise _cause({call: error} | _other_failures(waiting), calls) from error
    return [returned[call] for call in calls]


def _other_failures(waiting: list[Any]) -> dict[Any, RayError]:
    failures = {}
    for call in ray.wait(waiting, num_returns=len(waiting), timeout=_BLAME_SECONDS)[0] if waiting else ():
        try:
            ray.get(call)
        except RayError as error:
            failures[call] = error
    return failures


def _cause(failures: Mapping[Any, RayError], calls: Calls) -> Exception:
    """Pick the root cause. The peers of a dead actor often fail before Ray has reported its death."""
    for call, error in failures.items():
        if not isinstance(error, RayTaskError):
            return ActorError(f"The {calls[call]} died. {error}")
    for error in failures.values():
        if isinstance(error.cause, UserError):
            return error.cause
    call, error = next(iter(failures.items()))
    return ActorError(f"The {calls[call]} failed: {type(error.cause).__name__}: {error.cause}")
