"""Logprobs by transformers' own model, one completion at a time: the route that ours must agree with."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from omnigrpo.core.groups import Completion, Prompt


def reference_logprobs(model: Any, prompt: Prompt, completion: Completion) -> Tensor:
    ids = completion.token_ids
    logits = model(**model_inputs(prompt, model, ids[:-1]), use_cache=False).logits[0, -len(ids) :]
    return logits.float().log_softmax(-1).gather(1, torch.tensor(ids, device=logits.device)[:, None])[:, 0]


def model_inputs(prompt: Prompt, model: Any, then: Sequence[int] = ()) -> dict[str, Tensor]:
    """Return what transformers' model takes for a prompt and the tokens after it."""
    device, names = model.device, prompt.media[0].pixels if prompt.media else ()
    inputs = {name: torch.cat([image.pixels[name] for image in prompt.media]).to(device) for name in names}
    # Tiles come as [tiles, channels, height, width], and the model wants a batch of such stacks.
    images = {name: value[None] if value.ndim == 4 else value for name, value in inputs.items()}
    return with_token_ids(images, torch.tensor([[*prompt.token_ids, *then]]), model)


def with_token_ids(images: dict[str, Tensor], ids: Tensor, model: Any) -> dict[str, Tensor]:
    inputs = images | {"input_ids": ids.to(model.device)}
    if "image_grid_thw" in images:  # without these, it would silently give an image the positions of text
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id).int()
    return inputs
