"""Compact and offloaded optimizer state, and lending the GPU to an engine."""

import gc
import weakref

import pytest
import torch

from omnigrpo.core.training.offload import Offloadable
from tests.support.models import OMNI, converted, new_trainer, recorded_groups


def bf16_trainer(state="compact", **keys):
    return new_trainer(converted(OMNI), precision="bf16", optimizer={"lr": 1e-4, "state": state}, **keys)


def flat_weights(trainer):
    return torch.cat([tensor.flatten().float() for _, tensor in trainer.weights()])


def train(trainer, steps):
    for step in steps:
        trainer.train(recorded_groups(OMNI), step)
    return flat_weights(trainer)


def assert_same_move(found, expected, start):
    """To the bit on a CPU. On a GPU, attention's backward pass adds in no fixed order."""
    assert (found - expected).norm() <= (0.05 if found.is_cuda else 0) * (expected - start).norm()
    assert not torch.equal(expected, start)


def test_compact_state_is_half_the_size_and_learns_the_same():
    moves, sizes = {}, {}
    for state in ("fp32", "compact"):
        trainer = bf16_trainer(state, freeze=())
        start = flat_weights(trainer)
        moves[state] = train(trainer, range(1, 4)) - start
        state_bytes = sum(tensor.nbytes for tensor in trainer.optimizer.state_tensors())
        sizes[state] = state_bytes / sum(parameter.numel() for parameter in trainer.policy.parameters())
    assert sizes == pytest.approx({"fp32": 12, "compact": 6}, abs=0.01)
    assert torch.cosine_similarity(moves["fp32"], moves["compact"], dim=0) > 0.98


def test_compact_state_resumes_exactly_even_on_the_host(tmp_path):
    unbroken = bf16_trainer()
    start = train(unbroken, [1])
    unbroken.save(tmp_path)
    unbroken.finish_save()
    expected = train(unbroken, [2])
    resumed = bf16_trainer(offload_optimizer=True)
    resumed.resume(tmp_path)
    assert not any(tensor.is_cuda for tensor in resumed.optimizer.state_tensors())
    assert_same_move(train(resumed, [2]), expected, start)


def test_views_are_valid_again_after_their_storage_was_away():
    whole = torch.arange(10.0)
    memory = Offloadable([whole[:4], whole[4:]])
    for expected in (4, 5):
        memory.offload()
        memory.offload()
        assert whole.untyped_storage().nbytes() == 0
        memory.restore()
        assert whole[4] == expected
        whole += 1


def test_a_dropped_trainer_frees_its_buffers():
    trainer = bf16_trainer()
    train(trainer, [1])
    parameter = next(trainer.policy.parameters())
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (parameter, parameter.main_grad)]
    del trainer, parameter
    gc.collect()
    assert [storage() for storage in storages] == [None, None]


@pytest.mark.gpu
def test_offloading_frees_the_gpu_and_training_goes_on():
    expected = train(bf16_trainer(), [1, 2])
    trainer = bf16_trainer()
    start = train(trainer, [1])
    weight_bytes = sum(parameter.nbytes for parameter in trainer.policy.parameters())
    gc.collect()
    held = torch.cuda.memory_allocated()
    trainer.offload(weights=False)
    assert held - torch.cuda.memory_allocated() > 4.9 * weight_bytes
    assert torch.equal(flat_weights(trainer), start)
    trainer.offload(weights=True)
    assert held - torch.cuda.memory_allocated() > 5.9 * weight_bytes
    trainer.restore()
    assert_same_move(train(trainer, [2]), expected, start)
