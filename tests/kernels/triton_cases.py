"""Compares each Triton kernel with its PyTorch twin, on the device that the first argument names.

It is a program of its own, as Triton chooses between its interpreter and its compiler when it is imported.
"""

import sys
from dataclasses import replace
from functools import partial

import torch

from megatron_lite.expert_parallel.local_experts import LocalExperts
from megatron_lite.kernels.adamw import AdamWStep
from megatron_lite.kernels.cross_entropy import Softmax, TritonSoftmax
from megatron_lite.kernels.permutation import Permutation
from megatron_lite.sharding.main_grad import MainGrad

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def assert_same(ours, twins):
    """To the last place of a half-precision number, as the interpreter's casts to bf16 truncate."""
    tolerance = 1e-5 if twins.dtype == torch.float32 else torch.finfo(twins.dtype).eps
    torch.testing.assert_close(ours, twins, rtol=tolerance, atol=2e-7)


def check_cross_entropy(device, dtype, width):
    logits = (8 * torch.randn(5, width, device=device)).to(dtype)
    logits[:, width - 3 :] = -torch.inf  # as padding is
    logits[1] += 200  # beyond the range of exp
    logits[2, : width - 4] = -torch.inf  # whole blocks without a finite logit
    column = torch.tensor([[0], [width - 4], [width - 4], [7], [width // 2]], device=device)
    here = torch.tensor([[True], [True], [False], [True], [True]], device=device)
    weights = torch.tensor([[0.5], [1.0], [0.25], [0.0], [1.0]], device=device)
    log_sum, rival = Softmax().log_sum_exp(logits, column, here)
    for ours, twins in zip(TritonSoftmax().log_sum_exp(logits, column, here), (log_sum, rival), strict=True):
        assert_same(ours, twins)
    for softmax_weights in (weights, weights * (1 + 2e-3 * log_sum)):  # without and with z-loss
        gradients = [logits.clone(), logits.clone()]
        for softmax, gradient in zip((TritonSoftmax(), Softmax()), gradients, strict=True):
            softmax.overwrite_with_gradient(gradient, log_sum + 0.5, softmax_weights, weights, column, here)
        assert_same(*gradients)


def check_adamw(device, dtype, count):
    first = torch.randn(count, device=device)
    ours, twins = ([first.clone(), torch.zeros_like(first), torch.zeros_like(first)] for _ in range(2))
    weights = [None if dtype == torch.float32 else torch.empty_like(first, dtype=dtype) for _ in range(2)]
    for number in range(1, 5):
        step, grad = AdamWStep(1e-2, 0.9, 0.95, 1e-3, 0.1, number, grad_scale=0.25), torch.randn_like(first)
        grad[::7] = 0
        step.in_triton(ours[0], grad.clone(), *ours[1:], weights[0])
        step.in_pytorch(twins[0], grad.clone(), *twins[1:], weights[1])
    for pair in (*zip(ours, twins, strict=True), *([weights] if dtype != torch.float32 else [])):
        assert_same(*pair)


def check_experts(device, dtype, hidden, width, has_biases, limit):
    """Expert 1 is idle, expert 2 has more than one tile of rows, and some choices are padding."""
    choices = torch.tensor([[0, 2], [2, 5], [3, 2], [5, 5], [4, 2]], device=device).repeat(35, 1)
    exact = Permutation.of(choices, 5, rows=int((choices < 5).sum()))
    with_spare_rows = replace(exact, choices=choices.flatten().argsort(stable=True))
    tokens, grad = torch.randn(2, len(choices), hidden, device=device).to(dtype)
    weights = torch.rand(choices.shape, device=device)
    gate_up = (torch.randn(5, 2 * width, hidden, device=device) / hidden**0.5).to(dtype)
    down = (torch.randn(5, hidden, width, device=device) / width**0.5).to(dtype)
    parameters = {"gate_up": gate_up, "down": down}
    if has_biases:
        parameters |= {"gate_up_bias": torch.randn_like(gate_up[..., 0]), "down_bias": torch.randn_like(down[..., 0])}
    if limit:  # their products are then exact, so no rounding moves one across the limit
        tokens, parameters["gate_up"] = tokens.round(), (gate_up * 16).round() / 16
    results = []
    for uses_triton, by_expert in ((True, with_spare_rows), (False, exact)):
        experts = LocalExperts(**parameters, uses_triton=uses_triton, swiglu_limit=limit)
        output, kept = experts.forward(tokens, weights, by_expert)
        dgrad, weights_grad, operands = experts.backward(grad, tokens, kept)
        wgrads = {name: torch.full(each.shape, torch.nan, device=device) for name, each in parameters.items()}
        for is_unwritten in (True, False):
            main_grads = {name: MainGrad(partial(tuple, (each, is_unwritten))) for name, each in wgrads.items()}
            experts.accumulate_wgrads(operands, main_grads)
        assert not any(wgrad[1].any() for wgrad in wgrads.values())
        results.append((output, dgrad, weights_grad, *wgrads.values()))
    for ours, twins in zip(*results, strict=True):
        assert (ours - twins).abs().max() <= max(1e-5, 4 * torch.finfo(dtype).eps) * twins.abs().max()


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills unwritten memory with NaN
    for each in DTYPES:
        for size in (64, 4096, 9003):
            check_cross_entropy(sys.argv[1], each, size)
            check_adamw(sys.argv[1], each, size)
        if each != torch.bfloat16 or sys.argv[1] != "cpu":  # the interpreter cannot multiply bf16 matrices
            for case in ((136, 40, False, None), (21, 133, True, 1.1)):
                check_experts(sys.argv[1], each, *case)
