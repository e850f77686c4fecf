"""Train a T5 by span corruption, under any layout."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from megatron_lite.cli.launching import launch_training
from megatron_lite.cli.pretraining import Pretraining
from megatron_lite.config.commands import COMMANDS
from megatron_lite.config.span_corruption import SpanCorruptionConfig
from megatron_lite.data.datasets import Datasets, open_datasets
from megatron_lite.data.span_corruption import CorruptedSamples, sentinel_ids
from megatron_lite.errors import UserError
from megatron_lite.models.t5 import T5
from megatron_lite.training.job import Job


def main(argv: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory(prefix="megatron_lite-") as scratch:
        launch_training(partial(plan, argv, Path(scratch)))


def plan(argv: Sequence[str], scratch: Path, world_size: int | None) -> Job:
    run = Pretraining(COMMANDS["pretrain-t5"].parse(argv), "t5", scratch, world_size)
    assert isinstance(run.model, T5)
    for flag in run.data.eod_flags:
        raise UserError(f"{flag} is for causal language models. Span corruption reads documents joined.")
    config, counts = run.model.config, SpanCorruptionConfig.from_flags(run.given).counts(run.model.seq_length)
    sentinels = sentinel_ids(run.tokenizer, config.vocab_size, counts.spans)
    run.notices.append(
        f"{counts.window} tokens give a source of {counts.source_length} and a target of {counts.target_length}. "
        f"The sentinels are the ids {sentinels[0]} to {sentinels[-1]}"
        + ("." if run.tokenizer else ", which the corpus must not use. --tokenizer would make sure of them.")
    )
    corrupt = partial(CorruptedSamples, counts=counts, sentinels=sentinels, eos_id=config.eos_id)
    open_windows = partial(open_datasets, run.data, counts.window, config.vocab_size, run.settings.run.seed)
    return run.job(partial(_open_corrupted, open_windows, corrupt, run.settings.run.seed))


def _open_corrupted(
    open_windows: partial[Datasets], corrupt: partial[CorruptedSamples], seed: int, **details: Any
) -> Datasets:
    windows = open_windows(**details)
    if any(source.splits[0].mask is not None for source in windows.sources):
        windows.notices.append("The corpus's loss mask has no effect on span corruption.")
    # Evaluation has the same masks under every seed, so that runs can be compared.
    data = windows.wrapped(partial(corrupt, seed=0))
    return replace(data, train=corrupt(windows.train, seed=seed), objective=repr(corrupt.keywords))
