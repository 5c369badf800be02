"""What the ranks of the pool run. Arguments and results cross as plain pickles."""

import pickle
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from megatron.core import ModelParallelConfig

import omnigrpo.core.families.omni.vision
import omnigrpo.core.families.smolvlm.vision  # noqa: F401
from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import RewardedGroup
from omnigrpo.core.layers.linear import ColumnLinear, RowLinear
from omnigrpo.core.model.policy import Distribution
from omnigrpo.core.model.process_groups import arrange_ranks
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.recipes.train import ParallelSettings
from omnigrpo.core.rollouts.engine import Sampling
from omnigrpo.core.training import checkpoint_trainer
from omnigrpo.core.training.checkpoint_trainer import engine_on
from tests.support.models import OMNI, model_settings, new_trainer
from tests.support.rollouts import rerouted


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


def through_biased_linears(x, weights):
    """A column-parallel layer and then a row-parallel one, as training runs them and as decoding does."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    arrange_ranks(ParallelSettings(tp=ranks))
    config = ModelParallelConfig(
        tensor_model_parallel_size=ranks, sequence_parallel=True, perform_initialization=False
    )
    x, up, up_bias, down, down_bias = map(torch.from_numpy, (x, *weights))
    options = {"config": config, "init_method": None, "bias": True, "skip_bias_add": False}
    column = ColumnLinear(*up.T.shape, **options)
    row = RowLinear(*down.T.shape, input_is_parallel=True, **options)
    with torch.no_grad():
        column.weight.copy_(up.chunk(ranks)[rank])
        column.bias.copy_(up_bias.chunk(ranks)[rank])
        row.weight.copy_(down.chunk(ranks, dim=1)[rank])
        row.bias.copy_(down_bias)
        trained, _ = row(column(x.chunk(ranks)[rank][:, None])[0])
        return trained[:, 0].numpy(), row.infer(column.infer(x)).numpy()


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
    engine = engine_on(trainer, processor, GenerationSettings(cpu_cache_gib=cache_gib))
    found = {"greedy": [group.completions[0].token_ids for group in engine.generate(requests, GREEDY)]}
    processor.stop_token_ids = EARLY_STOPS
    # One group the second time, so that some replicas have nothing but their experts to offer.
    for step, batch in ((1, requests), (2, requests[:1])):
        groups = engine.generate(batch, RAGGED)
        found[f"tokens {step}"] = [[c.token_ids for c in group.completions] for group in groups]
        found[f"tmpe {step}"] = trainer.train([RewardedGroup(g, [0, 1, 0.3]) for g in groups], step)["tmpe"]
    return found


def sample_with_routes(folder, pickled_requests, **keys):
    """The sampled groups, and the sums of two updates: as sampled, and with every choice moved to another."""
    checkpoint, requests = Checkpoint(folder), pickle.loads(pickled_requests)
    processor = Processor(checkpoint.metadata_folder, model_settings(OMNI))
    processor.stop_token_ids = EARLY_STOPS
    keys |= {"router_replay": True, "lora": checkpoint.lora and checkpoint.lora.settings}
    trainer = new_trainer(checkpoint, Distribution(banned=processor.banned_token_ids), **keys)
    engine = engine_on(trainer, processor, GenerationSettings(cpu_cache_gib=0.1))
    groups = engine.generate(requests, replace(RAGGED, routed_experts=True))
    rewarded = [RewardedGroup(group, [0, 1, 0.3]) for group in groups]
    metrics = [trainer.train(own, step) for step, own in enumerate((rewarded, rerouted(rewarded)), start=1)]
    return [group.completions for group in groups], metrics


def refit_broadcasts(folder, bucket_bytes, **keys):
    """Return how many broadcasts gathered the experts, how many tensors those are, and if they are right."""
    trainer = new_trainer(Checkpoint(folder), **keys)
    experts = [it for it in trainer.policy.family.model_tensors if it.lora_target == "experts"]
    one_by_one, calls, broadcast = [it.assemble(trainer.shards) for it in experts], [], dist.broadcast
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("omnigrpo.core.model.shards.BUCKET_BYTES", bucket_bytes)
        patch.setattr(
            dist, "broadcast", lambda tensor, *rest: calls.append(tensor.ndim) or broadcast(tensor, *rest)
        )
        found = dict(trainer.weights(trained_only=False))
    convolutions = (
        sum("conv1d.weight" in name for name in found) * 3
    )  # the only other 3-D tensors: x, B and C
    is_right = all(found[it.name].equal(own) for it, own in zip(experts, one_by_one, strict=True))
    return calls.count(3) - convolutions, len(experts), is_right


def time_slow_storage(folder, pickled_groups, save_to, **keys):
    """Return when this rank was in a collective, and when it waited for storage, as rank 0 is made to."""
    collectives, delays, slowed = [], [], set()

    def timed(function):
        def call(*args, **kwargs):
            start = time.monotonic()
            result = function(*args, **kwargs)
            collectives.append((start, time.monotonic()))
            return result

        return call

    def delay(what):
        if dist.get_rank() == 0 and what not in slowed:
            slowed.add(what)
            start = time.monotonic()
            time.sleep(0.4)
            delays.append((what, start, time.monotonic()))

    def slow(function, name):
        return lambda *args: delay(name(*args)) or function(*args)

    def slowly_taken(regions, part):
        for region in regions:
            yield region
            delay(f"write {part.name}")
        delay(f"flush {part.name}")

    saving, reader = checkpoint_trainer, checkpoint_trainer.TorchDistReader
    write = saving.write_regions
    with pytest.MonkeyPatch.context() as patch:
        for name in ("all_reduce", "all_gather_object", "barrier", "broadcast"):
            patch.setattr(dist, name, timed(getattr(dist, name)))
        patch.setattr(reader, "read", slow(reader.read, lambda it, _: f"read {it.folder.name}"))
        patch.setattr(saving, "write_index", slow(saving.write_index, lambda *_: "index"))
        patch.setattr(saving, "write_regions", lambda own, to, rank: write(slowly_taken(own, to), to, rank))
        trainer = new_trainer(Checkpoint(folder), **keys)
        trainer.train(pickle.loads(pickled_groups), 1)
        trainer.save(save_to)
        dist.barrier()  # as the refit's first collective
        trainer.finish_save()
        trainer.resume(save_to)
        dist.barrier()
    return collectives, delays
