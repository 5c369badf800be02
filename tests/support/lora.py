"""Trainers whose LoRA adapters are not zero."""

import functools

import torch

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.recipes.train import LoraSettings
from tests.support.models import converted, new_trainer, processor, scratch_folder

RANK = 6  # no multiple of what a kernel would like


def every_target(name, but=()):
    targets = [it for it in processor(name).family.lora_targets if it not in but]
    return {"rank": RANK, "alpha": 9.0, "targets": targets}


def saved(trainer):
    trainer.save(folder := scratch_folder() / "save")
    trainer.finish_save()
    return Checkpoint(folder)


@functools.cache
def adapted(name, but=()):
    """A LoRA checkpoint, in which each adapter changes the model."""
    trainer, generator = new_trainer(converted(name), lora=every_target(name, but)), torch.Generator()
    for parameter_name, parameter in trainer.policy.named_parameters():
        if parameter_name.endswith("_adapter.b"):
            parameter.data.copy_(0.05 * torch.randn(parameter.shape, generator=generator))
    return saved(trainer)


def resumed(checkpoint, **keys):
    return new_trainer(checkpoint, lora=LoraSettings.model_dump(checkpoint.lora.settings), **keys)
