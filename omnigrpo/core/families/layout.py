"""Whether a model can be spread over ranks as a recipe asks."""

from collections.abc import Iterator

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.layers.spec import MLP, LanguageShape
from omnigrpo.core.recipes.train import ParallelSettings


def check_layout(family: Family, parallel: ParallelSettings, ranks: int) -> None:
    if problems := layout_problems(family, parallel, ranks):
        raise UserError(
            f"{family.name} cannot train in this layout: {'; '.join(problems)}. Change train.parallel."
        )


def check_generation_layout(family: Family, parallel: ParallelSettings, ranks: int) -> None:
    if problems := layout_problems(family, parallel, ranks):
        raise UserError(
            f"{family.name} cannot sample in this layout: {'; '.join(problems)}. "
            "Change generation.tp or generation.ep."
        )


def layout_problems(family: Family, parallel: ParallelSettings, ranks: int) -> list[str]:
    return shape_problems(family.language, parallel, ranks, family.capabilities.context_parallel)


def shape_problems(
    shape: LanguageShape, parallel: ParallelSettings, ranks: int, context_parallel: bool
) -> list[str]:
    problems = [
        f"{divisor_name} ({divisor}) must divide {name} ({count})"
        for divisor_name, divisor, name, count in _divisions(shape, parallel, ranks)
        if count % divisor
    ]
    if shape.kv_heads % parallel.tp and parallel.tp % shape.kv_heads:
        problems.append(
            f"tp ({parallel.tp}) must divide the KV heads ({shape.kv_heads}) or be a multiple of them"
        )
    if parallel.pp > len(shape.pattern):
        problems.append(f"pp ({parallel.pp}) is more than the {len(shape.pattern)} layers")
    if parallel.ep > 1 and not shape.moe:
        problems.append(f"ep is {parallel.ep}, but the model has no experts")
    if parallel.cp > 1 and not context_parallel:
        problems.append(
            "cp must be 1, as multi-token prediction (MTP) cannot cut a row that the caller packed"
        )
    return problems


def _divisions(
    shape: LanguageShape, parallel: ParallelSettings, ranks: int
) -> Iterator[tuple[str, int, str, int]]:
    yield "tp x pp x cp", parallel.ranks_per_replica, "the trainer's ranks", ranks
    yield "tp", parallel.tp, "the attention heads", shape.heads
    yield "tp", parallel.tp, "the vocabulary", shape.vocab
    if MLP in shape.pattern:
        yield "tp", parallel.tp, "the MLP's width", shape.mlp_width
    if shape.mamba:
        yield "tp", parallel.tp, "the Mamba groups", shape.mamba.groups
        yield "tp x cp", parallel.tp * parallel.cp, "the Mamba heads", shape.mamba.heads
    if shape.moe:
        yield "tp", parallel.tp, "the shared expert's width", shape.moe.shared_width
        yield "ep", parallel.ep, "the experts", shape.moe.experts
        yield "ep x pp", parallel.ep * parallel.pp, "the trainer's ranks", ranks
