"""The matmul gives the same product whichever library computes it."""

import pytest
import torch

from megatron_lite.kernels import gemm


@pytest.mark.quick
@pytest.mark.parametrize("is_amd", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("accumulate", [False, True])
def test_a_product_of_views_fills_only_its_own_columns(monkeypatch, is_amd, dtype, accumulate):
    monkeypatch.setattr(gemm, "has_amd_processor", lambda: is_amd)
    generator = torch.Generator().manual_seed(0)
    left = torch.randn(9, 12, generator=generator).to(dtype)[:, 2:7].t()
    right = torch.randn(4, 9, generator=generator).to(dtype).t()
    whole = torch.ones(5, 7)
    expected = whole.double()
    expected[:, 1:5] = left.double() @ right.double() + (1 if accumulate else 0)
    gemm.matmul(left, right, whole[:, 1:5], accumulate=accumulate)
    torch.testing.assert_close(whole, expected.float())
    right.untyped_storage().resize_(0)  # ZeRO-3 must still be able to free a weight
