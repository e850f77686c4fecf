"""Where a weight's gradient goes: into its fp32 main gradient now, into it later, back to autograd, or nowhere."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from megatron_lite.kernels.fp8 import Fp8Matrix, add_scaled_product
from megatron_lite.kernels.gemm import aligned_runs, matmul
from megatron_lite.kernels.grouped_gemm import grouped_wgrad
from megatron_lite.kernels.permutation import Permutation

DeferredWgrads = list[Callable[[], None]]
# Returns a weight's fp32 gradient, and whether it is still unwritten. The caller must then overwrite all of it.
GradBuffer = Callable[[], tuple[Tensor, bool]]


class WeightGradStore:
    """Lets a zero-bubble schedule put off the wgrad matmuls of a backward pass."""

    def __init__(self, copy_operands: bool = False) -> None:
        # Compiled code reuses a tensor's memory once its last operator has run, whoever still refers to it.
        self._copy_operands = copy_operands
        self._deferred: DeferredWgrads | None = None

    @contextmanager
    def collect(self, deferred: DeferredWgrads | None) -> Iterator[None]:
        """Appends the wgrads of the enclosed backward pass to `deferred`. With None they run at once."""
        self._deferred = deferred
        try:
            yield
        finally:
            self._deferred = None

    def run_or_defer(self, wgrad: Callable[..., None], operands: Sequence[Tensor], private: Collection[Tensor]) -> None:
        """Calls `wgrad(*operands)`. The `private` operands were allocated by the caller, and so need no copy."""
        if self._deferred is None:
            wgrad(*operands)
            return
        kept = []
        for operand in operands:
            needs_copy = self._copy_operands and not any(operand is each for each in private)
            kept.append(operand.detach().clone() if needs_copy else operand.detach())
        self._deferred.append(partial(wgrad, *kept))


class MainGrad:
    """A weight's fp32 gradient. Without a buffer, its methods return the gradient for autograd to accumulate."""

    def __init__(
        self, buffer: GradBuffer | None = None, store: WeightGradStore | None = None, is_frozen: bool = False
    ) -> None:
        self._buffer = buffer  # asked for at each use, as ZeRO-2 keeps it only briefly
        self._store = store or WeightGradStore()
        self.is_frozen = is_frozen
        self.returns_gradient = buffer is None and not is_frozen

    def accumulate_wgrad(
        self, output_grad: Tensor, inputs: Tensor, private: Collection[Tensor] = (), may_defer: bool = True
    ) -> Tensor | None:
        """Adds a linear layer's wgrad: [tokens, out] and [tokens, in] give [out, in]."""
        if self.is_frozen:
            return None
        if self.returns_gradient:
            return output_grad.t() @ inputs
        if may_defer:
            self._store.run_or_defer(self._add_product, (output_grad, inputs), private)
        else:
            self._add_product(output_grad, inputs)
        return None

    def accumulate_fp8_wgrad(self, output_grad: Fp8Matrix, inputs: Fp8Matrix, weight: Tensor) -> Tensor | None:
        """Adds a wgrad whose operands are FP8: [out, tokens] and [in, tokens]. `weight` gives its shape."""

        def add_product(*tensors: Tensor) -> None:
            assert self._buffer is not None
            buffer, is_unwritten = self._buffer()
            add_scaled_product(Fp8Matrix(*tensors[:2]), Fp8Matrix(*tensors[2:]), buffer, accumulate=not is_unwritten)

        if self.returns_gradient:
            return add_scaled_product(output_grad, inputs, weight.new_empty(weight.shape), accumulate=False)
        if not self.is_frozen:
            self._store.run_or_defer(add_product, (*output_grad, *inputs), private=())
        return None

    def accumulate_grouped_wgrad(
        self, output_grad: Tensor, inputs: Tensor, by_expert: Permutation, uses_triton: bool
    ) -> None:
        """Adds the wgrads of stacked experts. The caller must have allocated both operands, as neither is copied."""

        def add_products(output_grad: Tensor, inputs: Tensor) -> None:
            assert self._buffer is not None
            buffer, is_unwritten = self._buffer()
            stacked = buffer.view(-1, output_grad.shape[1], inputs.shape[1])
            grouped_wgrad(output_grad, inputs, by_expert, stacked, not is_unwritten, uses_triton)

        self._store.run_or_defer(add_products, (output_grad, inputs), private=(output_grad, inputs))

    def accumulate_rows(self, rows: Tensor, values: Tensor, height: int) -> Tensor | None:
        """Adds an embedding's gradient: values[i], which are fp32, go to row rows[i]."""
        target, is_unwritten = self._buffer() if self._buffer else (values.new_empty(height, values.shape[1]), True)
        if is_unwritten:
            target.zero_()
        if target.is_cpu:
            target.index_add_(0, rows, values)
        else:
            # Unlike index_add_, this sorts instead of using atomics, so a run repeats bit for bit.
            target.index_put_((rows,), values, accumulate=True)
        return target if self.returns_gradient else None

    def _add_product(self, output_grad: Tensor, inputs: Tensor) -> None:
        assert self._buffer is not None
        buffer, is_unwritten = self._buffer()
        for rows in aligned_runs(len(buffer)):
            # A step's first product overwrites the buffer, so gradients need no clearing.
            matmul(output_grad[:, rows].t(), inputs, buffer[rows], accumulate=not is_unwritten)
