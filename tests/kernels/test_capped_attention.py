"""Soft caps and sinks equal the textbook's attention, without ever holding its whole matrix."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_lite.context_parallel.ring import RingAttention
from megatron_lite.distributed.mesh import Group
from megatron_lite.kernels import capped_attention

LENGTH, HEADS = 150, 4


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        results = function(*arguments, **(keywords or {}))
        self.elements = max([self.elements, *(each.numel() for each in tree_leaves(results) if torch.is_tensor(each))])
        return results


def textbook(query, key, value, sinks, documents, window, cap):
    key, value = (each.repeat_interleave(2, dim=2) for each in (key, value))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
    scores = cap * torch.tanh(scores / cap) if cap else scores
    distances = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    is_seen = (distances >= 0) & (distances < (window or LENGTH)) & (documents[:, :, None] == documents[:, None])
    scores = scores.masked_fill(~is_seen[:, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(2, HEADS, LENGTH, 1)], dim=-1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1)[..., :LENGTH], value)


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-5),
        ("cpu", torch.bfloat16, 3e-2),
        pytest.param("cuda", torch.bfloat16, 3e-2, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(("window", "cap", "has_sinks"), [(None, 2.0, False), (40, 2.0, True), (None, None, True)])
def test_values_and_gradients(monkeypatch, device, dtype, tolerance, window, cap, has_sinks):
    monkeypatch.setattr(capped_attention, "CPU_SCORES_AT_A_TIME", 1)
    torch.manual_seed(0)
    inputs = [torch.randn(2, LENGTH, heads, 6) for heads in (HEADS, 2, 2)] + [torch.randn(HEADS)] * has_sinks
    documents, grad = torch.arange(2 * LENGTH).view(2, -1) // 170, torch.randn(2, LENGTH, HEADS, 6)
    ours, theirs = (
        [each.to(*where, copy=True).requires_grad_() for each in inputs] for where in ((device, dtype), ("cpu",))
    )
    attention = RingAttention(Group(), window, cap)
    out = attention(*ours[:3], documents, sinks=ours[3] if has_sinks else None)
    expected = textbook(*theirs[:3], theirs[3] if has_sinks else None, documents, window, cap)
    results = out, *torch.autograd.grad(out, ours, grad.to(device, dtype))
    for result, wanted in zip(results, (expected, *torch.autograd.grad(expected, theirs, grad)), strict=True):
        assert (result.float().cpu() - wanted).norm() < tolerance * wanted.norm()


def test_the_scores_exist_a_run_of_rows_at_a_time():
    heads = [torch.randn(1, count, 1500, 6) for count in (HEADS, 2, 2)]
    with LargestTensor() as largest:
        out, lse = capped_attention.capped_forward(*heads, True, 2.0)
        capped_attention.capped_backward(out, *heads, out, lse, True, 2.0)
    assert HEADS * 1500 * 6 < largest.elements <= capped_attention.CPU_SCORES_AT_A_TIME < HEADS * 1500**2 / 8
