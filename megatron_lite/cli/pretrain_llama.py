"""Train a causal language model of the Llama family, under any layout."""

import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from megatron_lite.cli.launching import launch_training
from megatron_lite.cli.pretraining import Pretraining
from megatron_lite.config.commands import COMMANDS
from megatron_lite.config.data import DataConfig
from megatron_lite.config.options import flag_name, idle_notices
from megatron_lite.config.text_data import TextDataConfig
from megatron_lite.data.datasets import open_datasets
from megatron_lite.data.document_ends import with_eod
from megatron_lite.data.text_cache import with_tokenized
from megatron_lite.data.tokenizer import Tokenizer
from megatron_lite.errors import UserError, require
from megatron_lite.models.llama import Llama
from megatron_lite.training.job import Job


def main(argv: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory(prefix="megatron_lite-") as scratch:
        launch_training(partial(plan, argv, Path(scratch)))


def plan(argv: Sequence[str], scratch: Path, world_size: int | None) -> Job:
    run = Pretraining(COMMANDS["pretrain-llama"].parse(argv), "llama", scratch, world_size)
    config, data = (
        run.model.config,
        with_eod(_with_text(run.data, run.given, run.tokenizer, run.notices), run.tokenizer),
    )
    require(
        not (data.reset_attention_mask and config.attention_dropout),
        "Attention dropout does not work with --reset-attention-mask. Give --attention-dropout 0.",
    )
    is_windowed = isinstance(run.model, Llama) and run.model.is_windowed
    run.notices += idle_notices(run.given, [(is_windowed, ("attention_backend",), "on layers with a sliding window")])
    return run.job(partial(open_datasets, data, run.model.seq_length, config.vocab_size, run.settings.run.seed))


def _with_text(
    data: DataConfig, given: Mapping[str, Any], tokenizer: Tokenizer | None, notices: list[str]
) -> DataConfig:
    text = TextDataConfig.from_flags(given)
    if not text.train_data:
        for name in sorted(set(given) & set(TextDataConfig.options())):
            raise UserError(f"{flag_name(name)} is about text, and needs --train-data.")
        return data
    if tokenizer is None:
        raise UserError("--train-data is text, so it needs --tokenizer, or a --load that has one.")
    return with_tokenized(data, text, tokenizer, notices)
