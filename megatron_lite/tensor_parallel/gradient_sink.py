"""Where a weight's gradient goes: into an fp32 buffer now, into it later, back to autograd, or nowhere."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from megatron_lite.kernels.gemm import aligned_runs, multiply

Work = list[Callable[[], None]]
# Gives a weight's fp32 gradient, and whether it is still unwritten. The caller must then overwrite all of it.
MainGrad = Callable[[], tuple[Tensor, bool]]


class Backlog:
    """Lets a schedule put off the weight-gradient matmuls of a backward pass."""

    def __init__(self, copy_operands: bool = False) -> None:
        # Compiled code reuses a tensor's memory once its last operator has run, whoever still refers to it.
        self._copy_operands = copy_operands
        self._work: Work | None = None

    @contextmanager
    def collect(self, work: Work | None) -> Iterator[None]:
        """Meanwhile, matmuls are appended to `work`. With None they run at once."""
        self._work = work
        try:
            yield
        finally:
            self._work = None

    def defer(self, accumulate: Callable[..., None], operands: tuple[Tensor, Tensor], own: Tensor | None) -> bool:
        if self._work is None:
            return False
        kept = (
            each.detach().clone() if self._copy_operands and each is not own else each.detach() for each in operands
        )
        self._work.append(partial(accumulate, *kept))
        return True


class GradientSink:
    """With no buffer, each method returns the gradient for autograd to accumulate. With one, it returns None."""

    def __init__(self, buffer: MainGrad | None = None, backlog: Backlog | None = None, is_frozen: bool = False) -> None:
        """The buffer is asked for at each use, as ZeRO-2 keeps it only briefly."""
        self._buffer, self._backlog, self.is_frozen = buffer, backlog, is_frozen
        self.returns_gradient = buffer is None and not is_frozen

    def add_product(self, output_grad: Tensor, inputs: Tensor, own: Tensor | None = None) -> Tensor | None:
        """[tokens, out] and [tokens, in] -> [out, in]. `own` is an operand that the caller has allocated itself."""
        if self.is_frozen:
            return None
        if self.returns_gradient:
            return output_grad.t() @ inputs
        if not (self._backlog and self._backlog.defer(self._accumulate_product, (output_grad, inputs), own)):
            self._accumulate_product(output_grad, inputs)
        return None

    def add_rows(self, rows: Tensor, values: Tensor, height: int) -> Tensor | None:
        """Adds values[i], which are fp32, to row rows[i]."""
        target, is_unwritten = self._buffer() if self._buffer else (values.new_empty(height, values.shape[1]), True)
        if is_unwritten:
            target.zero_()
        if target.is_cpu:
            target.index_add_(0, rows, values)
        else:
            # Unlike index_add_, this sorts instead of using atomics, so a run repeats bit for bit.
            target.index_put_((rows,), values, accumulate=True)
        return target if self.returns_gradient else None

    def _accumulate_product(self, output_grad: Tensor, inputs: Tensor) -> None:
        """The first product overwrites the buffer, so gradients need no clearing."""
        assert self._buffer is not None
        buffer, is_unwritten = self._buffer()
        for rows in aligned_runs(len(buffer)):
            multiply(output_grad[:, rows].t(), inputs, buffer[rows], accumulate=not is_unwritten)
