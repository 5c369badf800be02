"""Estimates the memory that conversion and its parity check take, in GiB."""

import os
from dataclasses import replace
from math import inf, prod

from omnigrpo.core.families.family import Family
from omnigrpo.core.hardware import GIB
from omnigrpo.core.planning.parameters import whole_model
from omnigrpo.core.planning.storage import STORED_BYTES
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import ParallelSettings

_PROCESS_GIB = 1.0  # Python, torch and transformers
_TENSOR_COPIES = 4  # as read, twice as it is rearranged, and the tensor before it
_BLOCK_COPIES = 3  # transformers holds a block's experts as read, stacked and joined


def conversion_memory(recipe: Recipe, model: Family) -> float:
    """Return the least that the convert stage needs. It uses more workers, and fp32, if there is room."""
    parity = recipe.model.check_parity * parity_memory(model, STORED_BYTES)
    return _PROCESS_GIB + max(worker_memory(model), parity)


def granted_memory(cluster: ClusterSettings) -> float:
    """In a job without GPUs, return what its pod or its Slurm allocation lets it take of the host."""
    if cluster.runtime == "kuberay":
        return cluster.kuberay.memory_gib - _PROCESS_GIB
    mib = int(os.environ.get("SLURM_MEM_PER_NODE", 0))  # 0 is all of the node's
    return mib / 1024 - _PROCESS_GIB if mib else inf


def worker_memory(model: Family) -> float:
    """Return what a process takes to convert a piece."""
    shallow = type(model)(model.source_config)  # listing every layer's experts would take a second
    shallow.language = replace(model.language, layers=model.language.kinds)
    largest = max(prod(tensor.shape) for tensor in shallow.language_tensors)
    return _PROCESS_GIB + _TENSOR_COPIES * STORED_BYTES * largest / GIB


def parity_memory(model: Family, value_bytes: int) -> float:
    """Return what the parity check holds: the largest block, and everything that is in no block."""
    language, size = model.language, len(model.names.block)
    layers = [sum(it.rank_size(ParallelSettings()) for it in layer.weights) for layer in language.layers]
    block = max(sum(layers[first : first + size]) for first in range(0, len(layers), size))
    outside = whole_model(model) + model.unused_parameters - sum(layers)
    # A table is read whole, and copied into place.
    loading = max(_BLOCK_COPIES * block, 2 * language.vocab * language.hidden)
    return value_bytes * (outside + loading) / GIB
