"""What the optimizers' tests run on ranks."""

from collections import Counter

from examples import own_model
from megatron_lite.zero import matrix_owners
from tests.ranks import build_engine, step_batches


def use_small_rounds(world):
    """A tiny model's matrices would all fit in one."""
    if world.group.size > 1:  # then the process ends with the job
        matrix_owners.ROUND_ELEMENTS = 600


def count_transformed(flags, world):
    """The shapes that this rank orthogonalises in a step, and the model's tensors."""
    engine, settings = build_engine(flags, world)
    counts, transform = Counter(), engine.zero.optimizer.transform

    def counting(matrices):
        counts[tuple(matrices.shape[1:])] += len(matrices)
        transform(matrices)

    engine.zero.optimizer.transform = counting
    engine.update(engine.compute_gradients(step_batches(engine, settings, 0)), 1e-3)
    engine.zero.wait()
    return counts, list(engine.model.logical_tensors().values())


class SharedLayers(own_model.OwnModel):
    """The first and the last layer share their weights."""

    def build_block(self, index, group):
        return own_model.Layer("shared", group) if index in (1, own_model.LAYERS) else super().build_block(index, group)
