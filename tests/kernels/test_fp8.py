"""The casts to FP8, and the GPU's rules for the matmul of their results."""

import pytest
import torch

from megatron_lite.kernels.fp8 import E4M3, E5M2, Fp8Matrix, maxima, quantise, require_fp8_device, scaled_matmul
from megatron_lite.utils.errors import UserError
from tests.fp8_rounding import rounded, wide_ranging

pytestmark = pytest.mark.quick


def cast(matrix, dtype=E4M3, is_rowwise=True):
    return quantise(matrix, maxima(matrix, is_rowwise), dtype)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_a_scale_is_the_least_power_of_two_that_fits(dtype):
    limit = torch.tensor(torch.finfo(dtype).max)
    edges = torch.stack([limit.nextafter(limit / 2), limit, limit.nextafter(limit * 2), -limit / 8])[:, None]
    assert cast(edges, dtype).scales.flatten().tolist() == [1, 1, 2, 1 / 8]
    matrix = wide_ranging(0, 40, 48)
    matrix[3], matrix[4] = 0, 1e-42  # which only the floor under the maximum keeps from NaN
    values, scales = cast(matrix, dtype)
    assert torch.equal(values.float() * scales, rounded(matrix, dtype, 1))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("fault", [torch.inf, torch.nan])
def test_what_is_not_finite_reaches_its_own_row_of_the_result(dtype, fault):
    """A plain cast to E4M3 would turn infinity into 448, and hide it from the trainer."""
    rows = torch.ones(3, 16)
    rows[1, 5] = fault
    product = scaled_matmul(cast(rows, dtype), cast(torch.ones(16, 16)), torch.empty(3, 16))
    assert not product[1].isfinite().any() and (product[::2] == 16).all()


def _operands(rows=5, depth=32, columns=16, right_dtype=E4M3):
    return (
        cast(torch.ones(rows, depth), E5M2),
        cast(torch.ones(columns, depth), right_dtype),
        torch.empty(rows, columns),
    )


def _with_left(change):
    left, right, out = _operands()
    return change(*left), right, out


def _on_meta(left, right, out):
    return *(Fp8Matrix(*(tensor.to("meta") for tensor in each)) for each in (left, right)), out.to("meta")


BROKEN = [
    ("multiples of 16", lambda: _operands(depth=24)),
    ("multiples of 16", lambda: _operands(columns=8)),
    ("times E4M3", lambda: _operands(right_dtype=E5M2)),
    ("contiguous", lambda: _with_left(lambda values, scales: Fp8Matrix(values.t().contiguous().t(), scales))),
    ("fp32 scales", lambda: _with_left(lambda values, scales: Fp8Matrix(values, scales.bfloat16()))),
    ("one scale for each row", lambda: _with_left(lambda values, scales: Fp8Matrix(values, scales[0, 0]))),
    ("16 bytes", lambda: _with_left(lambda values, scales: Fp8Matrix(values, torch.ones(6, 1)[1:]))),
    ("its own shape", lambda: (*_operands()[:2], torch.empty(4, 16))),
    ("a bf16 result", lambda: _on_meta(*_operands())),
]


@pytest.mark.parametrize(("rule", "operands"), BROKEN)
def test_the_cpu_refuses_what_a_gpu_would(rule, operands):
    with pytest.raises(ValueError, match=rule):
        scaled_matmul(*operands())


@pytest.mark.parametrize(("capability", "has_fp8"), [((8, 0), False), ((8, 6), False), ((8, 9), True), ((10, 0), True)])
def test_a_gpu_before_ada_is_refused(monkeypatch, capability, has_fp8):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
    try:
        require_fp8_device("cuda")
    except UserError as error:
        assert not has_fp8 and "8.9 or later" in str(error) and f"card has 8.{capability[1]}" in str(error)
    else:
        assert has_fp8


@pytest.mark.gpu
@pytest.mark.parametrize("is_rowwise", [True, False])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_a_gpu_casts_to_the_same_bits_and_multiplies_alike(dtype, is_rowwise):
    rows, weight = wide_ranging(0, 37, 4096).bfloat16(), wide_ranging(1, 48, 4096).bfloat16()
    left, right = torch.compile(cast)(rows.cuda(), dtype, is_rowwise), cast(weight.cuda(), E4M3, is_rowwise)
    assert torch.equal(left.values.cpu().float(), cast(rows, dtype, is_rowwise).values.float())
    dim = 1 if is_rowwise else (0, 1)
    expected = rounded(rows.float(), dtype, dim)[3:] @ rounded(weight.float(), E4M3, dim).t()
    out = torch.empty(37, 48, dtype=torch.bfloat16, device="cuda")[3:]
    product = scaled_matmul(left.rows(slice(3, None)), right, out, fast_accumulation=True)
    assert (product.cpu() - expected).norm() <= 2e-2 * expected.norm()
