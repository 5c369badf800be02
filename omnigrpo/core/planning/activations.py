"""The most that one row's forward and backward passes hold on a rank, beyond weights and gradients.

Each term is a tensor that the fast kernels or Megatron allocate, counted in values a token. An fp32 tensor
among bf16 ones counts twice. When a kernel keeps something else, change it here too.
"""

from dataclasses import dataclass
from itertools import accumulate

from omnigrpo.core.layers.flops import TowerShape
from omnigrpo.core.layers.spec import MAMBA, MLP, MOE, LanguageShape, MambaShape, MoeShape
from omnigrpo.core.planning.dimensions import Dimensions
from omnigrpo.core.planning.parameters import stage_layers, value_bytes
from omnigrpo.core.recipes.train import ParallelSettings, TrainSettings

SCAN_CHUNK = 64  # tokens between the states that the scan's backward pass makes
CHUNK_LOGITS = 2**29


@dataclass(frozen=True)
class RowLoad:
    tokens: int
    scored: int  # of those, the completions'
    images: int
    image_tokens: int  # of each image


@dataclass(frozen=True)
class LayerValues:
    """For each token of a rank's own share of the row."""

    kept: float  # from the forward pass until the backward pass
    peak: float  # within its backward pass: what is still kept, gradients and scratch


def activation_bytes(model: Dimensions, settings: TrainSettings, row: RowLoad, stage: int = 0) -> float:
    shape, parallel = model.language, settings.parallel
    own_tokens = row.tokens / (parallel.tp * parallel.cp)
    layers = stage_layers(shape, stage, parallel.pp)
    by_kind = {kind: layer_values(shape, kind, parallel) for kind in set(layers)}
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


def layer_values(shape: LanguageShape, kind: str, parallel: ParallelSettings) -> LayerValues:
    if kind == MAMBA and shape.mamba:
        mixer = _mamba(shape.mamba)
    elif kind == MOE and shape.moe:
        mixer = _experts(shape.moe, shape.hidden, across_ranks=parallel.ep > 1)
    elif kind == MLP:
        kept = (4 if shape.gated_mlp else 2) * shape.mlp_width
        mixer = LayerValues(kept, 2 * kept)
    else:
        mixer = _attention(shape, parallel.tp)
    normed = 2 * shape.hidden  # the norm's input and output
    # The residual's gradient; and the first projection's, which is whole until it is scattered.
    gradients = shape.hidden * (1 + (parallel.tp > 1) * parallel.tp)
    return LayerValues(normed + mixer.kept, normed + gradients + mixer.peak)


def _mamba(mamba: MambaShape) -> LayerValues:
    rows = mamba.sections
    inner, steps = rows["x"], 4 * mamba.heads
    in_scan = sum(rows.values()) + (inner + rows["B"] + rows["C"]) + steps + inner  # zxbcdt, xbc, steps, y
    states = inner * mamba.state_dim / SCAN_CHUNK
    # Also kept: the gated norm's input and output. The scan's backward pass has a gradient for all it kept.
    return LayerValues(in_scan + 2 * inner, 2 * in_scan + inner + 2 * states)


def _experts(moe: MoeShape, hidden: int, across_ranks: bool) -> LayerValues:
    """If every rank's experts get as many tokens as it sends."""
    copies, up = moe.top_k * hidden, moe.top_k * moe.width
    routing = 2 * moe.experts + 12 * moe.top_k  # fp32 scores; int64 choices and slots, and their weights
    routed = up + routing + across_ranks * copies
    # Backward: the gradient in each slot, up's gradient and the activation; and what the exchange brought.
    backward = copies + 2 * up + across_ranks * 2 * copies
    return LayerValues(routed + 2 * moe.shared_width, routed + backward + hidden)


def _attention(shape: LanguageShape, tp: int) -> LayerValues:
    queries = shape.heads * shape.head_dim
    fused = queries + 2 * shape.kv_heads * shape.head_dim
    # Keys and values are views of the fused projection, which ranks gather if they outnumber the KV heads.
    kept = fused * (tp if tp > shape.kv_heads else 1) + 2 * queries + 2 * shape.heads
    # Backward, for the pass over the prompt: two gradients, three selections, and flash attention's own
    # result, fp32 sum and keys and values for every query head.
    return LayerValues(kept, kept + 10 * queries)


def _head(shape: LanguageShape, parallel: ParallelSettings, row: RowLoad) -> float:
    """The final norm, the scored tokens with their slopes, and one chunk of logits."""
    tokens, scored = row.tokens / parallel.cp, row.scored / parallel.cp
    normed = tokens / parallel.tp + tokens
    logits = min(scored * shape.vocab / parallel.tp, CHUNK_LOGITS)
    return shape.hidden * (normed + 2 * scored) + logits


def _images(model: Dimensions, settings: TrainSettings, row: RowLoad) -> tuple[float, float]:
    """What a row's images keep through the language model, and the most that the tower holds by itself."""
    if not (model.vision and row.images):
        return 0, 0
    tower, sharers = model.vision.tower, settings.parallel.tp * settings.parallel.cp
    kept, peak = _one_image(tower, row.image_tokens, settings)
    # Rows with few images send them through the tower together, up to this many.
    window = 0 if "tower" in settings.freeze else settings.row_tokens // (2 * tower.patches_per_token)
    together = max(row.images, window // row.image_tokens)
    return -(-row.images // sharers) * kept, -(-together // sharers) * peak


def _one_image(tower: TowerShape, tokens: int, settings: TrainSettings) -> tuple[float, float]:
    patches = tokens * tower.patches_per_token + tower.prefix_tokens
    # A layer keeps both norms' inputs and outputs, q, k, v and their result, and the MLP's two.
    layer = patches * (8 * tower.width + 2 * tower.mlp_width)
    scratch = patches * (tower.width + tower.mlp_width)
    # The projector's norm keeps two fp32 tensors, and each linear layer its input.
    projector = tokens * (5 * tower.width * tower.patches_per_token + 2 * sum(tower.projector[:-1]))
    if "tower" in settings.freeze:
        return projector * ("projector" not in settings.freeze), layer
    if settings.recompute:
        kept = tower.layers * patches * tower.width + projector
        return kept, kept + layer + scratch
    return tower.layers * layer + projector, tower.layers * layer + projector + scratch
