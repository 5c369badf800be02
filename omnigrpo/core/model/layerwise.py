"""Runs the policy with the weights of only one layer in memory at a time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from omnigrpo.core.devices import compute_device, trim_host_memory
from omnigrpo.core.families.family import Family
from omnigrpo.core.hub.tensors import StoredTensors
from omnigrpo.core.layers.module import Layer
from omnigrpo.core.model.policy import Distribution, Policy
from omnigrpo.core.model.shards import Shard
from omnigrpo.core.recipes.train import TrainSettings


def load_layerwise(family: Family, settings: TrainSettings, stored: StoredTensors) -> Policy:
    """Return the policy, for inference. A layer reads its weights when it runs, then drops them."""
    # Megatron allocates a layer as it builds it, so each is emptied before the next is built.
    with register_module_module_registration_hook(_drop_if_layer):
        policy = Policy(family, settings, Distribution())
    shards = {id(shard.tensor): shard for shard in policy.weight_shards.shards}
    for layer in policy.language.decoder.layers:
        own = [shards.pop(id(parameter)) for parameter in layer.parameters()]
        layer.register_forward_pre_hook(partial(_load, own, stored))
        layer.register_forward_hook(_drop)
    for shard in shards.values():
        shard.fill(shard.tensor, stored)
    return policy


def _load(shards: Sequence[Shard], stored: StoredTensors, *_: Any) -> None:
    trim_host_memory()
    for shard in shards:
        empty = torch.empty(shard.tensor.shape, dtype=shard.tensor.dtype, device=compute_device())
        shard.tensor.data = shard.fill(empty, stored)


def _drop(layer: nn.Module, *_: Any) -> None:
    """Leave each parameter its shape, and one value of memory."""
    for parameter in layer.parameters():
        parameter.data = parameter.new_empty(()).expand(parameter.shape)


def _drop_if_layer(_parent: nn.Module, _name: str, module: nn.Module) -> None:
    if isinstance(module, Layer):
        _drop(module)
