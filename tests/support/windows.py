"""What a rank runs to compare encoding images row by row with encoding them in windows."""

import pickle
from dataclasses import replace
from unittest.mock import patch

import torch

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from tests.support.models import new_trainer


def compare_windows(folder, pickled_groups, **keys):
    trainer = new_trainer(Checkpoint(folder), row_tokens=300, **keys)
    # Rows far shorter than a window, with every group split among them.
    batch_builder = replace(
        trainer.batch_builder, settings=trainer.settings.model_copy(update={"row_tokens": 60})
    )
    update = batch_builder.build(pickle.loads(pickled_groups))[0][0]
    calls, gradients, backward_passes = [], [], []
    if trainer.policy.vision:
        trainer.policy.vision.projector.register_forward_hook(
            lambda *_: calls.append(torch.is_grad_enabled())
        )
    for together in (False, True):
        calls.clear()
        with patch("omnigrpo.core.model.policy._batches_images", return_value=together):
            trainer.forward_backward(update)
        trained = (parameter for parameter in trainer.policy.parameters() if parameter.requires_grad)
        gradients.append(torch.cat([parameter.main_grad.flatten() for parameter in trained]))
        backward_passes.append(sum(calls))
    error = (gradients[1] - gradients[0]).norm() / gradients[0].norm()
    return {"error": error.item(), "backward_passes": backward_passes}
