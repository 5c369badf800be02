"""The sound tower's tensors. They are checked and carried along, and never run."""

from typing import Any

import torch
from transformers import AutoModel

from omnigrpo.core.hub.tensors import Shape


def sound_shapes(config: Any) -> dict[str, Shape]:
    if (audio := config.audio_config) is None:
        return {}
    with torch.device("meta"):
        encoder = AutoModel.from_config(audio).state_dict()
    shapes = {f"sound_encoder.encoder.{name}": tuple(tensor.shape) for name, tensor in encoder.items()}
    shapes["sound_projection.norm.weight"] = (audio.hidden_size,)
    widths = (audio.hidden_size, audio.projection_hidden_size, config.text_config.hidden_size)
    for number in (1, 2):
        shapes[f"sound_projection.linear{number}.weight"] = (widths[number], widths[number - 1])
        if audio.projection_bias:
            shapes[f"sound_projection.linear{number}.bias"] = (widths[number],)
    return shapes
