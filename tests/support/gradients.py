"""Our gradients and transformers', under hub names."""

import torch

from omnigrpo.core.families.reference import reference_logprobs
from omnigrpo.core.training.objectives import advantages
from tests.support.models import reference_model


def gradients(trainer, groups):
    """The update's sums, and its gradient under hub names."""
    (update,) = trainer.batch_builder.build(groups)[0]
    sums = trainer.forward_backward(update) | {"row_tokens": update.row_tokens}
    for parameter in trainer.policy.parameters():
        parameter.data.copy_(parameter.main_grad if parameter.requires_grad else torch.zeros(()))
    return sums, {name: t.clone() for name, t in trainer.weights() if "correction_bias" not in name}


def assert_same_gradients(ours, theirs, tolerance=1e-5):
    for name, gradient in ours.items():
        # Some gradients are zero but for rounding: a softmax ignores its keys' bias.
        assert (gradient - theirs[name]).norm() <= tolerance * theirs[name].norm() + 1e-7, name


def hub_gradients(model):
    from transformers.core_model_loading import revert_weight_conversion

    found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    if model.config.model_type == "qwen3_vl_moe":  # its experts are turned in loading, and never back
        return {name: it.mT if it.ndim == 3 else it for name, it in found.items()}
    return revert_weight_conversion(model, found)


def transformers_gradients(name, groups, loss_settings):
    backward_of_grpo(model := reference_model(name), groups, loss_settings)
    return hub_gradients(model)


def backward_of_grpo(model, groups, loss_settings):
    tokens = sum(
        len(completion.token_ids) for rewarded in groups for completion in rewarded.group.completions
    )
    for rewarded in groups:
        group = rewarded.group
        for completion, advantage in zip(
            group.completions, advantages(rewarded.rewards, loss_settings), strict=True
        ):
            (-advantage * reference_logprobs(model, group.prompt, completion).sum() / tokens).backward()
