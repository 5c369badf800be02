"""Finds out which tensors of a refit reached a parameter. vLLM's loaders skip unknown names in silence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LoadTracker(TorchDispatchMode):
    """Follows tensors through whatever a loader does to them, and notes each copy into a parameter."""

    def __init__(self, model: nn.Module, sent: Sequence[tuple[str, Tensor]]) -> None:
        super().__init__()
        self.arrived: set[str] = set()  # hub names
        self.written: set[str] = set()  # the model's own names
        # Of parameters that share their memory, the first is loaded, and the others are views of it.
        named = reversed([*model.named_parameters()])
        self._parameters = {parameter.untyped_storage().data_ptr(): name for name, parameter in named}
        self._origins = {tensor.data_ptr(): name for name, tensor in sent}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = _tensors(args[1:] if func is torch.ops.aten.copy_.default else args)
        origin = next(filter(None, (self._origins.get(tensor.data_ptr()) for tensor in inputs)), None)
        for output in _tensors(result):
            parameter = self._parameters.get(output.untyped_storage().data_ptr())
            if parameter is None:
                # Record it even without an origin: a new tensor may reuse the address of a freed one.
                self._origins[output.data_ptr()] = origin or ""
            elif origin and func is torch.ops.aten.copy_.default:
                self.arrived.add(origin)
                self.written.add(parameter)
        return result


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]
