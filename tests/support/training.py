"""The real training loops in this process: an engine, the trainer, the grader and saves."""

import tempfile
from pathlib import Path

from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.core.rollouts.in_flight import RolloutSource
from omnigrpo.core.training.checkpoint_trainer import engine_on, start_sft_trainer, start_trainer
from omnigrpo.core.training.checkpointing import Saves
from omnigrpo.core.training.loop import run_grpo
from omnigrpo.core.training.sft import SupervisedSource, run_sft
from tests.support.engines import refit_engine
from tests.support.models import OMNI, converted, model_settings

VARIED_REWARDS = {"answer_format": "bare", "weights": {"omnigrpo.core.rewards.examples:letter_share": 1}}


class ListSink:
    def __init__(self):
        self.metrics, self.samples = {}, {}

    def log_metrics(self, step, metrics):
        self.metrics[step] = metrics

    def log_samples(self, step, samples):
        self.samples[step] = samples


def tiny_recipe(model=OMNI, rewards=VARIED_REWARDS, generation=None, **train):
    defaults = {
        "steps": 1,
        "prompts_per_step": 2,
        "group_size": 4,
        "precision": "fp32",
        "optimizer": {"lr": 1e-3},
    }
    return Recipe(
        model=model_settings(model),
        rewards=rewards,
        generation={"max_new_tokens": 6} | (generation or {}),
        train=defaults | train,
    )


def train_in_process(recipe, rows, folder, held_out=None, sink=None, should_pause=lambda: False):
    """Resumes from the saves in `folder`, as the train stage does."""
    checkpoint = converted(recipe.model.source)
    if recipe.generation.shares_weights:
        trainer = start_trainer(recipe, checkpoint.folder)
        engine = engine_on(trainer, Processor(checkpoint.metadata_folder, recipe.model), recipe.generation)
    else:
        engine = refit_engine(recipe.model.source, recipe.train.precision, recipe.generation.logprobs)
        trainer = start_trainer(recipe, checkpoint.folder)
    with (
        Saves(folder, recipe.train).locked() as saves,
        Grader(recipe.rewards, opens_thinking=False) as grader,
    ):
        start = saves.newest()
        if start.step:
            trainer.resume(saves.path(start.step))
        source = RolloutSource(recipe, rows, held_out or {}, engine.processor, grader)
        return run_grpo(engine, trainer, source, saves, sink or ListSink(), start, should_pause)


def warm_up_in_process(recipe, rows, folder, should_pause=lambda: False):
    """Resumes from the saves in `folder`, as the sft stage does."""
    recipe, checkpoint = recipe.for_sft(), converted(recipe.model.source)
    trainer = start_sft_trainer(recipe, checkpoint.folder)
    source = SupervisedSource(recipe, rows, Processor(checkpoint.metadata_folder, recipe.model))
    with Saves(folder, recipe.train).locked() as saves:
        if (start := saves.newest()).step:
            trainer.resume(saves.path(start.step))
        return run_sft(trainer, source, saves, ListSink(), start, should_pause)


def train_one_step(prepared_folder):
    with tempfile.TemporaryDirectory() as folder:
        return train_in_process(tiny_recipe(), PreparedData(prepared_folder).train, Path(folder)).history[0]
