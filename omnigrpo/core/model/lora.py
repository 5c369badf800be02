"""Gives one rank's weights their LoRA adapters, each sharded as its weight is."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from omnigrpo.core.families.adapters import AdaptedLinear, Adapters, b_region
from omnigrpo.core.hub.tensors import Region
from omnigrpo.core.kernels.gradients import AccumulatingLinear
from omnigrpo.core.layers.adapter import Adapter
from omnigrpo.core.model.shards import Shard

# These say over which ranks Megatron adds up the gradient of a parameter that it has not cut.
_REDUCTION_MARKS = ("allreduce", "sum_gradients_across_tp_domain")


class _AdaptedVisionLinear(AccumulatingLinear):
    weight_adapter: Adapter

    def forward(self, x: Tensor) -> Tensor:
        return self.weight_adapter(super().forward(x), x)


def attach_adapters(model: nn.Module, shards: Sequence[Shard], adapters: Adapters) -> list[Shard]:
    """Give the module of each adapted parameter NAME a `NAME_adapter` of zeros. Return their shards."""
    owners: dict[Tensor, tuple[nn.Module, str]] = {
        parameter: (module, name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
    }
    added: list[Shard] = []
    for shard in shards:
        # An expert's gate and up have one A between them.
        if linears := list({it.a.key: it for it in adapters.fused_in(shard.regions[0])}.values()):
            module, name = owners[shard.tensor]
            if isinstance(module, AccumulatingLinear):
                module.__class__ = _AdaptedVisionLinear
                linears = [it for it in linears if it.regions == shard.regions]  # the hub stacks q, k and v
            adapter = _new_adapter(shard, linears, adapters.settings.scale)
            setattr(module, f"{name}_adapter", adapter)
            added += _factor_shards(adapter, shard, linears)
    return added


def _new_adapter(shard: Shard, linears: Sequence[AdaptedLinear], scale: float) -> Adapter:
    weight, rank = shard.tensor, linears[0].rank
    *experts, outputs, inputs = weight.shape
    a, b = weight.new_zeros(*experts, len(linears) * rank, inputs), weight.new_zeros(*experts, outputs, rank)
    if len(linears) == 1:
        return Adapter(a, b, scale)
    owners = torch.stack([_rows_of(linear, shard.regions) for linear in linears], dim=1)
    return Adapter(a, b, scale, owners.to(weight))


def _rows_of(linear: AdaptedLinear, held: Sequence[Region]) -> Tensor:
    """Say for each of a rank's rows of a fused weight whether it is this layer's."""
    is_own = torch.zeros(held[0].stored_shape[0], dtype=torch.bool)
    for region in linear.regions:
        is_own.narrow(0, region.box.offset[0], region.box.shape[0]).fill_(True)
    return torch.cat([is_own.narrow(0, region.box.offset[0], region.box.shape[0]) for region in held])


def _factor_shards(adapter: Adapter, shard: Shard, linears: Sequence[AdaptedLinear]) -> Iterator[Shard]:
    """Tensor parallelism cuts B with a weight's rows, or A with its columns. The other factor is copied."""
    marks, tp = vars(shard.tensor), parallel_state.get_tensor_model_parallel_group()
    a = replace(shard, tensor=adapter.a, regions=tuple(it.a_within(shard.regions[0]) for it in linears))
    b = replace(shard, tensor=adapter.b, regions=tuple(b_region(it, linears[0].rank) for it in shard.regions))
    for factor, cut_along in ((a, 1), (b, 0)):
        own = vars(factor.tensor)
        own |= {name: marks[name] for name in _REDUCTION_MARKS if name in marks}
        if not marks.get("tensor_model_parallel"):
            yield factor
        elif marks["partition_dim"] == cut_along:
            own["tensor_model_parallel"] = True
            yield factor
        else:
            own["sequence_parallel"] = tp.size() > 1  # each copy gets a part of the gradient
            yield replace(factor, is_main=shard.is_main and tp.rank() == 0)
