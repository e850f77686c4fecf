"""Train a causal language model of the Llama family, under any layout."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.companions import own_tokenizer, with_tokenizer
from megatron_lite.checkpoint.stored_model import ModelRecord
from megatron_lite.cli.llama_flags import LlamaFlags
from megatron_lite.config.data import DATA_OPTIONS, DataConfig
from megatron_lite.config.flags import parse_flags
from megatron_lite.config.llama import SHAPE_OPTIONS, LlamaConfig
from megatron_lite.config.options import flag_name
from megatron_lite.config.presets import PresetChoice
from megatron_lite.config.text_data import TextDataConfig
from megatron_lite.data.builtin_sample import SAMPLE_VOCAB_SIZE, build_sample
from megatron_lite.data.datasets import open_datasets, with_eod
from megatron_lite.data.text_cache import with_tokenized
from megatron_lite.data.tokenizer import Tokenizer
from megatron_lite.errors import UserError, require
from megatron_lite.training.job import Job, plan_job
from megatron_lite.training.loop import launch_training
from megatron_lite.training.settings import TrainingSettings
from megatron_lite.training.start import Start

GROUPS = (PresetChoice, LlamaConfig, DataConfig, TextDataConfig, *TrainingSettings.groups().values())
_NO_DATA = "There is no data to train on. Give --data-path PREFIX or --train-data FILE, or try out --mock-data."


def main(argv: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory(prefix="megatron_lite-") as scratch:
        launch_training(partial(plan, argv, Path(scratch)))


def plan(argv: Sequence[str], scratch: Path, world_size: int | None) -> Job:
    given, notices = parse_flags(argv, GROUPS, "pretrain_llama.py", __doc__), []
    names_model = any(name in given for name in ("model", "load", "pretrained_checkpoint", *SHAPE_OPTIONS))
    is_demo = not any(given.get(name) for name in (*DATA_OPTIONS, "train_data", "valid_data"))
    if is_demo:
        require(not names_model, _NO_DATA)
        given = _with_sample(given, scratch)
    settings, data = TrainingSettings.from_flags(given, world_size), DataConfig.from_flags(given)
    llama = LlamaFlags(given)
    start = Start.find(settings.checkpoint, llama.open)
    if is_demo and start.state:  # only the demo itself resumes on the sample
        sample = open_datasets(data, 1, SAMPLE_VOCAB_SIZE, 0)
        require(start.state["data"]["data"] == sample.fingerprint, f"{start.name} holds a run of yours. {_NO_DATA}")
    elif is_demo:
        notices.append("No model or data was named, so this trains the tiny preset briefly on a built-in sample.")
    elif not (names_model or start.stored):
        notices.append("No model was named, so this trains the tiny preset. See --model and --load.")
    model = llama.model(start.stored)
    stored, length, vocabulary = start.stored, model.seq_length, model.config.vocab_size
    record = replace(stored.record if stored else ModelRecord("llama", {}), config=asdict(model.config))
    record, companions = with_tokenizer(record, stored.companions if stored else {}, llama.tokenizer)
    tokenizer = llama.tokenizer or (own_tokenizer(stored) if stored else None)
    data = with_eod(_with_text(data, given, tokenizer, notices), tokenizer)
    require(
        not (data.reset_attention_mask and model.config.attention_dropout),
        "Attention dropout does not work with --reset-attention-mask. Give --attention-dropout 0.",
    )
    open_data = partial(open_datasets, data, length, vocabulary, settings.run.seed)
    return plan_job(settings, start, model, record, companions, open_data, tokenizer, notices + llama.notices)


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


def _with_sample(given: Mapping[str, Any], scratch: Path) -> dict[str, Any]:
    require("tokenizer" not in given, "--tokenizer was given without data. Add --data-path PREFIX.")
    prefix, tokenizer = build_sample(scratch)
    demo: dict[str, Any] = {"lr": 3e-3, "split": "95,5,0", "eval_interval": 50}
    if not {"micro_batch_size", "global_batch_size"} & set(given):
        demo["micro_batch_size"] = 2
    if not {"train_samples", "train_tokens", "train_epochs"} & set(given):
        demo["train_iters"] = 100
    return demo | dict(given) | {"data_path": (prefix,), "tokenizer": tokenizer}
