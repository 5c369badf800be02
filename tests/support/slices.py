"""A trainer and an engine in one process, on a random model that is never written to disk."""

from omnigrpo.core.benchmarks.subject import load_processor
from omnigrpo.core.benchmarks.workload import make_groups
from omnigrpo.core.checkpoints.random_models import RandomCheckpoint
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.groups import RewardedGroup
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.rollouts.engine import Request, Sampling
from omnigrpo.core.rollouts.engines.start import start_engine
from omnigrpo.core.training.checkpoint_trainer import engine_on, start_trainer
from omnigrpo.core.training.loop import sync_weights

SETTINGS = [
    "model.context=1024",
    "generation.gpu_memory_fraction=0.03",
    "train.parallel={}",
    "train.freeze=[]",
    "train.recompute=true",
    "train.mismatch.limit=1e30",
    "train.optimizer={lr: 1.0e-5, state: compact}",
]
SAMPLING = Sampling(4, 160, ignore_stop=True)  # longer than GPT-OSS's window


def grpo_steps(model, engine_name, overrides):
    """Return three steps' metrics, and the TMPE of the first step's samples under the last weights."""
    recipe = load_recipe(
        "smoke", [*SETTINGS, f"model.source={model}", f"generation.engine={engine_name}", *overrides]
    )
    folder = resolve_model(recipe.model).metadata_folder()
    engine = None if recipe.generation.shares_weights else start_engine(folder, recipe, load_weights=False)
    if engine:
        engine.sleep()
    trainer, processor = start_trainer(recipe, RandomCheckpoint(folder)), load_processor(model)
    engine = engine or engine_on(trainer, processor, recipe.generation)
    requests = [Request(group.prompt, 100 * n) for n, group in enumerate(make_groups(processor, 2, 1, 1))]
    samples, history = [], []
    for step in (1, 2, 3):
        sync_weights(trainer, engine, step - 1, trained_only=step > 1)
        samples.append([RewardedGroup(it, [0, 1, 0.3, 1]) for it in engine.generate(requests, SAMPLING)])
        engine.sleep()
        trainer.restore()
        history.append(trainer.train(samples[-1], step))
    return history, trainer.train(samples[0], 4)["tmpe"]
