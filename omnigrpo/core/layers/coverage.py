"""Says which of a model's products a low precision covers, and which it pads. Loads no torch."""

from collections.abc import Iterator

from omnigrpo.core.layers.language import LanguageSpec
from omnigrpo.core.layers.spec import Weight
from omnigrpo.core.precision.formats import FORMATS
from omnigrpo.core.recipes.train import TrainSettings


def quantised_layers(language: LanguageSpec) -> range:
    """Return the indices of all layers but those of the first block and the last."""
    edge = len(language.names.block)
    return range(edge, len(language.layers) - edge)


def quantised_weight_bytes(language: LanguageSpec, settings: TrainSettings, layers: range) -> float:
    """Return what a rank with these layers holds through an update: each weight, and its transpose.

    With LoRA it holds only the weight that is in use.
    """
    if not (format := FORMATS.get(settings.precision)):
        return 0
    sizes = [weight.rank_size(settings.parallel) for weight in _linears(language, layers)]
    return 2 * format.value_bytes * (max(sizes, default=0) if settings.lora else sum(sizes))


def precision_problems(language: LanguageSpec, settings: TrainSettings) -> list[str]:
    if not (format := FORMATS.get(settings.precision)):
        return []
    if not quantised_layers(language):
        return [
            f"{format.name} would change nothing, as the first and last layers stay in bf16 "
            "and this model has no others"
        ]
    if format.name != "fp8" or settings.emulate_precision:
        return []
    # Its fused casts find an expert's `up` halfway along a row, where padding would move it.
    gated = (
        it for it in _linears(language) if it.experts and not isinstance(it.hub, str) and len(it.hub) > 1
    )
    return [
        f"fp8 needs a gated expert's width ({width}) to be a multiple of {format.alignment}"
        for width in {weight.shape[0] // 2 for weight in gated}
        if width % format.alignment
    ]


def precision_notes(language: LanguageSpec, settings: TrainSettings) -> list[str]:
    """Return what the owner of a low-precision run should know."""
    if not (format := FORMATS.get(settings.precision)):
        return []
    notes = [f"{format.name} is emulated: its rounding, without its speed."] * settings.emulate_precision
    for weight in _linears(language):
        shape = weight.rank_shape(settings.parallel.tp)
        if (padded := tuple(size + -size % format.alignment for size in shape)) != shape:
            notes.append(
                f"{weight.label} is {shape[0]} x {shape[1]} on each rank, "
                f"so {format.name} pads it with zeros to {padded[0]} x {padded[1]}."
            )
    return list(dict.fromkeys(notes))


def _linears(language: LanguageSpec, among: range | None = None) -> Iterator[Weight]:
    for index in quantised_layers(language):
        if among is None or index in among:
            yield from (weight for weight in language.layers[index].weights if weight.role == "linear")
