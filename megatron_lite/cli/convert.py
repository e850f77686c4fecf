"""Convert between native checkpoints and Hugging Face folders, in one CPU process and little memory."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from megatron_lite.checkpoint.conversion import export_huggingface, export_native, export_peft
from megatron_lite.checkpoint.loading import open_model, require_intact
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.cli.model_flags import ModelFlags
from megatron_lite.config.commands import COMMANDS
from megatron_lite.config.tools import ConvertConfig
from megatron_lite.distributed.device import DTYPES
from megatron_lite.distributed.groups import Group
from megatron_lite.errors import require
from megatron_lite.evaluation.compare import logit_error
from megatron_lite.machine import require_extra

_TOLERANCE = 1e-4


_EXPORTS = {"hf": export_huggingface, "native": export_native, "peft": export_peft}


def main(argv: Sequence[str]) -> None:
    given = COMMANDS["convert"].parse(argv)
    config, flags = ConvertConfig.from_flags(given), ModelFlags(given)
    require(config.save, "--save is empty. Give a folder.")
    require(config.to != "peft" or "max_shard_size" not in given, "--to peft writes one file. Drop --max-shard-size.")
    if config.verify:
        require_extra("transformers", "transformers", "--verify")
    stored, destination = flags.open(config.load), Path(config.save).expanduser()
    require_intact(stored, Group())
    record, companions = flags.record(stored, flags.architecture(stored))
    stored = replace(stored, record=replace(record, adapter=stored.record.adapter), companions=companions)
    require(
        not config.verify or config.to == "hf" or (stored.folder / "config.json").exists(),
        "--verify compares with transformers, so the source or the result must be a Hugging Face folder.",
    )
    for notice in flags.notices:
        print(notice)
    precision = config.precision or ("fp32" if config.to == "peft" else stored.record.dtype)
    _EXPORTS[config.to](stored, destination, precision, config.shard_bytes)
    tokenizer_note = "" if stored.companions else " It has no tokenizer; --tokenizer adds one."
    print(f"Wrote {destination} from {stored.folder}, in {precision}.{tokenizer_note}")
    if config.to == "peft" and stored.base and stored.base.files:
        print(f"PEFT cannot open their model, {stored.base.folder}, until that is converted with --to hf.")
    if config.verify:
        _verify(config, stored, destination)


def _verify(config: ConvertConfig, source: StoredModel, destination: Path) -> None:
    if config.to == "hf":
        error = logit_error(source, destination, DTYPES[config.precision or source.record.dtype])
    else:
        error = logit_error(open_model(str(destination)), source.folder, torch.float32)
    outcome = f"differ from transformers' by at most {error:.1e} of the largest logit"
    require(error <= _TOLERANCE, f"Verification failed: the logits {outcome}, and {_TOLERANCE:.0e} is allowed.")
    print(f"Verified: the logits {outcome}.")
