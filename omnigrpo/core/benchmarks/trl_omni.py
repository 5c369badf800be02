"""The two things that TRL lacks to train Omni. Neither adds to its work."""

from functools import wraps
from typing import Any

from torch import Tensor


def adapt_omni(model: Any, processor: Any, grid: Tensor) -> None:
    """Every image must have this grid of patches."""
    _stack_images(model, processor, grid)
    _offer_backbone(model)


def _stack_images(model: Any, processor: Any, grid: Tensor) -> None:
    """TRL cannot cut packed patches into micro-batches. Images of one size can be stacked instead."""
    process, encode = type(processor).__call__, model.get_image_features

    def stacked(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = process(self, *args, **kwargs)
        if "image_grid_hw" in inputs:
            images = len(inputs.pop("image_grid_hw"))
            inputs["pixel_values"] = inputs["pixel_values"].reshape(images, int(grid.prod()), -1)
        return inputs

    @wraps(encode)
    def unstacked(pixel_values: Tensor, image_grid_hw: None = None, **kwargs: Any) -> Any:
        grids = grid.expand(len(pixel_values), 2).to(model.device)
        return encode(pixel_values.flatten(0, 1), grids, **kwargs)

    type(processor).__call__, model.get_image_features = stacked, unstacked


def _offer_backbone(model: Any) -> None:
    """TRL applies the head itself, to the output of a headless model, which Omni does not have."""
    language = model.language_model

    def backbone(*args: Any, **kwargs: Any) -> Any:
        outputs: list[Any] = []
        with language.model.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
            type(model).forward(model, *args, logits_to_keep=1, **kwargs)
        return outputs[0]

    vars(backbone)["get_image_features"] = model.get_image_features  # `generate` looks for it there
    model.headless, model.base_model_prefix = backbone, "headless"
    model.get_output_embeddings = language.get_output_embeddings
