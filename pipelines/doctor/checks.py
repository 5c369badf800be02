"""Checks the real trainer and engine workers on a tiny model. Each check returns its finding or raises."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import ray

from omnigrpo.core.checkpoints.checkpoint import OPTIMIZER_FOLDER
from omnigrpo.core.checkpoints.torch_dist import TorchDistReader
from omnigrpo.core.data.synthetic import QUESTION, draw_scene
from omnigrpo.core.example import IMAGE_PLACEHOLDER, Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import Group, Prompt, RewardedGroup
from omnigrpo.core.images import png_file
from omnigrpo.core.precision.formats import FORMATS
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rollouts.engine import Request, Sampling
from omnigrpo.core.seeds import derive_seed
from omnigrpo.core.training.packing import GroupChunk, Packer
from omnigrpo.pipelines.doctor import on_ranks
from omnigrpo.pipelines.doctor.report import Fault
from omnigrpo.pipelines.workers.engine import EngineWorkers
from omnigrpo.pipelines.workers.launch import RolloutEngine
from omnigrpo.pipelines.workers.trainer import TrainerWorkers
from omnigrpo.pipelines.workers.worker_group import results

BUCKET_BYTES = 2**20  # so that even this model takes several
FEWEST_PROMPTS = 4
_SAME_WEIGHTS = "nothing to do: the engine reads the trainer's weights"
_NOT_SHARED = "nothing to do: no GPU is shared"


class DoctorChecks:
    def __init__(self, recipe: Recipe, processor: Processor, engine: RolloutEngine, trainer: TrainerWorkers):
        self._recipe, self._processor = recipe, processor
        self._engine, self._trainer = engine, trainer
        self._replicas = len(engine.hosts_by_replica)
        self._shares_gpus = recipe.generation.colocated and recipe.cluster.gpus_per_node
        self._limit = tmpe_limit(recipe)

    def check_collectives(self, seconds: float) -> str:
        calls = self._trainer.start_on_all("run", on_ranks.wrong_collectives)
        done, waiting = ray.wait(list(calls), num_returns=len(calls), timeout=seconds)
        problems = dict.fromkeys(waiting, f"was still waiting after {seconds:g} s")
        for call, wrong in zip(done, results({call: calls[call] for call in done}), strict=True):
            problems[call] = f"got a wrong {', '.join(wrong)}" * bool(wrong)
        self._blame_ranks([problems[call] for call in calls])
        return "all-reduce, all-gather and all-to-all, in every group"

    def wake(self) -> str:
        if self._engine.shares_weights:
            return _SAME_WEIGHTS
        self._trainer.offload(weights=False)
        self._engine.wake()
        return "the engine has its memory back" if self._shares_gpus else _NOT_SHARED

    def refit(self, version: int) -> str:
        if self._engine.shares_weights:
            return _SAME_WEIGHTS
        weights = self._trainer.weights(trained_only=bool(version))
        self._engine.refit(replace(weights, bucket_bytes=BUCKET_BYTES), version)
        self._trainer.offload(weights=True)
        return "the trained tensors" if version else "all tensors"

    def generate(self, version: int) -> list[Group]:
        """Sample from the same prompts each time, so that a cache that a refit left stale would show."""
        settings, train = self._recipe.generation, self._recipe.train
        count = max(
            FEWEST_PROMPTS, self._replicas, self._recipe.trainer_ranks // train.parallel.ranks_per_replica
        )
        requests = [Request(self._prompt(index), derive_seed(version, index)) for index in range(count)]
        sampling = Sampling(train.group_size, settings.max_new_tokens, settings.temperature, ignore_stop=True)
        return self._engine.generate(requests, replace(sampling, routed_experts=self._recipe.replays_routes))

    def sleep(self) -> str:
        if not isinstance(self._engine, EngineWorkers):
            self._trainer.restore()
            return _SAME_WEIGHTS
        if not self._shares_gpus:
            return _NOT_SHARED
        before = self._engine.on_ranks(on_ranks.free_share)
        self._engine.sleep()
        freed = np.subtract(self._engine.on_ranks(on_ranks.free_share), before)
        share = self._recipe.generation.gpu_memory_fraction
        if still_full := [index for index, own in enumerate(freed) if own < share / 4]:
            name, own = self._engine.names[still_full[0]], freed[still_full[0]]
            detail = f"The {name} freed {own:.1%} of its GPU, and its share is {share:.0%}."
            raise Fault(detail, [self._engine.hosts[index] for index in still_full])
        self._trainer.restore()
        return f"each engine process freed at least {freed.min():.1%} of its GPU"

    def check_agreement(self, groups: Sequence[Group]) -> str:
        """Compare every engine replica's logprobs with every trainer rank's, to show which is at fault."""
        by_rank = self._tmpe_by_rank(groups)
        wrong = {rank: ~(tmpe < self._limit) for rank, tmpe in by_rank.items()}
        worst = f"TMPE {np.max(list(by_rank.values())):.5f}, limit {self._limit}"
        if replicas := np.flatnonzero(np.all(list(wrong.values()), axis=0)).tolist():
            hosts = [host for replica in replicas for host in self._engine.hosts_by_replica[replica]]
            named = ", ".join(map(str, replicas))
            raise Fault(f"The engine's replica {named} disagrees with every trainer rank ({worst}).", hosts)
        ranks = range(len(self._trainer.actors))
        self._blame_ranks(
            [f"disagrees with the engine ({worst})" * bool(np.any(wrong.get(r))) for r in ranks]
        )
        return worst

    def update(self, groups: Sequence[Group]) -> str:
        norm = self._train(groups, step=1)
        moved = np.min(list(self._tmpe_by_rank(groups).values()))
        if not moved > self._limit:  # else the next refit could do nothing and pass
            raise Fault(f"It left the model as it was (gradient norm {norm:.3g}).", self._trainer.hosts)
        return f"gradient norm {norm:.3g}; the engine's weights are now stale, by TMPE {moved:.2f}"

    def save(self, folder: Path) -> str:
        self._trainer.save(folder)
        self._trainer.finish_save()
        self._saved = self._in_ranks(on_ranks.checksums)
        for part in (folder, folder / OPTIMIZER_FOLDER):
            TorchDistReader(part).verify()
        return "written by every rank, and verified"

    def resume(self, folder: Path, groups: Sequence[Group]) -> str:
        self._train(groups, step=2)  # or doing nothing would pass
        results(self._trainer.start_on_all("call", "resume", folder))
        problems = []
        for saved, found in zip(self._saved, self._in_ranks(on_ranks.checksums), strict=True):
            lost = [name for name in saved if not np.allclose(found[name], saved[name], rtol=1e-5, atol=0)]
            problems.append(f"did not get its {' and '.join(lost)} back" * bool(lost))
        self._blame_ranks(problems)
        return "after another update, every rank has the saved weights and optimizer state"

    def _train(self, groups: Sequence[Group], step: int) -> float:
        rewarded = [RewardedGroup(group, [n % 2 for n in range(len(group.completions))]) for group in groups]
        return self._trainer.train(rewarded, step)["grad_norm"]

    def _tmpe_by_rank(self, groups: Sequence[Group]) -> dict[int, np.ndarray]:
        """Return the TMPE of each rank that has logprobs, by replica. Idle replicas take groups in turn."""
        packer = Packer.of(self._recipe.train, self._processor.family)
        rows = [packer.row([GroupChunk.whole(group)]) for group in groups]
        tmpe = {}
        for rank, found in enumerate(self._in_ranks(on_ranks.logprobs, rows)):
            if found is not None:
                gaps = np.abs(np.array(found) - [row.targets.sampler_logprobs.numpy() for row in rows])
                tmpe[rank] = np.array(
                    [np.exp(gaps[own :: self._replicas]).mean() for own in range(self._replicas)]
                )
        return tmpe

    def _in_ranks(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return results(self._trainer.start_on_all("__ray_call__", function, *arguments))

    def _blame_ranks(self, problems: Sequence[str]) -> None:
        if ranks := [rank for rank, problem in enumerate(problems) if problem]:
            others = f" Ranks {', '.join(map(str, ranks[1:]))} failed too." * (len(ranks) > 1)
            detail = f"The {self._trainer.names[ranks[0]]} {problems[ranks[0]]}.{others}"
            raise Fault(detail, [self._trainer.hosts[rank] for rank in ranks])

    def _prompt(self, index: int) -> Prompt:
        if not self._processor.family.tower:
            return self._processor.encode(Example(str(index), f"What follows {index}?", ""))
        image = png_file(draw_scene(1 + index % 6, 64, random.Random(index)), str(index))
        return self._processor.encode(Example(str(index), IMAGE_PLACEHOLDER + QUESTION, "", (image,)))


def tmpe_limit(recipe: Recipe) -> float:
    """Return the highest acceptable TMPE. On GPUs, vLLM's kernels may round fp32 products to TF32."""
    if format := FORMATS.get(recipe.train.precision):
        return format.rounding_tmpe
    if recipe.train.precision != "fp32" or recipe.generation.precision == "fp8":
        return 1.1
    return 1.01 if recipe.cluster.gpus_per_node else 1.001
