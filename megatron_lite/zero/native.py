"""The library's own ZeRO, stages 0 to 3."""

from megatron_lite.zero.engine import Engine
from megatron_lite.zero.native_bucket import NativeBucket


class NativeEngine(Engine[NativeBucket]):
    def update(self, lr: float, grad_scale: float) -> None:
        self.optimizer.step([shard.grad for shard in self.shards], lr, grad_scale)
        self.publish()
        self.clear_gradients()

    def clear_gradients(self) -> None:
        for bucket in self.buckets:
            bucket.clear_gradients()

    def publish(self) -> None:
        """Only starts the gathers, in the order in which the next forward pass waits for them."""
        for bucket in self.buckets:
            bucket.publish()
