"""Megatron's linear layers and our experts in a low precision. Their weights and names stay as they are."""

from collections.abc import Iterable
from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from omnigrpo.core.errors import UserError
from omnigrpo.core.layers.choice import RunExperts, choose_kernels
from omnigrpo.core.layers.coverage import precision_problems, quantised_layers
from omnigrpo.core.layers.modules import Experts
from omnigrpo.core.layers.spec import LanguageShape
from omnigrpo.core.precision.arithmetic import Arithmetic
from omnigrpo.core.precision.formats import FORMATS
from omnigrpo.core.precision.linear import quantised_linear
from omnigrpo.core.recipes.train import TrainSettings


class _QuantisedProduct:
    arithmetic: Arithmetic

    def _forward_impl(
        self, input: Tensor, weight: Tensor, sequence_parallel: bool, tp_group: Any, **_: Any
    ) -> Tensor:
        """Our layers have no bias, and no tensor parallelism without sequence parallelism."""
        return quantised_linear(input, weight, self.arithmetic, tp_group if sequence_parallel else None)


class QuantisedColumns(_QuantisedProduct, ColumnParallelLinear):
    pass


class QuantisedRows(_QuantisedProduct, RowParallelLinear):
    pass


class QuantisedExperts(Experts):
    arithmetic: Arithmetic
    run_experts: RunExperts

    def forward(self, tokens: Tensor, chosen: Tensor, probs: Tensor) -> Tensor:
        return self.run_experts(tokens, chosen, probs, self.up, self.down, self.arithmetic)


_QUANTISED = {
    ColumnParallelLinear: QuantisedColumns,
    RowParallelLinear: QuantisedRows,
    Experts: QuantisedExperts,
}


def quantise_layers(layers: Iterable[Any], shape: LanguageShape, settings: TrainSettings) -> None:
    """Gives this rank's layers the recipe's precision, if that is a low one."""
    if not (format := FORMATS.get(settings.precision)):
        return
    if problems := precision_problems(shape, settings):
        raise UserError(f"{'; '.join(problems)}. Change train.precision.")
    arithmetic, run_experts = choose_kernels(format, settings.emulate_precision)
    inner = (layer for layer in layers if layer.layer_number - 1 in quantised_layers(shape))
    for module in (module for layer in inner for module in layer.modules()):
        if type(module) in _QUANTISED:
            module.__class__ = _QUANTISED[type(module)]
            module.arithmetic = arithmetic
            if isinstance(module, QuantisedExperts):
                module.run_experts = run_experts
