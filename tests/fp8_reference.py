"""The FP8 recipe in its plainest form: transformers' model in fp32, whose linear layers round their operands."""

import functools

import torch

from tests.ranks import ragged
from tests.reference import by_logical_name, load_model, mean_loss, with_adapters

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ROWWISE, TENSORWISE = (E5M2, True, False), (E5M2, False, True)  # the last arguments of RoundedLinear
# Projections of one input are one matmul, so a token's gradients have one scale over all of them.
_MATMULS = [("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",)]


def rounded(matrix, dtype, dim):
    """Rounds to FP8 and back, with a power of two as the scale of each run along `dim`."""
    largest = matrix.double().abs().amax(dim, keepdim=True).clamp(min=2.0**-60)
    scale = 2 ** torch.log2(largest / torch.finfo(dtype).max).ceil()
    return ((matrix / scale).float().to(dtype).double() * scale).to(matrix.dtype)


class RoundedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight, gradient_dtype, is_rowwise, rounds_wgrad):
        ctx.save_for_backward(inputs, weight)
        ctx.recipe = gradient_dtype, is_rowwise, rounds_wgrad
        dim = 1 if is_rowwise else (0, 1)
        return rounded(inputs, E4M3, dim) @ rounded(weight, E4M3, dim).t()

    @staticmethod
    def backward(ctx, grad):
        (inputs, weight), (gradient_dtype, is_rowwise, rounds_wgrad) = ctx.saved_tensors, ctx.recipe
        of_grad, of_weight = (1, 0) if is_rowwise else ((0, 1), (0, 1))
        rounded_grad = rounded(grad, gradient_dtype, of_grad)
        wgrad = rounded_grad.t() @ rounded(inputs, E4M3, (0, 1)) if rounds_wgrad else grad.t() @ inputs
        return rounded_grad @ rounded(weight, E4M3, of_weight), wgrad, None, None, None


def _round_together(linears, *recipe):
    """The first of the linear layers multiplies for all, and each then returns its own part."""
    products = []

    def forward(number, inputs):
        if number == 0:
            weight = torch.cat([linear.weight for linear in linears])
            product = RoundedLinear.apply(inputs.flatten(0, -2), weight, *recipe).unflatten(0, inputs.shape[:-1])
            products[:] = product.split([linear.out_features for linear in linears], dim=-1)
        bias = linears[number].bias
        return products[number].clone() if bias is None else products[number] + bias

    for number, linear in enumerate(linears):
        linear.forward = functools.partial(forward, number)


def fp8_steps(folder, steps, batch, recipe=ROWWISE, layers=slice(None), lora=None, length=13):
    """Returns the loss and the gradients of each of the first steps' batches, all at the stored weights."""
    model = load_model(folder)
    for module in model.model.layers[layers].modules():
        for names in _MATMULS:
            if isinstance(getattr(module, names[0], None), torch.nn.Linear):  # so not the routed experts
                _round_together([getattr(module, name) for name in names], *recipe)
    model, parameters = (model, dict(model.named_parameters())) if lora is None else with_adapters(model, lora)
    samples, results = ragged(False, model.config.vocab_size, length), []
    for step in range(steps):
        arrays = samples.batch(range(step * batch, (step + 1) * batch))
        # Rounding does not commute with a factor. The trainer's backward pass starts from 1 / tokens, not 1 / labels.
        loss, factor = mean_loss(model, arrays), (arrays["labels"] >= 0).mean()
        grads = torch.autograd.grad(loss * factor, list(parameters.values()))
        results.append((loss.item(), by_logical_name(dict(zip(parameters, (g / factor for g in grads), strict=True)))))
    return results
