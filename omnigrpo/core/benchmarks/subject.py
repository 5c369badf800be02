"""Builds our side of the GPU benchmarks: the real trainer, with random weights made on the device."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field

from omnigrpo.core.benchmarks.measuring import release_memory
from omnigrpo.core.checkpoints.random_models import random_tensors
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.devices import compute_device
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.families.registry import RANDOM_PREFIX, random_config
from omnigrpo.core.groups import Group, RewardedGroup
from omnigrpo.core.model.process_groups import join_world
from omnigrpo.core.model.shards import ModelShards
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.train import MismatchSettings, TrainSettings
from omnigrpo.core.training.objectives import GrpoObjective
from omnigrpo.core.training.packing import Update
from omnigrpo.core.training.trainer import Trainer

GroupSize = Annotated[int, Field(ge=2)]


def check_model(model: str) -> None:
    if not model.startswith(RANDOM_PREFIX):
        raise UserError(f"This benchmark runs on random:omni-slice or another random model, not {model}.")
    random_config(name := model.removeprefix(RANDOM_PREFIX))  # refuses an unknown one
    if not (name.startswith("tiny-") or torch.cuda.is_available()):
        raise UserError(
            f"{model} needs an 80 GB GPU. To rehearse on a CPU, add --set model=random:tiny-omni."
        )


def load_processor(model: str) -> Processor:
    check_model(model)
    if join_world() > 1:
        raise UserError("This benchmark measures one device. Run it without torchrun.")
    settings = ModelSettings(source=model)
    return Processor(resolve_model(settings).metadata_folder(), settings)


def build_trainer(family: Family, **settings: Any) -> Trainer:
    """Build a trainer that trains every weight and masks no completion for its sampler logprobs."""
    release_memory()
    train = TrainSettings(freeze=(), mismatch=MismatchSettings(limit=1e30), **settings)
    return Trainer(family, train, GrpoObjective(train), partial(load_random_weights, family))


def load_random_weights(family: Family, shards: ModelShards) -> None:
    shards.load_hub_tensors(random_tensors(family, device=str(compute_device())))


def plan_update(trainer: Trainer, groups: Sequence[Group]) -> Update:
    """Pack an update with alternating rewards, so that no advantage is zero and nothing is skipped."""
    rewarded = [
        RewardedGroup(group, [index % 2 for index in range(len(group.completions))]) for group in groups
    ]
    return trainer.batch_builder.build(rewarded)[0][0]
