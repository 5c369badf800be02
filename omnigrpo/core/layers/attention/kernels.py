"""Attention over a packed row whose completions share a prompt, within images, and over a cache."""

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from omnigrpo.core.kernels.dispatch import is_fast, is_hopper
from omnigrpo.core.kernels.norms import NormWeights, rms_norm
from omnigrpo.core.kernels.rope import rotated
from omnigrpo.core.kernels.segments import IDLE, ROOT, Cursors, Segments
from omnigrpo.core.layers.state import USUAL_SOFTMAX, KeyValues, Softmax

BUNDLE_TOKENS = 256  # short branches go through one masked call together, up to this many tokens


def shared_prompt_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, softmax: Softmax = USUAL_SOFTMAX
) -> Tensor:
    """Takes q [T, Hq, D] and k, v [T, Hkv, D]; returns [T, Hq, D]."""
    if is_fast(q):
        from omnigrpo.core.layers.attention.cuda.attention import fast_attention
        from omnigrpo.core.layers.attention.cuda.hopper import WIDTHS, hopper_attention

        if is_hopper(q) and q.shape[2] in WIDTHS and not softmax.window and softmax.sinks is None:
            return hopper_attention(q, k, v, segments, softmax.scale)
        return fast_attention(q, k, v, segments, True, softmax)
    return plain_attention(q, k, v, segments, softmax)


def image_attention(q: Tensor, k: Tensor, v: Tensor, images: Segments) -> Tensor:
    """The same for packed images, each a root: a patch sees all of its own image."""
    if is_fast(q):
        from omnigrpo.core.layers.attention.cuda.attention import fast_attention

        return fast_attention(q, k, v, images, causal=False)
    return plain_image_attention(q, k, v, images)


def plain_image_attention(q: Tensor, k: Tensor, v: Tensor, images: Segments) -> Tensor:
    parts = zip(*(tensor.split(list(images.lengths)) for tensor in (q, k, v)), strict=True)
    return torch.cat([_attend(*image) for image in parts])


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, softmax: Softmax = USUAL_SOFTMAX
) -> Tensor:
    if softmax.scale:
        q = q * (softmax.scale * q.shape[-1] ** 0.5)
    if softmax.window or softmax.sinks is not None:
        return _attend_run_by_run(q, k, v, segments, softmax)
    pieces = segments.plan(_pieces, q.dtype, q.device)
    sizes = [size for size, _, _ in pieces]
    outputs = []
    parts = zip(q.split(sizes), k.split(sizes), v.split(sizes), strict=True)
    for (size, is_root, mask), own in zip(pieces, parts, strict=True):
        if is_root:
            root = own
            outputs.append(_attend(*own, is_causal=True))
            continue
        keys, values = torch.cat([root[1], own[1]]), torch.cat([root[2], own[2]])
        # A mask for a long branch would be quadratic in memory; repeating the root's queries is not.
        queries = torch.cat([root[0], own[0]]) if mask is None else own[0]
        outputs.append(_attend(queries, keys, values, mask, is_causal=mask is None)[-size:])
    return torch.cat(outputs)


def _attend_run_by_run(q: Tensor, k: Tensor, v: Tensor, segments: Segments, softmax: Softmax) -> Tensor:
    runs, outputs = [it.split(segments.lengths) for it in (q, k, v)], []
    for run, (queries, parent) in enumerate(zip(runs[0], segments.parents, strict=True)):
        keys, values = (it[run] if parent == ROOT else torch.cat([it[parent], it[run]]) for it in runs[1:])
        positions = torch.arange(len(keys), device=q.device)
        back = positions[-len(queries) :, None] - positions
        mask = ((back >= 0) & (back < (softmax.window or len(keys)))).to(q.dtype).log()
        if softmax.sinks is not None:
            keys, values = (pad(it, (0, 0, 0, 0, 0, 1)) for it in (keys, values))
            sinks = softmax.sinks[:, None, None].expand(-1, len(queries), 1)
            mask = torch.cat([mask.expand(len(sinks), -1, -1), sinks], dim=2)
        outputs.append(_attend(queries, keys, values, mask))
    return torch.cat(outputs)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
    output = scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=True)
    return output[0].transpose(0, 1)


def _pieces(
    segments: Segments, dtype: torch.dtype, device: torch.device
) -> list[tuple[int, bool, Tensor | None]]:
    """The row as (tokens, is a root, mask): roots, bundles of short branches, and long branches."""
    pieces: list[tuple[int, bool, Tensor | None]] = []
    for root, branches in segments.branches.items():
        pieces.append((segments.lengths[root], True, None))
        for bundle in _bundles([segments.lengths[branch] for branch in branches]):
            is_long = sum(bundle) > BUNDLE_TOKENS
            mask = None if is_long else _bundle_mask(segments.lengths[root], bundle).to(device, dtype)
            pieces.append((sum(bundle), False, mask))
    return pieces


def _bundles(lengths: list[int]) -> list[list[int]]:
    bundles: list[list[int]] = []
    for length in lengths:
        if bundles and sum(bundles[-1]) + length <= BUNDLE_TOKENS:
            bundles[-1].append(length)
        else:
            bundles.append([length])
    return bundles


def _bundle_mask(root_length: int, lengths: list[int]) -> Tensor:
    own = torch.block_diag(*(torch.ones(length, length).tril() for length in lengths))
    return torch.cat([torch.ones(len(own), root_length), own], dim=1).log()


_MOST_PATCHES = 2048  # beyond this a head's scores no longer fit a core's cache


