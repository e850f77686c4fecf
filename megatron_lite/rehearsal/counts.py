"""What a stretch of a rehearsal would cost on a GPU."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Counts:
    matmul_flops: Counter[str] = field(default_factory=Counter)  # by the operands' dtype
    misaligned_flops: int = 0  # those of matmuls whose shapes rule out a GPU's fast kernels
    attention_flops: int = 0  # of the scores that a mask leaves, with those that backward computes again
    moved: Counter[str] = field(default_factory=Counter)  # bytes read and written outside those two, by kernel
    launches: Counter[str] = field(default_factory=Counter)  # by kernel
    waits: Counter[str] = field(default_factory=Counter)  # of the host for the device, by cause
    sent: Counter[str] = field(default_factory=Counter)  # bytes, by parallel axis, or "host" for offload's copies
    peak_memory: int = 0  # bytes of tensors on the device

    @property
    def flops(self) -> int:
        return self.matmul_flops.total() + self.attention_flops

    @property
    def fp8_flops(self) -> int:
        return sum(flops for dtype, flops in self.matmul_flops.items() if dtype.startswith("float8"))
