"""What the ranks of the pool run. Arguments and results cross as plain pickles."""

import pickle

import torch

import omnigrpo.core.models.omni.vision
import omnigrpo.core.models.smolvlm.vision
import omnigrpo.core.training.checkpoint_trainer  # noqa: F401
from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from tests.support.models import new_trainer


def train_steps(folder, pickled_groups, steps, resume_from=None, save_to=None, **keys):
    trainer = new_trainer(Checkpoint(folder), **keys)
    if resume_from:
        trainer.resume(resume_from)
    metrics = [trainer.train(pickle.loads(pickled_groups), step) for step in steps]
    if save_to:
        trainer.save(save_to)
        trainer.finish_save()
    vision = trainer.policy.vision
    return {
        "metrics": metrics,
        "weights": {
            name: tensor.float().numpy().copy() for name, tensor in trainer.weights(trained_only=False)
        },
        "own_tower": vision
        and torch.cat([p.detach().float().flatten() for p in vision.parameters()]).numpy(),
    }


def count_encoded_images(folder, pickled_groups, **keys):
    trainer = new_trainer(Checkpoint(folder), **keys)
    vision, seen = trainer.policy.vision, []
    run_tower = vision.run_tower
    vision.run_tower = lambda images: seen.extend(images) or run_tower(images)
    for step in (1, 2):
        trainer.train(pickle.loads(pickled_groups), step)
    return len(seen)
