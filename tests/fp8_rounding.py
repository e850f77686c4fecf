"""A linear map that rounds its operands to FP8 and back."""

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def wide_ranging(seed, rows, columns):
    """Values over more powers of two than E4M3 has, so that the scale decides which of them vanish."""
    generator = torch.Generator().manual_seed(seed)
    exponents = torch.randint(-24, 1, (rows, columns), generator=generator)
    return torch.randn(rows, columns, generator=generator) * 2.0**exponents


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
