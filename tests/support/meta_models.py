"""Full-size models on the meta device, where they take no memory."""

from collections import Counter
from unittest.mock import patch

import torch
from transformers import NemotronH_Omni_Reasoning_V3
from transformers.core_model_loading import revert_weight_conversion

from omnigrpo.core.model.policy import Distribution, Policy
from omnigrpo.core.model.process_groups import arrange_ranks, join_world
from omnigrpo.core.recipes.train import TrainSettings


def transformers_shapes(family):
    """The shape of each tensor that transformers would save, by its hub name."""
    with torch.device("meta"):
        model = NemotronH_Omni_Reasoning_V3(family.config)
    return {name: tuple(t.shape) for name, t in revert_weight_conversion(model, model.state_dict()).items()}


class _AllOnMeta(torch.overrides.TorchFunctionMode):
    """Megatron names its device at every allocation, which a default device does not override."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return func(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))


def megatron_regions(family):
    """How many values our Megatron model holds of each stored tensor."""
    settings = TrainSettings()
    join_world()
    arrange_ranks(settings.parallel)
    with (
        patch("omnigrpo.core.model.policy.compute_device", lambda: torch.device("meta")),
        patch("omnigrpo.core.model.shards.gather_objects", lambda own: [own]),  # gloo takes no meta tensor
        _AllOnMeta(),
    ):
        policy = Policy(family, settings, Distribution())
    held = Counter()
    for shard in policy.weight_shards.shards:
        for region in shard.regions:
            held[region.key, region.stored_shape] += region.box.size
    return held
