"""The ring's variable-length calls, with FlashAttention's CUDA operators played by dense attention on the CPU."""

import itertools

import pytest
import torch

from megatron_lite.context_parallel import ring
from megatron_lite.kernels import attention_tiles
from tests.ranks import joined, on_ranks, read_flags, train_on_this_rank


def _scores(query, key, cu_seqlens, longest, scale, window_size_left=None, window_size_right=None):
    """As torch.nn.attention.varlen documents the arguments: [tokens, heads, head size] -> [heads, tokens, tokens]."""
    assert cu_seqlens.dtype == torch.int32 and cu_seqlens[-1] == len(query) and query.shape[2] % 8 == 0
    assert cu_seqlens.diff().min() > 0 and cu_seqlens.diff().max() == longest and window_size_right in (None, 0)
    is_seen = torch.zeros(len(query), len(query), dtype=torch.bool)
    for start, stop in itertools.pairwise(cu_seqlens.tolist()):
        is_seen[start:stop, start:stop] = True
    is_seen = is_seen.tril() if window_size_left is None else is_seen.tril().triu(-window_size_left)
    return (torch.einsum("qhd,khd->hqk", query, _ungrouped(key, query)) * scale).masked_fill(~is_seen, -torch.inf)


def _ungrouped(heads, query):
    return heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1)


def _forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, is_causal, debug, *, scale, **window):
    assert is_causal and not dropout and cu_q.equal(cu_k) and max_q == max_k
    scores, unused = _scores(query, key, cu_q, max_q, scale, **window), torch.empty(0)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(2), _ungrouped(value, query))
    return out, scores.logsumexp(2), unused, unused, unused


def _backward(grad, query, key, value, out, lse, cu_q, cu_k, max_q, *unused, scale, **window):
    """Like the kernel, it trusts `out` and `lse`, which may cover more keys than these."""
    weights = (_scores(query, key, cu_q, max_q, scale, **window) - lse[..., None]).exp()
    weight_grad = torch.einsum("qhd,khd->hqk", grad, _ungrouped(value, query))
    score_grad = weights * (weight_grad - (grad * out).sum(2).t()[..., None]) * scale
    spread = torch.einsum("hqk,qhd->khd", score_grad, query), torch.einsum("hqk,qhd->khd", weights, grad)
    key_grad, value_grad = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in spread)
    return torch.einsum("hqk,khd->qhd", score_grad, _ungrouped(key, query)), key_grad, value_grad


def _train_as_with_flash(flags, sample_options, world):
    """The process ends with the job, and so do these changes."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    ring.choose_kernel = lambda *arguments, **options: "flash"
    ring.tile_forward = lambda kernel, *arguments: attention_tiles.tile_forward("cpu", *arguments)
    ring.tile_backward = lambda kernel, *arguments: attention_tiles.tile_backward("cpu", *arguments)
    return train_on_this_rank(flags, 3, 1.0, sample_options, world)


@pytest.mark.parametrize(
    ("model", "layout", "samples"),
    [
        pytest.param("untied", "--dp 2", {"packed": True}, marks=pytest.mark.quick),
        ("mistral", "--tp 2", {}),
        ("mistral", "--cp 3", {"packed": True}),
        ("qwen2", "--cp 2", {}),
    ],
)
def test_variable_length_calls_equal_transformers(references, model, layout, samples):
    flags = f"--load {references.folder(model)} --micro-batch-size 3 {layout}"
    ranks = on_ranks(read_flags(flags).layout.world_size, _train_as_with_flash, flags, samples)
    joined(ranks).assert_close(references.train(model, **samples))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["flash", "cudnn"])
def test_gpu_tiles_equal_the_cpus(kernel):
    torch.manual_seed(0)
    heads = [torch.randn(2, 256, count, 64).bfloat16() for count in (4, 4, 2, 2)]
    for shape in attention_tiles.Shape:
        results = []
        for name, tensors in ((kernel, [each.cuda() for each in heads]), ("cpu", [each.float() for each in heads])):
            out, lse = attention_tiles.tile_forward(name, shape, *tensors[1:])
            results.append([out, lse, *attention_tiles.tile_backward(name, shape, *tensors, out, lse)])
        for ours, expected in zip(*results, strict=True):
            assert (ours.float().cpu() - expected).norm() < 2e-2 * expected.norm()
