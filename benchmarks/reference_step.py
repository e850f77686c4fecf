"""The reference shape's training step, for benchmarks that time what happens around it."""

import shlex
import time
from collections.abc import Callable

from megatron_lite.config.commands import VERIFY
from megatron_lite.config.resolve import Environment
from megatron_lite.distributed.mesh import World
from megatron_lite.sharding.initialization import RandomWeights
from megatron_lite.sharding.parameters import WEIGHT
from megatron_lite.training.batches import make_micro_batches
from megatron_lite.training.engine import TrainEngine
from megatron_lite.training.model_source import named_model

_JOB = "--model llama-56m --seq-length 512 --device cpu"
_GLOBAL_BATCH = 8


class ReferenceStep:
    """Every rank creates one, which takes a step to warm up."""

    def __init__(self, flags: str, world: World) -> None:
        settings = VERIFY.resolve(shlex.split(f"{_JOB} {flags}"), Environment(world.group.size))
        model = named_model(settings)
        self.engine = TrainEngine(model, world, settings.layout, settings.compute, settings.optimizer)
        self.engine.zero.load(WEIGHT, RandomWeights(0))
        self._batches = make_micro_batches(model.mock_samples(0), range(_GLOBAL_BATCH), 1, self.engine.mesh.dp)
        self.run()

    def run(self, before_update: Callable[[], object] = tuple) -> None:
        result = self.engine.compute_gradients(self._batches)
        before_update()
        self.engine.update(result, lr=1e-4)


def seconds_of(action: Callable[[], object], repeats: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        action()
    return (time.perf_counter() - started) / repeats
