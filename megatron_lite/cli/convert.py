"""Convert between native checkpoints and Hugging Face folders, in one CPU process and little memory."""

import re
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, replace
from pathlib import Path

import torch

from megatron_lite.checkpoint.conversion import export_huggingface, export_native, export_peft
from megatron_lite.checkpoint.loading import open_model, require_intact
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.cli.model_flags import MODEL_GROUPS, ModelFlags
from megatron_lite.config.data import TokenizerConfig
from megatron_lite.config.flags import parse_flags
from megatron_lite.config.options import Settings, option
from megatron_lite.distributed.device import DTYPES
from megatron_lite.distributed.groups import Group
from megatron_lite.errors import UserError, require
from megatron_lite.evaluation.compare import logit_error
from megatron_lite.machine import require_extra

_LONG_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_TOLERANCE = 1e-4


@dataclass(frozen=True, kw_only=True)
class ConvertConfig(Settings):
    """Conversion."""

    load: str = option(MISSING, "A run's folder, one checkpoint, a Hugging Face folder or a hub model.")
    save: str = option(MISSING, "A new or empty folder.")
    to: str = option(
        MISSING, "The format. peft is LoRA adapters alone, which the others merge in.", choices=("hf", "native", "peft")
    )
    dtype: str | None = option(None, "Default: the source's.", choices=(*DTYPES, *_LONG_NAMES))
    max_shard_size: str = option("5GB", "The size of an output file, unless one tensor is larger.")
    verify: bool = option(False, "Compare logits with transformers, which holds the model in memory in fp32.")

    @property
    def precision(self) -> str | None:
        return self.dtype and _LONG_NAMES.get(self.dtype, self.dtype)

    @property
    def shard_bytes(self) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmg])(i?))?b?", self.max_shard_size.lower())
        if match is None:
            raise UserError(f"--max-shard-size is {self.max_shard_size}, but must be a size such as 500MB or 5GB.")
        return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmg".index(match[2] or " "))


GROUPS = (ConvertConfig, TokenizerConfig, *MODEL_GROUPS)
_EXPORTS = {"hf": export_huggingface, "native": export_native, "peft": export_peft}


def main(argv: Sequence[str]) -> None:
    given = parse_flags(argv, GROUPS, "convert_checkpoint.py", __doc__)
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
