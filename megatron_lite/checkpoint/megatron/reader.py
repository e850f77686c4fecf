"""Finds and opens a checkpoint of Megatron-LM or Megatron-DeepSpeed. Only its weights are taken."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.megatron.args import Args, args_notices, read_architecture, recorded_vocab_size
from megatron_lite.checkpoint.megatron.deepspeed_files import LAYER_FILES, DeepSpeedFiles
from megatron_lite.checkpoint.megatron.names import PREDICTION_LAYERS
from megatron_lite.checkpoint.megatron.rank_files import RANK_FOLDER, RankFiles
from megatron_lite.checkpoint.megatron.torch_dist import FORMAT_FILE, INDEX_FILE, TorchDist
from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.distributed.device import DTYPES
from megatron_lite.sharding.parameters import WEIGHT
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import read_text

_TRACKERS = ("latest", "latest_checkpointed_iteration.txt")
_STEP_FOLDER = re.compile(r"(?:iter_|global_step)(\d+)|release")
_NEMO_FOLDERS = ("weights", "model_weights")
_SIZES = {"num_layers", "hidden_size", "num_attention_heads"}


@dataclass(frozen=True)
class GivenArchitecture:
    """What a command knows of a model whose files may record neither its architecture nor its true vocabulary."""

    options: Mapping[str, Any] = field(default_factory=dict)  # of the flags
    preset: Mapping[str, Any] = field(default_factory=dict)
    tokenizer_size: int | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # the command's


def find_megatron_step(folder: Path) -> Path | None:
    """Returns the folder that has one step's files: this one, or the one in it that Megatron calls the latest."""
    if not folder.is_dir():
        return None
    for step in (folder, *(folder / name for name in _NEMO_FOLDERS)):
        if step.is_dir() and _format_of(step):
            return step
    steps = {
        int(match[1] or -1): path  # a release comes before all steps
        for path in sorted(folder.iterdir(), reverse=True)
        if (match := _STEP_FOLDER.fullmatch(path.name)) and path.is_dir()
    }
    for tracker in (folder / name for name in _TRACKERS):
        if steps and tracker.is_file():
            text = read_text(tracker).strip()
            match = _STEP_FOLDER.fullmatch(f"iter_{text}" if text.isdecimal() else text)
            named = steps.get(int(match[1] or -1)) if match else None
            require(named, f"{tracker} names the step {text[:40]!r}, which is not in {folder}.")
            return named
    return steps[max(steps)] if steps else None


def open_megatron(folder: Path, given: GivenArchitecture) -> StoredModel:
    """Opens a step's weights, with the architecture of its args or else the given one."""
    files_class = _format_of(folder)
    if files_class is None:
        require(
            not any(folder.glob("*mp_rank_*_model_states.pt")),
            f"{folder} has no {LAYER_FILES} files. Megatron-DeepSpeed writes none with --no-pipeline-parallel, and "
            "that form is not read. Export it with Megatron-DeepSpeed's own converter.",
        )
        raise UserError(
            f"{folder} holds none of Megatron's weight files: no {INDEX_FILE}, no mp_rank folders and no "
            f"{LAYER_FILES}. Its save may not have finished."
        )
    files = files_class(folder)
    notices = [f"Only the weights in {folder} are taken, and not Megatron's optimizer state or iteration."]
    if files.args is None:
        config = _from_flags(folder, given)
        found = files.tensors(config)
        require(
            not (config.tie_embeddings and found.has_own_head),
            f"{folder} has an output layer of its own. Drop --tie-embeddings.",
        )
        notices.append("They record no architecture, so the flags must give its activation, positions and epsilon too.")
    else:
        try:
            args = Args(files.args)
            config = read_architecture(args, files.is_legacy)
            notices += args_notices(args, files.is_legacy)
        except UserError as error:
            raise UserError(f"The args in {folder} describe a model that cannot be read. {error}") from None
        found = files.tensors(config)
        rows = found.embedding.shape[0]
        size = min(given.options.get("vocab_size", 0), rows)  # the caller adds rows for a larger one
        size = size or max(recorded_vocab_size(args, rows) or 0, given.tokenizer_size or 0)
        has_router_bias = any(name.endswith(".mlp.gate.bias") for name in found.tensors)  # in some releases only
        config = replace(config, vocab_size=size or rows, moe_router_linear_bias=has_router_bias)
        if not size:
            notices.append(
                f"All {rows:,} rows of the embedding are kept. --tokenizer or --vocab-size drops its padding."
            )
    rows, size = found.embedding.shape[0], config.vocab_size
    require(size <= rows, f"The vocabulary has {size:,} tokens, but the embedding in {folder} has only {rows:,} rows.")
    if size < rows:
        notices.append(f"The embedding's rows from {size:,} to {rows:,} are dropped as padding.")
    own = {name: tensor for name, tensor in found.tensors.items() if not name.startswith(PREDICTION_LAYERS)}
    if len(own) < len(found.tensors):
        notices.append("The layers for multi-token prediction are left out. The next token's logits do not use them.")
    weights = replace(found, tensors=own).logical(config, "the flags" if files.args is None else "its args")
    precision = next((name for name, dtype in DTYPES.items() if dtype == found.dtype), "fp32")
    return StoredModel(
        folder, ModelRecord("llama", asdict(config), precision), {WEIGHT: weights}, {}, notices=tuple(notices)
    )


def _format_of(folder: Path) -> type[DeepSpeedFiles | RankFiles | TorchDist] | None:
    if any(folder.glob(LAYER_FILES)):
        return DeepSpeedFiles
    if any(RANK_FOLDER.fullmatch(path.name) for path in folder.glob("mp_rank_*")):
        return RankFiles
    present = [name for name in (FORMAT_FILE, INDEX_FILE, "common.pt") if (folder / name).is_file()]
    # Other tools use each of these names too.
    return TorchDist if len(present) > 1 or (present and _STEP_FOLDER.fullmatch(folder.name)) else None


def _from_flags(folder: Path, given: GivenArchitecture) -> DecoderConfig:
    require(
        (given.preset or _SIZES & given.options.keys()) and (given.tokenizer_size or "vocab_size" in given.options),
        f"{folder} holds Megatron's files, which record neither the architecture nor the true vocabulary. Give "
        "--model or --num-layers and the other sizes, and --tokenizer.",
    )
    vocabulary = {"vocab_size": given.tokenizer_size} if given.tokenizer_size else {}
    values = {**given.defaults, **given.preset, **vocabulary, **given.options}
    return DecoderConfig.from_stored({name: values[name] for name in DecoderConfig.options() if name in values})
