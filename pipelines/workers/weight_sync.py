"""Conducts a refit between two fleets. Only the parcels' notes pass through this process."""

from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rollouts.weight_sync import Rendezvous, Transport
from omnigrpo.pipelines.workers.trainer import FleetWeights
from omnigrpo.pipelines.workers.worker_group import WorkerGroup, results


def transport_for(recipe: Recipe) -> Transport:
    if not recipe.cluster.gpus_per_node or recipe.generation.chosen_engine == "megatron":
        return "torch"
    return "ipc" if recipe.generation.colocated else "nccl"  # NCCL cannot join two processes on one GPU


class Link:
    def __init__(self, trainer: WorkerGroup, engine: WorkerGroup, transport: Transport) -> None:
        self._trainer, self._engine = trainer, engine
        # The trainer's rank that each of the engine's actors is served by.
        self._sources = [trainer.places.index(place) if transport == "ipc" else 0 for place in engine.places]
        size = 1 + len(engine.actors)
        address = None if transport == "ipc" else results(trainer.start_call(0, "listen"))[0]
        meetings = [Rendezvous(address, rank, size) if address else None for rank in range(size)]
        results(
            trainer.start_calls("connect", dict.fromkeys(self._sources, (transport, meetings[0])))
            | engine.start_calls("connect", {i: (transport, own) for i, own in enumerate(meetings[1:])})
        )

    def carry(self, weights: FleetWeights) -> None:
        """The ranks gather a bucket while the engine loads the one before."""
        trainer = self._trainer
        weights.begin()
        parcels = results(trainer.start_on_all("pack_next"))
        while parcels[0]:
            moving = trainer.start_calls("send", dict.fromkeys(self._sources, ()))
            moving |= self._engine.start_calls(
                "receive", {i: (parcels[r],) for i, r in enumerate(self._sources)}
            )
            parcels = results(trainer.start_on_all("pack_next") | moving)[: len(trainer.actors)]
        results(trainer.start_on_all("finish_weights"))
