"""Train a causal language model of the Llama family, under any layout."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.companions import with_tokenizer
from megatron_lite.checkpoint.stored_model import ModelRecord
from megatron_lite.cli.llama_flags import LlamaFlags
from megatron_lite.config.data import DataConfig
from megatron_lite.config.flags import parse_flags
from megatron_lite.config.llama import SHAPE_OPTIONS, LlamaConfig
from megatron_lite.config.presets import PresetChoice
from megatron_lite.data.builtin_sample import SAMPLE_VOCAB_SIZE, build_sample
from megatron_lite.data.datasets import open_datasets
from megatron_lite.errors import require
from megatron_lite.training.job import Job, plan_job
from megatron_lite.training.loop import launch_training
from megatron_lite.training.settings import TrainingSettings
from megatron_lite.training.start import Start

GROUPS = (PresetChoice, LlamaConfig, DataConfig, *TrainingSettings.groups().values())
_NO_DATA = "There is no data to train on. Give --data-path PREFIX, or try out --mock-data."


def main(argv: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory(prefix="megatron_lite-") as scratch:
        launch_training(partial(plan, argv, Path(scratch)))


def plan(argv: Sequence[str], scratch: Path, world_size: int | None) -> Job:
    given, notices = parse_flags(argv, GROUPS, "pretrain_llama.py", __doc__), []
    names_model = any(name in given for name in ("model", "load", "pretrained_checkpoint", *SHAPE_OPTIONS))
    is_demo = not (given.get("data_path") or given.get("mock_data"))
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
    record = replace(start.stored.record if start.stored else ModelRecord("llama", {}), config=asdict(model.config))
    record, companions = with_tokenizer(record, start.stored.companions if start.stored else {}, llama.tokenizer)
    length, vocabulary = model.seq_length, model.config.vocab_size
    open_data = partial(open_datasets, data, length, vocabulary, settings.run.seed)
    return plan_job(settings, start, model, record, companions, open_data, length, notices + llama.notices)


def _with_sample(given: Mapping[str, Any], scratch: Path) -> dict[str, Any]:
    require("tokenizer" not in given, "--tokenizer was given without data. Add --data-path PREFIX.")
    prefix, tokenizer = build_sample(scratch)
    demo: dict[str, Any] = {"lr": 3e-3, "split": "95,5,0", "eval_interval": 50}
    if not {"micro_batch_size", "global_batch_size"} & set(given):
        demo["micro_batch_size"] = 2
    if not {"train_samples", "train_tokens", "train_epochs"} & set(given):
        demo["train_iters"] = 100
    return demo | dict(given) | {"data_path": (prefix,), "tokenizer": tokenizer}
