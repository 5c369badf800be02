"""Logprobs by transformers' own model, one completion at a time: the route that ours must agree with."""

from typing import Any

import torch
from torch import Tensor

from omnigrpo.core.groups import Completion, Prompt


def reference_logprobs(model: Any, prompt: Prompt, completion: Completion) -> Tensor:
    ids = torch.tensor([[*prompt.token_ids, *completion.token_ids]], device=model.device)
    logits = model(**model_inputs(prompt, model.device) | {"input_ids": ids[:, :-1]}, use_cache=False).logits
    count = len(completion.token_ids)
    return logits[0, -count:].float().log_softmax(-1).gather(1, ids[0, -count:, None].to(logits.device))[:, 0]


def model_inputs(prompt: Prompt, device: torch.device) -> dict[str, Tensor]:
    names = prompt.media[0].pixels if prompt.media else ()
    inputs = {name: torch.cat([image.pixels[name] for image in prompt.media]).to(device) for name in names}
    # Tiles come as [tiles, channels, height, width], and the model wants a batch of such stacks.
    images = {name: value[None] if value.ndim == 4 else value for name, value in inputs.items()}
    return images | {"input_ids": torch.tensor([prompt.token_ids], device=device)}
