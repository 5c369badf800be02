"""Times the work on the hosts that the GPUs wait for, in a step of `omni-mmpr-4n8g`. It needs no GPU.

The buffer, processor, grader and packer are the real ones. In the engine's place, random completions arrive
at a GPU's pace, and in Ray's place, whatever crosses between processes is pickled. Pixels and routes cross
as references, as they do on Ray, and the network is not timed.
"""

import pickle
import resource
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import NonNegativeFloat, PositiveInt

from omnigrpo.core.benchmarks.measuring import seconds_of
from omnigrpo.core.benchmarks.step_workload import examples_of
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import Completion, Media, PerToken, RewardedGroup
from omnigrpo.core.hardware import GIB
from omnigrpo.core.layers.moe.spec import MoeSpec
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.core.rollouts.buffer import BufferState, RolloutBuffer
from omnigrpo.core.rollouts.engine import Request
from omnigrpo.core.rollouts.in_flight import RolloutSource
from omnigrpo.core.rollouts.stream import Progress, ReplicatedEngine
from omnigrpo.core.tracking import PhaseTimer
from omnigrpo.core.training.objectives import GrpoObjective
from omnigrpo.core.training.packing import BatchBuilder

_ROUND_STEPS = 64
_IMAGES = 64  # that differ; each use is still decoded and processed anew


def run(
    prompts: PositiveInt = 512,
    tokens: PositiveInt = 3000,
    spread: NonNegativeFloat = 0.5,
    token_ms: NonNegativeFloat = 25,
    image_side: PositiveInt = 512,
    replay: bool = True,
) -> dict[str, Any]:
    """Time the second step, as the first waits for its prompts.

    Lengths have a mean of about `tokens`, and their logarithms a deviation of `spread`, both between prompts
    and within a group. At 0, all end in one round, and none can be graded earlier.
    """
    overrides = ["model={source: 'random:omni-30b', context: 16384}", f"train.prompts_per_step={prompts}"]
    recipe = load_recipe("omni-mmpr-4n8g", [*overrides, f"train.router_replay={replay}"])
    processor = Processor(resolve_model(recipe.model).metadata_folder(), recipe.model)
    grids = np.random.default_rng(0).integers(0, 256, (_IMAGES, 64, 64, 3), np.uint8)
    rows = examples_of([Image.fromarray(grid).resize((image_side, image_side)) for grid in grids])
    engine = _PacedEngine(processor, recipe, tokens, spread, token_ms / 1000)
    with Grader(recipe.rewards, False) as grader:
        source = RolloutSource(recipe, rows, {}, processor, grader, _as_stored)
        with closing(RolloutBuffer(engine, source, BufferState())) as buffer:  # type: ignore[arg-type]
            for step in (1, 2):
                engine.version, timer, cpu_before = step - 1, PhaseTimer(), time.process_time()
                with buffer.take(step, timer) as batch:
                    seconds, length = timer.metrics(), batch.metrics["completion_length"]
                    waits = _hand_over(recipe, processor, batch.groups)
                del batch
    waits["sampling"] = seconds["seconds/step"] - seconds["seconds/engine"]
    return {
        "wait_s": sum(waits.values()),
        "waits_s": waits,
        "of_sampling_s": {name: seconds[f"seconds/{name}"] for name in ("prompts", "reward")},
        "engine_s": seconds["seconds/engine"],
        "cpu_s": time.process_time() - cpu_before,
        "completion_length": length,
        "peak_memory_gib": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / GIB,
    }


def _as_stored(image: Media) -> Media:
    pickle.dumps(image.pixels["pixel_values"].to(torch.bfloat16))
    return replace(image, pixels={})


def _hand_over(recipe: Recipe, processor: Processor, groups: Sequence[RewardedGroup]) -> dict[str, float]:
    """Time planning and shipping on the driver, and the packing that one DP replica's ranks each do."""
    replicas = recipe.trainer_ranks // recipe.train.parallel.ranks_per_replica
    builder = BatchBuilder(recipe.train, replicas, processor.family, GrpoObjective(recipe.train))
    planned: list[Any] = []
    shipped = [b""]

    def ship() -> None:
        for share in planned:
            shipped[0] = pickle.dumps(share, pickle.HIGHEST_PROTOCOL)

    return {
        "planning": seconds_of(lambda: planned.extend(builder.plan(groups))),
        "shipping": seconds_of(ship),
        "packing": seconds_of(lambda: builder.pack(pickle.loads(shipped.pop()))),
    }


@dataclass(frozen=True)
class _StoredRoutes:
    shape: tuple[int, int, int]

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.ones(self.shape, np.uint8)  # writes each byte, as fetching it would


class _PacedEngine(ReplicatedEngine):
    """Runs every group at once. Its own work, like a GPU's, counts as the engine's time."""

    replica_count = 1

    def __init__(self, processor: Processor, recipe: Recipe, tokens: int, spread: float, pace: float) -> None:
        self.context, self._recipe, self._random = processor.context, recipe, np.random.default_rng(0)
        self._tokens, self._spread, self._pace = tokens, spread, pace
        prose = processor.tokenize(Path(__file__).read_text())
        self._prose = PerToken("i", prose * (1 + 2 * self.context // len(prose)))
        self._endings = [PerToken("i", processor.tokenize(f"</think> \\boxed{{{n}}}")) for n in range(2)]
        language = processor.family.language
        top_k = next(layer.top_k for layer in language.kinds if isinstance(layer, MoeSpec))
        self._choices = len(language.moe_layers), top_k
        self._running: dict[int, tuple[int, list[int]]] = {}  # with the step at which each ends
        self._steps = 0

    def call_replicas(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        if method != "run_round":
            return [1]
        return [self._round(*pickle.loads(pickle.dumps(arguments[0])))]

    def _round(self, requests: Mapping[int, Request]) -> Progress:
        start = time.perf_counter()
        for key, request in requests.items():
            logs = self._random.normal(0, self._spread, 1 + self._recipe.train.group_size)
            drawn = self._tokens * np.exp(logs[0] + logs[1:] - self._spread**2)
            lengths = drawn.clip(1, request.max_new_tokens).astype(int).tolist()
            self._running[key] = self._steps + max(lengths), lengths
        self._steps += _ROUND_STEPS
        ended = [key for key, (end, _) in self._running.items() if end <= self._steps]
        sent = pickle.dumps({key: self._completions(self._running.pop(key)[1]) for key in ended})
        time.sleep(max(start + _ROUND_STEPS * self._pace - time.perf_counter(), 0))
        seconds, finished = time.perf_counter() - start, pickle.loads(sent)
        return Progress(finished, len(self._running), seconds)

    def _completions(self, lengths: Sequence[int]) -> tuple[Completion, ...]:
        starts = self._random.integers(0, self.context, len(lengths)).tolist()
        ids = [
            (self._prose[start : start + length] + self._endings[index % 2])[-length:]
            for index, (start, length) in enumerate(zip(starts, lengths, strict=True))
        ]
        logprob, version = PerToken("f", [-1]), PerToken("i", [self.version])
        return tuple(
            Completion(it, logprob * len(it), "stop", None, version * len(it), self._routes(len(it)))
            for it in ids
        )

    def _routes(self, tokens: int) -> Any:
        return _StoredRoutes((tokens, *self._choices)) if self._recipe.replays_routes else None
