"""What the ranks of the pool run. Arguments and results cross as plain pickles."""

import pickle

import torch

import omnigrpo.core.models.omni.vision
import omnigrpo.core.models.smolvlm.vision
import omnigrpo.core.training.checkpoint_trainer  # noqa: F401
from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.generation.engine import Sampling
from omnigrpo.core.generation.megatron.engine import engine_over
from omnigrpo.core.models.megatron.policy import Distribution
from omnigrpo.core.models.processor import Processor
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.training.updates import RewardedGroup
from tests.support.models import OMNI, model_settings, new_trainer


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


GREEDY, RAGGED = Sampling(1, 12, temperature=0), Sampling(3, 16)
EARLY_STOPS = tuple(range(20, 50))  # a random model would hardly ever draw its one stop token


def sample_and_train(folder, pickled_requests, cache_gib=0.1, **keys):
    """Greedy tokens; then twice, sampled tokens and their TMPE in the update that follows."""
    checkpoint, requests = Checkpoint(folder), pickle.loads(pickled_requests)
    processor = Processor(checkpoint.metadata_folder, model_settings(OMNI))
    trainer = new_trainer(checkpoint, Distribution(banned=processor.banned_token_ids), **keys)
    engine = engine_over(trainer, processor, GenerationSettings(cpu_cache_gib=cache_gib))
    found = {"greedy": [group.completions[0].token_ids for group in engine.generate(requests, GREEDY)]}
    processor.stop_token_ids = EARLY_STOPS
    # One group the second time, so that some lanes have nothing but their experts to offer.
    for step, batch in ((1, requests), (2, requests[:1])):
        groups = engine.generate(batch, RAGGED)
        found[f"tokens {step}"] = [[c.token_ids for c in group.completions] for group in groups]
        found[f"tmpe {step}"] = trainer.train([RewardedGroup(g, [0, 1, 0.3]) for g in groups], step)["tmpe"]
    return found
