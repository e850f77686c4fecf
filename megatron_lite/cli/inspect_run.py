"""Finds the samples of a step by planning the run that a training command's flags describe."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_lite.cli import pretrain_llama, pretrain_t5
from megatron_lite.cli.model_flags import ModelFlags
from megatron_lite.config.commands import COMMANDS
from megatron_lite.config.flags import as_flags
from megatron_lite.config.tools import InspectConfig
from megatron_lite.console import warn
from megatron_lite.data.samples import Samples
from megatron_lite.data.tokenizer import Tokenizer
from megatron_lite.errors import require


def step_of_run(step: int, given: Mapping[str, Any]) -> tuple[Samples, range, Tokenizer | None, list[str]]:
    """The training samples, the step's positions in them, the run's tokenizer and its corpora."""
    flags = {name: value for name, value in given.items() if name not in InspectConfig.options()}
    flags["dry_run"] = True  # which needs neither weights nor GPUs
    model = ModelFlags(flags)
    is_t5 = model.architecture(model.start().stored).family == "t5"
    argv = as_flags(flags, COMMANDS["inspect-data"].groups)
    with tempfile.TemporaryDirectory(prefix="megatron_lite-") as scratch:
        job = (pretrain_t5 if is_t5 else pretrain_llama).plan(argv, Path(scratch), None)
        data, tokenizer = job.open_data(), model.tokenizer_for(job.start.stored)
    require(step <= job.steps, f"--step {step} lies beyond the run, which has {job.steps:,}.")
    sizes, progress = job.batch_sizes, job.start.progress
    if step > progress.step:
        first = sizes.samples_in(step - 1 - progress.step, progress.consumed_samples)
    else:
        first = sizes.samples_in(step - 1)
        if sizes.samples_in(progress.step) != progress.consumed_samples:
            warn(f"Before step {progress.step} the run had other batch sizes than these flags give.")
    if job.settings.run.global_batch_size is None and "dp" not in given:
        warn(f"This assumes {sizes.full} samples a step. If the launcher gave the run more replicas, add --dp.")
    prefixes = [source.corpus.prefix for source in data.sources]
    return data.train, range(first, first + sizes.at(first)), tokenizer, prefixes
