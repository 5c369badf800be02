"""Estimates the most that one row's passes hold on a rank, beyond weights and gradients."""

from dataclasses import dataclass
from itertools import accumulate

from omnigrpo.core.families.family import Family
from omnigrpo.core.kernels.sizes import CHUNK_LOGITS
from omnigrpo.core.layers.language import LanguageSpec
from omnigrpo.core.layers.spec import Activations, LayerSpec
from omnigrpo.core.planning.parameters import value_bytes
from omnigrpo.core.recipes.train import ParallelSettings, TrainSettings


@dataclass(frozen=True)
class RowLoad:
    tokens: int
    scored: int  # of those, the completions'
    images: int
    image_tokens: int  # of each image


def activation_bytes(model: Family, settings: TrainSettings, row: RowLoad, stage: int = 0) -> float:
    shape, parallel = model.language, settings.parallel
    own_tokens = row.tokens / (parallel.tp * parallel.cp)
    layers = shape.stage_layers(stage, parallel.pp)
    by_kind = {kind: layer_activations(kind, parallel) for kind in set(layers)}
    # A recomputed layer keeps only its input, and has its output again while it goes backward.
    kept = [shape.hidden if settings.recompute else by_kind[kind].kept for kind in layers]
    peaks = [by_kind[kind].peak + settings.recompute * shape.hidden for kind in layers]
    below = [0, *accumulate(kept)]
    in_layers = own_tokens * max(under + peak for under, peak in zip(below, peaks, strict=False))
    whole_row = own_tokens * below[-1]
    in_head = whole_row + _head(shape, parallel, row) if stage == parallel.pp - 1 else 0
    images_kept, in_tower = _images(model, settings, row) if stage == 0 else (0, 0)
    # In a pipeline, a stage starts a row for each later stage before the first comes back.
    waiting = (parallel.pp - 1 - stage) * (whole_row + images_kept)
    gathered = own_tokens * parallel.tp * shape.hidden * (parallel.tp > 1)  # Megatron keeps this buffer
    return value_bytes(settings) * (gathered + waiting + max(images_kept + max(in_layers, in_head), in_tower))


def layer_activations(layer: LayerSpec, parallel: ParallelSettings) -> Activations:
    """Return the mixer's values with the norm's and the residual's, for each token of a rank's own share."""
    mixer, normed = layer.activations(parallel), 2 * layer.hidden  # the norm's input and output
    # The residual's gradient; and the first projection's, which is whole until it is scattered.
    gradients = layer.hidden * (1 + (parallel.tp > 1) * parallel.tp)
    return Activations(normed + mixer.kept, normed + gradients + mixer.peak)


def _head(shape: LanguageSpec, parallel: ParallelSettings, row: RowLoad) -> float:
    """Count the final norm, the scored tokens with their slopes, and one chunk of logits."""
    tokens, scored = row.tokens / parallel.cp, row.scored / parallel.cp
    normed = tokens / parallel.tp + tokens
    logits = min(scored * shape.vocab / parallel.tp, CHUNK_LOGITS)
    return shape.hidden * (normed + 2 * scored) + logits


def _images(model: Family, settings: TrainSettings, row: RowLoad) -> tuple[float, float]:
    """Return what a row's images keep through the language model, and the most that the tower holds."""
    if not (model.tower and row.images):
        return 0, 0
    tower, sharers = model.tower, settings.parallel.tp * settings.parallel.cp
    kept, peak = tower.activations(row.image_tokens, settings.frozen, settings.recompute)
    # Rows with few images send them through the tower together, up to this many.
    window = 0 if "tower" in settings.frozen else tower.batch_tokens(settings.row_tokens)
    together = max(row.images, window // row.image_tokens)
    return -(-row.images // sharers) * kept, -(-together // sharers) * peak
