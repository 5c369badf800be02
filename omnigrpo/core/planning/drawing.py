"""Ranks and replicas on their nodes, as text."""

from collections import defaultdict
from itertools import batched

from omnigrpo.core.planning.placement import Layout
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import ParallelSettings

type Device = dict[str, int]  # what runs on one GPU: a rank with its place in each group, and a replica

MOST_NODES = 8
MOST_COLUMNS = 16
_LABELS = {"rank": "trainer rank", "replica": "replica"}


def devices_by_node(recipe: Recipe, layout: Layout) -> dict[str, list[Device]]:
    nodes: dict[str, dict[int, Device]] = defaultdict(lambda: defaultdict(dict))
    for rank, place in enumerate(layout.trainer.places):
        nodes[place.node.name][place.device] |= _coordinates(
            rank, recipe.train.parallel, recipe.trainer_ranks
        )
    for index, replica in enumerate(layout.replicas):
        for place in replica.places:
            nodes[place.node.name][place.device]["replica"] = index
    return {name: [devices[index] for index in sorted(devices)] for name, devices in nodes.items()}


def draw(nodes: dict[str, list[Device]]) -> list[str]:
    """A column for each device, and a line for each kind of group that has more than one member."""
    everything = [device for devices in nodes.values() for device in devices]
    keys = [
        key
        for key in ("rank", "tp", "cp", "ep", "pp", "dp", "replica")
        if key in _LABELS or any(device.get(key) for device in everything)
    ]
    lines = []
    for name, devices in list(nodes.items())[:MOST_NODES]:
        for columns in batched(devices, MOST_COLUMNS):
            shown = [key for key in keys if any(key in device for device in columns)]
            for key in shown:
                cells = "".join(f"{device.get(key, '.'):>4}" for device in columns)
                lines.append(f"{name if key == shown[0] else '':<8}{_LABELS.get(key, '  ' + key):<13}{cells}")
    return lines + ([f"and {len(nodes) - MOST_NODES} more nodes"] if len(nodes) > MOST_NODES else [])


def _coordinates(rank: int, parallel: ParallelSettings, ranks: int) -> Device:
    """Megatron's order: tp, cp, dp, pp from the innermost; and for experts, ep first."""
    per_stage, sharing = ranks // parallel.pp, parallel.tp * parallel.cp
    return {
        "rank": rank,
        "tp": rank % parallel.tp,
        "cp": rank % sharing // parallel.tp,
        "ep": rank % parallel.ep,
        "pp": rank // per_stage,
        "dp": rank % per_stage // sharing,
    }
