"""The FP8 recipe in its plainest form: transformers' model in fp32, whose linear layers round their operands."""

import functools

import torch

from tests.fp8_rounding import RoundedLinear
from tests.ranks import ragged
from tests.reference import by_logical_name, load_model, mean_loss, with_adapters

# Projections of one input are one matmul, so a token's gradients have one scale over all of them.
_MATMULS = [("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",)]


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


def fp8_steps(folder, steps, batch, gradient_dtype, is_rowwise=True, rounds_wgrad=False, layers=slice(None), lora=None):
    """Returns the loss and the gradients of each of the first steps' batches, all at the stored weights."""
    model = load_model(folder)
    for module in model.model.layers[layers].modules():
        for names in _MATMULS:
            if isinstance(getattr(module, names[0], None), torch.nn.Linear):  # so not the routed experts
                _round_together([getattr(module, name) for name in names], gradient_dtype, is_rowwise, rounds_wgrad)
    model, parameters = (model, dict(model.named_parameters())) if lora is None else with_adapters(model, lora)
    samples, results = ragged(False, model.config.vocab_size, 13), []
    for step in range(steps):
        arrays = samples.batch(range(step * batch, (step + 1) * batch))
        # Rounding does not commute with a factor. The trainer's backward pass starts from 1 / tokens, not 1 / labels.
        loss, factor = mean_loss(model, arrays), (arrays["labels"] >= 0).mean()
        grads = torch.autograd.grad(loss * factor, list(parameters.values()))
        results.append((loss.item(), by_logical_name(dict(zip(parameters, (g / factor for g in grads), strict=True)))))
    return results
