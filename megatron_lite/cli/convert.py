"""Convert between native checkpoints and Hugging Face folders, in one CPU process and little memory."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from megatron_lite.checkpoint.adapters import changed_options
from megatron_lite.checkpoint.carried import carried_notices, source_name
from megatron_lite.checkpoint.conversion import carried_tensors, export_huggingface, export_native, export_peft
from megatron_lite.checkpoint.loading import open_model, require_intact
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.checkpoint.stored_tensors import keeping_files_open
from megatron_lite.checkpoint.tokenizer_files import has_tokenizer, own_tokenizer, tokenizer_folders
from megatron_lite.config.commands import CONVERT
from megatron_lite.config.tools import ConvertConfig
from megatron_lite.data.tokenizers.files import GPT2_CLASS, QWEN_CLASS
from megatron_lite.data.tokenizers.tokenizer import Tokenizer, load_tokenizer
from megatron_lite.distributed.device import DTYPES
from megatron_lite.distributed.mesh import Group
from megatron_lite.generation.transformers_check import comparison_length, encoding_fault, logit_error
from megatron_lite.models.huggingface_wrappers import unwrapped
from megatron_lite.training.model_source import ModelSource
from megatron_lite.utils.console import say
from megatron_lite.utils.errors import require
from megatron_lite.utils.files import read_json
from megatron_lite.utils.machine import require_extra

_TOLERANCE = 1e-4


_EXPORTS = {"hf": export_huggingface, "native": export_native, "peft": export_peft}


def main(argv: Sequence[str]) -> None:
    settings = CONVERT.resolve(argv)
    config, models = settings.convert, ModelSource(settings)
    require(config.save, "--save is empty. Give a folder.")
    require(
        config.to != "peft" or "max_shard_size" not in settings.explicit,
        "--to peft writes one file. Drop --max-shard-size.",
    )
    if config.verify:
        require_extra("transformers", "transformers", "--verify")
    if config.load is None:
        opened, inputs = models.open_average(config.average)
    else:
        opened = models.open(config.load)
        inputs = [opened]
    require(
        config.to != "peft" or not models.grown_from,
        "--to peft writes the adapters as they were trained, so it cannot grow the vocabulary. Use --to hf.",
    )
    stored, destination = _with_carried(opened, config), Path(config.save).expanduser()
    for each in inputs:
        require_intact(each, Group())
    source = stored
    record, tokenizer_files = models.record(stored, models.architecture(stored))
    stored = replace(stored, record=replace(record, adapter=stored.record.adapter), tokenizer_files=tokenizer_files)
    for notice in (*settings.notices, *models.notices):
        if notice not in carried_notices(opened.record):  # the export says what becomes of those tensors
            say(f"note: {notice}")
    has_other_tensors = settings.model.keep_tokens or models.has_added_tensors or models.grown_from or config.average
    is_unchanged = not (has_other_tensors or changed_options(source.record, record))
    checks_source = config.verify and is_unchanged and _transformers_opens(source)
    checks_result = config.to == "hf" or (config.to == "peft" and source.base and _transformers_opens(source.base))
    require(
        not config.verify or checks_source or checks_result,
        "--verify compares with transformers, so the result, or a source that no flag changes, must be an unquantised "
        "Hugging Face folder, or PEFT adapters for one.",
    )
    if config.verify and (config.to == "peft" or (checks_source and source.base)):
        require_extra("transformers", "peft", "--verify of adapters")
    errors = {}
    if checks_source and config.to != "native":
        errors["the source"] = _checked_error(source, source, torch.float32)
    precision = config.precision or ("fp32" if config.to == "peft" else stored.record.dtype)
    with keeping_files_open():
        notices = _EXPORTS[config.to](stored, destination, precision, config.shard_bytes)
    tokenizer_note = "" if has_tokenizer(tokenizer_files) else " It has no tokenizer; --tokenizer adds one."
    origin = f"the mean of {', '.join(str(each.folder) for each in inputs)}" if config.average else stored.folder
    say(f"Wrote {destination} from {origin}, in {precision}.{tokenizer_note}")
    for notice in notices:
        say(f"note: {notice}")
    if config.verify:
        result = open_model(str(destination))
        compared = _verify_ids(config, source, result, models.tokenizer)
        _verify(config, stored, result, errors)
        if compared:
            say(f"The ids of a few texts are AutoTokenizer's for {' and '.join(compared)}.")


def _with_carried(stored: StoredModel, config: ConvertConfig) -> StoredModel:
    """Applies --mtp-source and --drop-mtp."""
    if config.mtp_source is None and not config.drop_mtp:
        return stored
    flag = "--drop-mtp" if config.drop_mtp else "--mtp-source"
    require(config.to != "peft", f"--to peft writes the adapters alone. Drop {flag}.")
    if stored.record.carried is None:
        say(f"note: {flag} has no effect, as the model has no heads for multi-token prediction.")
        return stored
    carried = None if config.mtp_source is None else {**stored.record.carried, "source": source_name(config.mtp_source)}
    record = replace(stored.record, carried=carried)
    if config.to != "hf":  # that export checks the source itself
        carried_tensors(record, record.family)
    return replace(stored, record=record)


def _transformers_opens(stored: StoredModel) -> bool:
    if stored.files:
        return False
    if stored.base:
        return stored.base.base is None and _transformers_opens(stored.base)
    # A quantised source is no reference, as transformers misreads or refuses FP8 blocks that are cut short.
    path = stored.folder / "config.json"
    return path.exists() and not unwrapped(read_json(path))[1].get("quantization_config")


def _verify(config: ConvertConfig, source: StoredModel, result: StoredModel, errors: dict[str, float]) -> None:
    if config.to == "native":
        errors["the source"] = _checked_error(result, source, torch.float32)
    elif config.to == "hf":
        errors["the export"] = _checked_error(source, result, DTYPES[config.precision or source.record.dtype])
    else:  # rounding the adapters is not rounding their sum with the weights
        errors["the export"] = _checked_error(
            source if config.precision in (None, "fp32") else result, result, torch.float32
        )
    say(
        f"Verified: over {comparison_length(source):,} tokens, the logits differ from transformers' for "
        f"{' and '.join(errors)} by at most {max(errors.values()):.1e} of the largest logit."
    )


def _verify_ids(config: ConvertConfig, source: StoredModel, result: StoredModel, given: Tokenizer | None) -> list[str]:
    """Compares token ids with AutoTokenizer's, and returns which of the source and the export were found to agree."""
    compared, own = [], own_tokenizer(source)
    if own and not given and _transformers_opens(source):
        folder = tokenizer_folders(source)[0]
        stored = load_tokenizer(folder)  # AutoTokenizer cannot apply the settings of adapters to it
        if fault := encoding_fault(stored, folder):
            # Only its class says how a vocab.json splits a text. The other files have libraries of their own.
            if stored.files[0].name == "vocab.json" and stored.settings.class_name in (GPT2_CLASS, QWEN_CLASS):
                splits_alike = encoding_fault(stored, folder, add_special_tokens=False) is None
                require(splits_alike, f"Verification failed: {fault}")
            say(f"note: {fault} Training follows {stored.files[0].name} itself, which transformers may rebuild.")
        else:
            compared.append("the source")
    if config.to != "native" and (exported := own_tokenizer(result)):
        fault = encoding_fault(exported, result.folder)
        if trained := given or own:  # a T5's export adds the EOS that training appends by itself
            fault = fault or encoding_fault(trained, result.folder, add_special_tokens=False)
        require(fault is None, f"Verification failed: {fault}")
        compared.append("the export")
    return compared


def _checked_error(ours: StoredModel, theirs: StoredModel, dtype: torch.dtype) -> float:
    error = logit_error(ours, theirs.folder, dtype, theirs.base.folder if theirs.base else None)
    require(
        error <= _TOLERANCE,
        f"Verification failed: the logits differ from transformers' for {theirs.folder} by {error:.1e} of the largest "
        f"logit, and {_TOLERANCE:.0e} is allowed.",
    )
    return error
