"""The layers that are custom operators compile also without gradients, as in evaluation."""

import pytest
import torch

from megatron_lite.expert_parallel.experts import ParallelExperts
from megatron_lite.sharding.main_grad import MainGrad
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.linear import ColumnParallelLinear, Projection

GROUP = TensorParallelGroup()


def assert_compiles_without_gradients(module, *inputs):
    for attribute, sharding in module.shardings.items():
        module.bind(attribute, torch.nn.Parameter(torch.randn(sharding.shape)), MainGrad())
    with torch.no_grad():
        compiled = torch.compile(lambda *each: module(*each), fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(*inputs), module(*inputs))


@pytest.mark.parametrize("weights", [1, 2, 3])
def test_a_linear_layer_with_any_number_of_weights(weights):
    projections = [Projection(f"p{number}", 4, 6, bias=number == 1) for number in range(weights)]  # none are fused
    assert_compiles_without_gradients(ColumnParallelLinear(projections, GROUP), torch.randn(5, 4), 5)


@pytest.mark.parametrize("has_biases", [False, True])
def test_experts(has_biases):
    experts = ParallelExperts("experts", 3, 4, 6, (0.1, 0.1), GROUP, has_biases=has_biases)
    assert_compiles_without_gradients(experts, torch.randn(2, 4), torch.rand(2, 2), torch.tensor([[0, 1], [2, 0]]))
