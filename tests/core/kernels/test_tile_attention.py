import torch
from torch.nn.functional import scaled_dot_product_attention

from omnigrpo.core.layers.attention.kernels import tile_attention


def test_the_bf16_route_for_cpus_computes_attention():
    fused = torch.randn(2, 50, 3, 4, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    q, k, v = fused.permute(2, 0, 3, 1, 4)
    exact = scaled_dot_product_attention(q.double(), k.double(), v.double())
    assert (tile_attention(q, k, v) - exact).norm() < 0.01 * exact.norm()
