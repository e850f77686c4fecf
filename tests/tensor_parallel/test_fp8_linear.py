"""Given the same operands, a split FP8 layer rounds each element as the unsplit one does.

The operands span so many powers of two that a scale from a rank's own maximum would round them otherwise.
"""

import itertools

import pytest
import torch
from torch import nn

from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.distributed.mesh import Mesh
from megatron_lite.sharding.main_grad import MainGrad
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.linear import ColumnParallelLinear, Projection, RowParallelLinear
from megatron_lite.training.fp8 import use_fp8
from tests.fp8_rounding import E4M3, RoundedLinear, wide_ranging
from tests.ranks import on_ranks

HIDDEN, QUERIES, KEYS = 21, 30, 10
QUERY_SHARES, KEY_SHARES = [range(7), range(7, 15), range(15, 30)], [range(5), range(5), range(5, 10)]
KEY_HOLDERS = [range(2), range(2), range(2, 3)]


def _unsplit(inputs, weight, grad, recipe):
    inputs, weight = inputs.double().requires_grad_(), weight.double().requires_grad_()
    product = RoundedLinear.apply(inputs, weight, E4M3, recipe == "rowwise", recipe == "tensorwise")
    return product.detach(), *torch.autograd.grad(product, (inputs, weight), grad.double())


def _run(layer, weights, recipe, inputs, grads, *arguments):
    for name, weight in zip(layer.weight_names, weights, strict=True):
        layer.bind(name, nn.Parameter(weight.clone()), MainGrad())
    use_fp8(layer, ComputeConfig(fp8_format="e4m3", fp8_recipe=recipe), layer.group)
    inputs = inputs.clone().requires_grad_()
    outputs = layer(inputs, *arguments)
    dgrad, *wgrads = torch.autograd.grad(outputs, [inputs, *layer.parameters()], grads)
    return outputs, dgrad, wgrads


def _local(rows, group):
    return torch.stack([group.local_part(column) for column in rows.t()], dim=1)


def _assert_same(ours, expected):
    """The products are exact, so only the order of their sums differs."""
    torch.testing.assert_close(ours.double(), expected, rtol=1e-5, atol=0)


def _check_column(group, recipe, tokens):
    rank = group.rank
    queries, keys = list(QUERY_SHARES[rank]), [QUERIES + channel for channel in KEY_SHARES[rank]]
    projections = [
        Projection("q", HIDDEN, QUERIES, share=QUERY_SHARES[rank]),
        Projection("k", HIDDEN, KEYS, share=KEY_SHARES[rank], holders=KEY_HOLDERS[rank]),
    ]
    inputs, weight = wide_ranging(0, tokens, HIDDEN).abs(), wide_ranging(1, QUERIES + KEYS, HIDDEN).abs()
    terms = [wide_ranging(seed, tokens, QUERIES + KEYS).abs() for seed in (2, 3)]  # of the first two ranks
    terms[1][:, :QUERIES] = terms[1][:, QUERIES + KEY_SHARES[2].start :] = 0
    product, dgrad, _ = _unsplit(inputs, weight, terms[0] + terms[1], recipe)
    layer = ColumnParallelLinear(projections, group)
    weights = weight[queries + keys].split([sum(widths) for widths in layer.widths])
    grads = [terms[0][:, queries], terms[1 if rank == 1 else 0][:, keys]]
    outputs, our_dgrad, _ = _run(layer, weights, recipe, _local(inputs, group), grads, tokens)
    _assert_same(torch.cat(outputs, dim=1), product[:, queries + keys])
    _assert_same(our_dgrad, _local(dgrad, group))


def _check_row(group, recipe, tokens):
    own = list(QUERY_SHARES[group.rank])
    inputs, weight = wide_ranging(4, tokens, QUERIES).abs(), wide_ranging(5, HIDDEN, QUERIES).abs()
    grad = wide_ranging(6, tokens, HIDDEN).abs()
    product, dgrad, wgrad = _unsplit(inputs, weight, grad, recipe)
    layer = RowParallelLinear(Projection("o", QUERIES, HIDDEN, share=QUERY_SHARES[group.rank]), group)
    output, our_dgrad, (our_wgrad,) = _run(layer, [weight[:, own]], recipe, inputs[:, own], _local(grad, group))
    _assert_same(output, _local(product, group))
    _assert_same(our_dgrad, dgrad[:, own])
    _assert_same(our_wgrad, wgrad[:, own])


def _check_all(world):
    mesh = Mesh.create(world, LayoutConfig(tp=3))
    switches = (True, False)
    # Of two tokens, the last rank has none.
    for *options, recipe, tokens in itertools.product(switches, switches, ("rowwise", "tensorwise"), (2, 50)):
        for check in (_check_column, _check_row):
            check(TensorParallelGroup.of(mesh, *options), recipe, tokens)


@pytest.mark.quick
def test_uneven_shards_and_a_replicated_kv_head_round_as_the_whole_layer():
    on_ranks(3, _check_all)
