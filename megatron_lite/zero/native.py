"""The library's own ZeRO, stages 0 to 3."""

from megatron_lite.zero.engine import Engine
from megatron_lite.zero.native_bucket import NativeBucket


class NativeEngine(Engine[NativeBucket]):
    def reduce_gradients(self) -> None:
        super().reduce_gradients()
        for bucket in self.buckets:
            if not bucket.has_reduced:
                bucket.shard.grad.zero_()

    def update(self, lr: float, grad_scale: float) -> None:
        """Each bucket's gather starts as soon as it is updated, in the order in which the next forward needs them."""
        for number, bucket in enumerate(self.buckets):
            self.optimizer.step(number, bucket.shard.grad, lr, grad_scale)
            bucket.share_weights()
        self.optimizer.updates += 1
        self.clear_gradients()

    def clear_gradients(self) -> None:
        """No memory is touched, as the next gradients overwrite these."""
        for bucket in self.buckets:
            bucket.has_reduced = False

    def publish(self) -> None:
        for bucket in self.buckets:
            bucket.publish()
