"""Finds the samples of a step by planning the run that a training command's flags describe."""

import tempfile
from pathlib import Path

from megatron_lite.config.settings import PretrainSettings
from megatron_lite.data.samples import Samples
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.training.model_source import ModelSource
from megatron_lite.training.pretraining import plan_pretraining
from megatron_lite.utils.console import warn
from megatron_lite.utils.errors import require


def step_of_run(step: int, settings: PretrainSettings) -> tuple[Samples, range, Tokenizer | None, list[str]]:
    """Returns the training samples, the step's indices in them, the run's tokenizer and its corpora."""
    source = ModelSource(settings)
    stored = source.load_plan().stored
    with tempfile.TemporaryDirectory(prefix="megatron_lite-") as scratch:
        job = plan_pretraining(settings, source.family(stored).model.is_encoder_decoder, Path(scratch))
        data = job.open_data()
        tokenizer = source.tokenizer_for(job.load_plan.stored)
    require(step <= job.steps, f"--step {step} lies beyond the run, which has {job.steps:,}.")
    sizes, state = job.batch_sizes, job.load_plan.train_state
    if step > state.step:
        first = sizes.samples_in(step - 1 - state.step, state.consumed_samples)
    else:
        first = sizes.samples_in(step - 1)
        if sizes.samples_in(state.step) != state.consumed_samples:
            warn(f"Before step {state.step} the run had other batch sizes than these flags give.")
    if job.settings.run.global_batch_size is None and "dp" not in settings.explicit:
        warn(f"This assumes {sizes.full} samples a step. If the launcher gave the run more replicas, add --dp.")
    prefixes = [source.corpus.prefix for source in data.sources]
    return data.train, range(first, first + sizes.at(first)), tokenizer, prefixes