def tile_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """Unmasked, on [tiles, heads, patches, D].

    Without AMX, torch's fused CPU kernel does not use the bf16 dot-product instructions. Plain products,
    a head at a time, do, and take less than half as long. A backward pass would keep all their scores.
    """
    plain_is_faster = q.device.type == "cpu" and q.dtype == torch.bfloat16 and q.shape[2] <= _MOST_PATCHES
    if not plain_is_faster or q.requires_grad:
        return scaled_dot_product_attention(q, k, v, scale=scale)
    scaled = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    heads = zip(scaled.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), strict=True)
    return torch.stack([(query @ key.T).softmax(-1) @ value for query, key, value in heads]).view(q.shape)


def prepare_heads(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    norms: tuple[NormWeights, NormWeights] | None,
    cos_sin: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Norm and rotate q and k, with no gradient.

    Takes views of one projection, q [T, Hkv, Hq / Hkv, D] and k, v [T, Hkv, D]; returns q as [T, Hq, D].
    """
    if is_fast(q):
        from omnigrpo.core.layers.attention.cuda.heads import fast_prepare_heads

        return fast_prepare_heads(q, k, v, norms, cos_sin)
    return plain_prepare_heads(q, k, v, norms, cos_sin)


def plain_prepare_heads(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    norms: tuple[NormWeights, NormWeights] | None,
    cos_sin: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    q = q.flatten(1, 2)
    if norms:
        q, k = (rms_norm(it, norm.gain, norm.eps) for it, norm in zip((q, k), norms, strict=True))
    return (rotated(q, *cos_sin), rotated(k, *cos_sin), v) if cos_sin else (q, k, v)


def attend_to_cache(
    q: Tensor, k: Tensor, v: Tensor, cache: KeyValues, cursors: Cursors, softmax: Softmax = USUAL_SOFTMAX
) -> Tensor:
    """Takes q [rows, Hq, D] and k, v [rows, Hkv, D], which join the cache. An idle row gets zeros."""
    if is_fast(q):
        from omnigrpo.core.layers.attention.cuda.decode import fast_attend_to_cache

        return fast_attend_to_cache(q, k, v, cache, cursors, softmax)
    return plain_attend_to_cache(q, k, v, cache, cursors, softmax)


def plain_attend_to_cache(
    q: Tensor, k: Tensor, v: Tensor, cache: KeyValues, cursors: Cursors, softmax: Softmax = USUAL_SOFTMAX
) -> Tensor:
    """A cache with one tensor for each token has keys that are also its values."""
    out, rows = torch.zeros_like(q), (cursors.slots != IDLE).nonzero()[:, 0]
    if len(rows):
        live, size = Cursors(*(tensor[rows] for tensor in cursors)), cache.pages.shape[1]
        columns = torch.arange(int(live.own_lengths.max()) // size + 1, device=q.device)
        columns = columns - (-live.prompt_lengths // size)[:, None]  # after the prompt's
        own_pages = live.page_tables.gather(1, columns.clamp(max=live.page_tables.shape[1] - 1))
        newest = own_pages.gather(1, live.own_lengths[:, None] // size)[:, 0]
        cache.pages[newest, live.own_lengths % size] = torch.stack([k, v][: cache.pages.shape[2]], dim=1)[
            rows
        ]
        queries = q[rows].float().unflatten(1, (k.shape[1], -1)) * (softmax.scale or q.shape[-1] ** -0.5)
        out[rows] = _attend_to_pages(queries, cache.pages, own_pages, live, softmax).flatten(1, 2).to(q.dtype)
    return out


def _attend_to_pages(
    queries: Tensor, pages: Tensor, own_pages: Tensor, at: Cursors, softmax: Softmax
) -> Tensor:
    """Axes: prompt p, its samples s, row r, KV head h, its queries q, token t, width d."""
    longest = int(at.prompt_lengths.max())
    _, prompts, sizes = at.page_tables[:, 0].unique_consecutive(return_inverse=True, return_counts=True)
    prompt_pages = at.page_tables[sizes.cumsum(0) - 1, : -(-longest // pages.shape[1])]
    shared = pages[prompt_pages].flatten(1, 2)[:, :longest].float()
    own = pages[own_pages].flatten(1, 2)[:, : int(at.own_lengths.max()) + 1].float()

    def with_prompts(formula: str, by_row: Tensor, of_prompts: Tensor) -> Tensor:
        """Rows are laid out by prompt, so that it is read once and never copied for each of them."""
        by_prompt = by_row.new_zeros(len(shared), int(at.places.max()) + 1, *by_row.shape[1:])
        by_prompt[prompts, at.places] = by_row
        return torch.einsum(formula, by_prompt, of_prompts)[prompts, at.places]

    own_end = at.own_lengths + 1
    first = own_end - softmax.window if softmax.window else -at.prompt_lengths  # from the prompt's end
    to_prompt = with_prompts("pshqd,pthd->pshqt", queries, shared[:, :, 0])
    scores = [
        _within(to_prompt, first + at.prompt_lengths, at.prompt_lengths),
        _within(torch.einsum("rhqd,rthd->rhqt", queries, own[:, :, 0]), first, own_end),
    ]
    if softmax.sinks is not None:
        scores.append(softmax.sinks.view(*queries.shape[1:3], 1).expand(len(queries), -1, -1, -1))
    to_prompt, to_own, *_ = (
        torch.cat(scores, dim=-1).softmax(-1).split([it.shape[-1] for it in scores], dim=-1)
    )
    from_own = torch.einsum("rhqt,rthd->rhqd", to_own, own[:, :, -1])
    return with_prompts("pshqt,pthd->pshqd", to_prompt, shared[:, :, -1]) + from_own


def _within(scores: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    places = torch.arange(scores.shape[-1], device=scores.device)
    outside = (places < starts[:, None]) | (places >= ends[:, None])
    return scores.masked_fill(outside[:, None, None], -torch.inf)
