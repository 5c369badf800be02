"""Runs transformers' model with the weights of only one block in memory at a time."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from omnigrpo.core.devices import compute_device, trim_host_memory
from omnigrpo.core.families.family import Family
from omnigrpo.core.hub.renames import renamed
from omnigrpo.core.hub.tensors import Shape


@dataclass(frozen=True)
class _Unread:
    """Stands for a tensor in a state dict. transformers indexes it when it wants the values."""

    read: Callable[[], Any]

    def __getitem__(self, _: Any) -> Any:
        return self.read()


@dataclass(frozen=True)
class _Absent:
    """Stands for values that stay on the meta device, wherever transformers asks to have them."""

    shape: Shape

    def to(self, device: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty(self.shape, dtype=dtype, device="meta")


def load_blockwise(
    family: Family, shapes: Mapping[str, Shape], read: Callable[[str], Tensor], dtype: torch.dtype
) -> Any:
    """Return transformers' model, for inference. A block reads its weights when it runs, then drops them.

    The tensors go through transformers' own renaming and fusing, so they may have any names that it loads.
    """
    pattern, renames = re.compile(rf"{re.escape(family.names.layers)}\.(\d+)\."), family.native_renames()
    by_block: dict[int, dict[str, _Unread]] = defaultdict(dict)
    outline = {name: _Unread(partial(read, name)) for name in shapes}
    for name, shape in shapes.items():
        if found := pattern.match(renamed(name, renames)):
            by_block[int(found[1])][name] = outline[name]
            outline[name] = _Unread(partial(_Absent, shape))
    model = family.load_reference(None, dtype, state_dict=outline)
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.is_meta:
            tensor.data = tensor.data.to(compute_device())
    mapping = get_model_conversion_mapping(model)
    loading = LoadStateDictConfig(
        dtype=dtype, dtype_plan=model._get_dtype_plan(dtype), weight_mapping=mapping
    )
    blocks = next(it for it in model.modules() if isinstance(it, nn.ModuleList) and _lacks_weights(it))
    for number, block in enumerate(blocks):
        block.register_forward_pre_hook(partial(_load, model, by_block[number], loading))
        block.register_forward_hook(partial(_drop, block.state_dict()))
    return model


def _load(model: Any, tensors: Any, loading: LoadStateDictConfig, block: nn.Module, _args: Any) -> None:
    report, _ = convert_and_load_state_dict_in_model(model, tensors, loading)
    if _lacks_weights(block):  # transformers only notes what went wrong
        raise RuntimeError(f"transformers could not load a block: {report.conversion_errors}")
    block.to(compute_device())


def _drop(on_meta: Mapping[str, Tensor], block: nn.Module, _args: Any, _output: Any) -> None:
    block.load_state_dict(on_meta, assign=True)
    trim_host_memory()


def _lacks_weights(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in module.state_dict().values())
