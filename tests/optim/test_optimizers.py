"""Each optimizer against the library that defines it."""

import torch

from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.optim.adamw_8bit import AdamW8Bit
from megatron_lite.optim.optimizer import ParamGroup
from megatron_lite.optim.sgd import SGD


def test_sgd_equals_torchs():
    ours, theirs = torch.ones(5), torch.ones(5)
    optimizer = SGD([ParamGroup(ours, "matrix", ())], OptimizerConfig(optimizer="sgd", weight_decay=0.1))
    reference = torch.optim.SGD([theirs], lr=0.3, momentum=0.9, weight_decay=0.1)
    for grad in torch.randn(4, 5):
        optimizer.update(optimizer.groups[0], 2 * grad, 0.3, 0.5)
        theirs.grad = grad
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_the_8_bit_optimizer_is_bitsandbytes():
    import bitsandbytes

    torch.manual_seed(0)
    theirs = torch.nn.Parameter(torch.randn(64 * 77))
    reference = bitsandbytes.optim.AdamW8bit([theirs], lr=1e-2, weight_decay=0.1)
    groups = [ParamGroup(theirs.detach().clone(), role, ()) for role in ("matrix", "embedding")]
    ours = AdamW8Bit(groups, OptimizerConfig(weight_decay=0.1))
    for _ in range(4):
        theirs.grad = torch.randn_like(theirs)
        for group in groups:
            ours.update(group, 4 * theirs.grad, 1e-2, 0.25)
        ours.updates += 1
        reference.step()
    torch.testing.assert_close(groups[0].main, theirs.detach())
    for name in ours.state_names:
        quantised, exact = (group.state[name] for group in groups)
        assert (quantised.dtype, exact.dtype) == (torch.uint8, torch.float32)
        assert (ours.read_state(groups[0], name) - exact).norm() < 0.05 * exact.norm()
