"""Fills an engine with the weights and the optimizer state that a job starts from."""

from collections.abc import Callable, Mapping

from megatron_lite.checkpoint.loading import require_intact
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.checkpoint.stored_tensors import keeping_files_open
from megatron_lite.sharding.parameters import FROZEN, TensorSource
from megatron_lite.training.engine import TrainEngine
from megatron_lite.training.job import Job


def load_job(job: Job, engine: TrainEngine, report: Callable[[str], None]) -> dict[int, float] | None:
    """Loads the model and any teacher. Under DPO, returns the reference's log-probabilities. Every rank calls this."""
    reference, log_probs, micro_batch_size = job.reference, None, job.settings.run.forward_micro_batch_size
    if reference and reference.model:  # the engine borrows its weights, before it gets its own
        _load(engine, reference.model, job.starting_weights(reference.model))
        log_probs = reference.complete(engine, micro_batch_size, report)
    _load(engine, job.load_plan.stored, job.tensor_sources())
    if reference and not reference.model:
        log_probs = reference.complete(engine, micro_batch_size, report)
    if job.teacher and engine.teacher:
        load_frozen(engine.teacher, job.teacher)
        engine.teacher.zero.wait()
    engine.zero.optimizer.updates = job.load_plan.train_state.updates
    return log_probs


def load_frozen(engine: TrainEngine, stored: StoredModel) -> None:
    """Loads a model that is not trained. Every rank calls this."""
    _load(engine, stored, {FROZEN: stored.weights})


def _load(engine: TrainEngine, stored: StoredModel | None, sources: Mapping[str, TensorSource]) -> None:
    if stored:
        require_intact(stored, engine.mesh.world.group)
    with keeping_files_open():
        for state_name, source in sources.items():
            engine.zero.load(state_name, source)
