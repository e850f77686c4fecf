"""Train a causal language model of the Llama family, under any layout."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.companions import with_tokenizer
from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel
from megatron_lite.config.data import DataConfig
from megatron_lite.config.flags import parse_flags
from megatron_lite.config.llama import SHAPE_OPTIONS, LlamaConfig
from megatron_lite.config.presets import PRESETS, PresetChoice
from megatron_lite.config.run import RunConfig
from megatron_lite.data.builtin_sample import build_sample
from megatron_lite.data.datasets import open_datasets
from megatron_lite.data.tokenizer import Tokenizer, load_configured_tokenizer
from megatron_lite.errors import require
from megatron_lite.models.llama import Llama
from megatron_lite.training.job import Job, Start, TrainingSettings, plan_job
from megatron_lite.training.loop import launch_training

GROUPS = (PresetChoice, LlamaConfig, DataConfig, *TrainingSettings.groups().values())
_LONGEST_DEFAULT_SEQUENCE = 2048


def main(argv: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory(prefix="megatron_lite-") as scratch:
        launch_training(partial(plan, argv, Path(scratch)))


def plan(argv: Sequence[str], scratch: Path, world_size: int | None) -> Job:
    given, notices = parse_flags(argv, GROUPS, "pretrain_llama.py", __doc__), []
    names_model = any(name in given for name in ("model", "load", *SHAPE_OPTIONS))
    if not (given.get("data_path") or given.get("mock_data")):
        require(not names_model, "There is no data to train on. Give --data-path PREFIX, or try out --mock-data.")
        given = _with_sample(given, scratch)
        notices.append("No model or data was named, so this trains the tiny preset briefly on a built-in sample.")
    settings, data = TrainingSettings.from_flags(given, world_size), DataConfig.from_flags(given)
    start = Start.find(settings.checkpoint)
    tokenizer = load_configured_tokenizer(data) if data.tokenizer else None
    config = choose_architecture(given, start.stored, tokenizer, notices)
    config, seq_length = choose_length(given, config, notices if start.stored else [])
    record = (
        replace(start.stored.record, config=asdict(config)) if start.stored else ModelRecord("llama", asdict(config))
    )
    record, companions = with_tokenizer(record, start.stored.companions if start.stored else {}, tokenizer)
    open_data = partial(open_datasets, data, seq_length, config.vocab_size, settings.run.seed, check_tokenizer=False)
    return plan_job(settings, start, Llama(config, seq_length), record, companions, open_data, seq_length, notices)


def choose_architecture(
    given: Mapping[str, Any], stored: StoredModel | None, tokenizer: Tokenizer | None, notices: list[str]
) -> LlamaConfig:
    name = PresetChoice.from_flags(given).model
    if stored:
        require(stored.record.family == "llama", f"{stored.folder} holds a {stored.record.family} model, not a Llama.")
        shape = {key: value for key, value in PRESETS.get(name or "", {}).items() if key in SHAPE_OPTIONS}
        shape.pop("vocab_size", None)  # a tokenizer may have replaced the preset's
        config = LlamaConfig.from_stored(stored.record.config).overridden(shape | dict(given), str(stored.folder))
    else:
        if name is None and not {"num_layers", "hidden_size", "num_attention_heads"} & set(given):
            name = "tiny"
            notices += (
                [] if notices else ["No model was named, so this trains the tiny preset. See --model and --load."]
            )
        flags = dict(PRESETS.get(name or "", {}))
        if tokenizer and tokenizer.vocab_size > flags.get("vocab_size", 0):
            flags["vocab_size"] = tokenizer.vocab_size
        config = LlamaConfig.from_flags(flags | dict(given))
    require(
        tokenizer is None or tokenizer.vocab_size <= config.vocab_size,
        f"--tokenizer {given.get('tokenizer')} has {tokenizer and tokenizer.vocab_size} tokens, but the model's "
        f"vocabulary size is {config.vocab_size}. Use the model's own tokenizer.",
    )
    return config


def choose_length(given: Mapping[str, Any], config: LlamaConfig, notices: list[str]) -> tuple[LlamaConfig, int]:
    context = config.max_position_embeddings
    length = RunConfig.from_flags(given).seq_length or min(context, _LONGEST_DEFAULT_SEQUENCE)
    if length > context:
        longer = f"--seq-length {length} is longer than the model's context of {context}"
        require("max_position_embeddings" not in given, f"{longer}. Raise --max-position-embeddings.")
        notices.append(f"{longer}, which grows to match. See --rope-theta and --rope-scaling.")
    return replace(config, max_position_embeddings=max(context, length)), length


def _with_sample(given: Mapping[str, Any], scratch: Path) -> dict[str, Any]:
    require("tokenizer" not in given, "--tokenizer was given without data. Add --data-path PREFIX.")
    prefix, tokenizer = build_sample(scratch)
    demo: dict[str, Any] = {"lr": 3e-3, "split": "95,5,0", "eval_interval": 50}
    if not {"micro_batch_size", "global_batch_size"} & set(given):
        demo["micro_batch_size"] = 2
    if not {"train_samples", "train_tokens", "train_epochs"} & set(given):
        demo["train_iters"] = 100
    return demo | dict(given) | {"data_path": (prefix,), "tokenizer": tokenizer}
