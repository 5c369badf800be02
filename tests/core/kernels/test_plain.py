"""The plain kernels against each completion run alone after its prompt, by the textbook formula."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import conv1d, scaled_dot_product_attention, silu, softplus

from omnigrpo.core.kernels import logprobs
from omnigrpo.core.kernels.norms import grouped_rms_norm
from omnigrpo.core.kernels.recurrence import last_tokens
from omnigrpo.core.kernels.segments import ROOT, Segments
from omnigrpo.core.layers.attention.kernels import shared_prompt_attention
from omnigrpo.core.layers.mamba.kernels import mamba_scan
from omnigrpo.core.layers.moe.kernels import routed_experts
from tests.support.kernels import assert_same_function, mamba_inputs, randn

# Runs shorter than the convolution, across chunk edges, and longer than a bundle.
ROW = Segments((37, 1, 2, 260, 40, 5, 1, 3, 2), (ROOT, 0, 0, 0, 0, ROOT, ROOT, 6, 6))


def each_run_alone(function, *tensors):
    outputs = []
    for start, length, parent in zip(ROW.starts, ROW.lengths, ROW.parents, strict=True):
        seen = [] if parent == ROOT else range(ROW.starts[parent], ROW.starts[parent] + ROW.lengths[parent])
        tokens = [*seen, *range(start, start + length)]
        outputs.append(function(*(tensor[tokens] for tensor in tensors))[-length:])
    return torch.cat(outputs)


def test_a_branch_attends_to_its_prompt_and_itself():
    def causal(*qkv):
        q, k, v = (tensor.transpose(0, 1) for tensor in qkv)
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1)

    assert_same_function(
        lambda *qkv: shared_prompt_attention(*qkv, ROW),
        lambda *qkv: each_run_alone(causal, *qkv),
        [randn(ROW.total, heads, 8) for heads in (4, 2, 2)],
    )


def test_a_branch_continues_its_prompts_window_and_state():
    def recurrence(zxbcdt, weight, bias, dt_bias, a, d):
        z, xbc, dt = zxbcdt.split([12, 32, 4], dim=-1)
        xbc = silu(conv1d(xbc.T, weight[:, None], bias, padding=3, groups=32)[:, :-3].T)
        x = xbc[:, :12].view(-1, 4, 3)
        b, c = xbc[:, 12:].view(-1, 2, 2, 5).repeat_interleave(2, dim=2).unbind(1)
        state, outputs = torch.zeros(4, 3, 5), []
        for x_t, b_t, c_t, dt_t in zip(x, b, c, softplus(dt + dt_bias)[..., None, None], strict=True):
            state = state * (dt_t * a[:, None, None]).exp() + dt_t * x_t[..., None] * b_t[:, None]
            outputs.append((state * c_t[:, None]).sum(-1) + d[:, None] * x_t)
        return torch.stack(outputs).flatten(1) * silu(z)

    assert_same_function(
        lambda *inputs: mamba_scan(*inputs, groups=2, head_dim=3, state_dim=5, segments=ROW)[0],
        lambda zxbcdt, *weights: each_run_alone(lambda run: recurrence(run, *weights), zxbcdt),
        mamba_inputs(ROW.total, heads=4, groups=2, head_dim=3, state_dim=5),
    )


def test_a_short_prompts_last_tokens_begin_with_zeros():
    found = last_tokens(torch.arange(1.0, 8)[:, None], 3, Segments.of_roots((1, 4, 2)))
    assert found[..., 0].tolist() == [[0, 0, 1], [3, 4, 5], [0, 6, 7]]


def test_groups_are_normalised_apart():
    def by_formula(x, weight):
        return torch.cat([g / (g.square().mean(-1, True) + 0.1).sqrt() for g in x.split(4, -1)], -1) * weight

    assert_same_function(lambda x, w: grouped_rms_norm(x, w, 4, 0.1), by_formula, [randn(5, 12), randn(12)])


@pytest.mark.parametrize("tokens", [0, 7])
def test_each_token_goes_through_its_experts(tokens):
    chosen = torch.tensor([0, 2, 3])[randn(tokens, 3).argsort()[:, :2]]  # one expert gets nothing

    def by_token(x, probs, up, down):
        active = torch.einsum("th,tkfh->tkf", x, up[chosen]).relu().square()
        return torch.einsum("tkf,tkhf,tk->th", active, down[chosen], probs)

    assert_same_function(
        lambda x, *rest: routed_experts(x, chosen, *rest, "squared_relu"),
        by_token,
        [randn(tokens, 6), randn(tokens, 2), randn(4, 5, 6), randn(4, 6, 5)],
    )


@pytest.mark.parametrize(
    "predict", [None, lambda _, logprobs: logprobs.cos()], ids=["unpredicted", "mispredicted"]
)
@pytest.mark.parametrize("tokens", [0, 11])
def test_chunked_logprobs_are_the_log_softmax_without_banned_ids(tokens, predict, monkeypatch):
    in_fours = replace(logprobs.plain_softmax(), chunk_logits=4 * 20)
    monkeypatch.setattr(logprobs, "plain_softmax", lambda: in_fours)
    labels = torch.arange(tokens) + 4

    def whole(hidden, weight):
        logits = (hidden @ weight.T / 0.7).index_fill(1, torch.tensor([2, 19]), -torch.inf)
        return logits.log_softmax(-1)[range(tokens), labels]

    assert_same_function(
        lambda h, w: logprobs.token_logprobs(
            h, w, labels, temperature=0.7, banned=(2, 19), predict_grad=predict
        ),
        whole,
        [randn(tokens, 8), randn(20, 8)],
    )
