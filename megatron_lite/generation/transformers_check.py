"""Checks a stored model against transformers."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.checkpoint.huggingface_reader import read_record
from megatron_lite.checkpoint.huggingface_tensors import FileNames
from megatron_lite.checkpoint.peft_config import BASE_CONFIG
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.models.huggingface_wrappers import unwrapped
from megatron_lite.models.registry import family_named
from megatron_lite.sharding.main_grad import MainGrad
from megatron_lite.sharding.parameters import STATISTICS, declared_buffers, declared_parameters
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import read_json

_ROWS = 64  # of logits, at each end of the sequence
_TOKENS_AT_A_TIME = 512  # for transformers, whose mask for a whole long sequence would take gigabytes
# The options beyond whose value a model computes in another way.
_THRESHOLDS = ("sliding_window", "rope_original_length", "relative_attention_max_distance")
_TEXTS = (" The 1,024 ferries  weren't late.\n\n\tCafé <unk> 東京 🙂 ", "Nine o'clock")


def comparison_length(stored: StoredModel) -> int:
    """Returns a sequence length at which every window and every stretched context affects the logits."""
    threshold = max(stored.record.config.get(name) or 0 for name in _THRESHOLDS)
    length = threshold + max(2 * _ROWS, threshold // 8)
    has_learned_positions = stored.record.config.get("position_embedding_type") == "learned_absolute"
    return min(length, stored.record.config["max_position_embeddings"]) if has_learned_positions else length


def logit_error(stored: StoredModel, huggingface: Path, dtype: torch.dtype, base: Path | None = None) -> float:
    """Returns the largest difference between our logits and transformers', divided by the largest logit.

    Our weights are rounded to `dtype`. With a `base`, `huggingface` holds PEFT adapters for that model.
    """
    shape, seeded = (1, comparison_length(stored)), torch.Generator().manual_seed(0)
    tokens = torch.randint(stored.record.config["vocab_size"], shape, generator=seeded)
    has_encoder = family_named(stored.record.family).model.is_encoder_decoder
    places = torch.arange(tokens.numel())
    rows = torch.cat([places[:_ROWS], places[_ROWS:][-_ROWS:]])
    ours = logits(stored, tokens, dtype, None if has_encoder else rows)
    try:
        reference = _open_reference(huggingface, base, has_encoder, stored.record.config["vocab_size"])
        with torch.no_grad():
            if has_encoder:
                theirs = reference(tokens, labels=tokens).logits[0]
            elif _needs_one_pass(stored, tokens):
                theirs = reference(tokens, use_cache=False, logits_to_keep=rows).logits[0]
            else:
                theirs = _end_logits(reference, tokens)
    except UserError:
        raise
    except Exception as error:  # transformers raises many kinds
        raise UserError(f"transformers cannot run {huggingface}. {type(error).__name__}: {error}") from None
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


def encoding_fault(ours: Tokenizer, huggingface: Path, add_special_tokens: bool = True) -> str | None:
    """Returns how AutoTokenizer for this folder differs from `ours` on a few texts, or None if it does not."""
    import transformers

    try:
        theirs = transformers.AutoTokenizer.from_pretrained(huggingface, trust_remote_code=False)
        ids = theirs(list(_TEXTS), add_special_tokens=add_special_tokens).input_ids
    except Exception as error:  # transformers raises many kinds
        return f"AutoTokenizer cannot open {huggingface} ({type(error).__name__})."
    if ids != ours.encode_batch(_TEXTS, add_special_tokens) or theirs.eos_token_id != ours.eos_id:
        return f"AutoTokenizer gives other ids or another EOS for {huggingface} than training."
    return None


def _open_reference(folder: Path, base: Path | None, has_encoder: bool, vocab_size: int) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    settings = folder / BASE_CONFIG if base and (folder / BASE_CONFIG).exists() else base or folder
    path = settings if settings.is_file() else settings / "config.json"
    stored = read_json(path)
    family, own, _ = unwrapped(stored)
    if stored["model_type"] in transformers.CONFIG_MAPPING:
        config = transformers.AutoConfig.from_pretrained(settings, trust_remote_code=False)
    else:  # transformers knows the model only by its family's name
        config = transformers.AutoConfig.for_model(**own)
    model, report = kind.from_pretrained(
        base or folder,
        config=config,
        dtype=torch.float32,
        experts_implementation="eager",  # its grouped matmul refuses some widths
        output_loading_info=True,
        trust_remote_code=False,
    )
    names = FileNames(family, read_record(path)[0].config)
    unread = (name for name in report["unexpected_keys"] if not name.endswith(family.spare_tensors))
    report["unexpected_keys"] = [name for name in unread if not names.is_carried(name)]
    require(not any(report.values()), f"transformers does not load {base or folder} cleanly: {report}")
    if base is None or base == folder:  # transformers itself applies adapters that lie beside the weights
        return model
    import peft

    if vocab_size != config.get_text_config().vocab_size:  # the adapters come with a resized embedding
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, folder).get_base_model()  # with the adapters in it


def _needs_one_pass(stored: StoredModel, tokens: Tensor) -> bool:
    """Returns whether transformers should take the whole sequence at once."""
    # LongRoPE looks at the length so far, and a recurrent layer's cache may take only one token at a time.
    options = stored.record.config
    is_short = tokens.shape[1] <= _TOKENS_AT_A_TIME
    return is_short or options.get("rope_scaling") == "longrope" or bool(options.get("linear_attention_layers"))


def _end_logits(model: Any, tokens: Tensor) -> Tensor:
    import transformers

    cache = transformers.DynamicCache()  # it keeps every token, so that the model's masks alone make the windows
    argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # by version

    def extend(part: Tensor, rows: int) -> Tensor:
        return model(part, **{argument: cache}, use_cache=True, logits_to_keep=rows).logits[0]

    first = extend(tokens[:, :_ROWS], _ROWS)
    for start in range(_ROWS, tokens.shape[1] - _ROWS, _TOKENS_AT_A_TIME):
        extend(tokens[:, :-_ROWS][:, start : start + _TOKENS_AT_A_TIME], 1)
    return torch.cat([first, extend(tokens[:, -_ROWS:], _ROWS)])


@torch.no_grad()
def logits(
    stored: StoredModel, tokens: Tensor, dtype: torch.dtype = torch.float32, rows: Tensor | None = None
) -> Tensor:
    """Returns fp32 logits [tokens, vocabulary] of `tokens` [batch, sequence], with one block in memory at a time.

    A model with an encoder gets the tokens as its source and as its target. One without can give only some `rows`.
    """
    family = family_named(stored.record.family)
    model = family.stored_model(stored.record.config)
    unrounded = FileNames(family, stored.record.config).in_fp32()

    def read(name: str) -> Tensor:
        return stored.weights.read(name).to(torch.float32 if name in unrounded else dtype).float()

    labelled = model.micro_batch(dict.fromkeys(("tokens", "source", "labels"), tokens.numpy()), tokens.device)
    tensors = {name: tensor for name, tensor in labelled.tensors.items() if name != "labels"}
    batch = MicroBatch(tensors if rows is None else tensors | {"last_rows": rows}, sequences=labelled.sequences)
    activations: tuple[Tensor, ...] = ()
    for index in range(len(model.blocks())):
        block = model.build_block(index, TensorParallelGroup())
        for module, attribute, sharding in list(declared_parameters(block)):
            weight = torch.cat([read(part.tensor.name) for part in sharding.slices])
            module.bind(attribute, nn.Parameter(weight), MainGrad())
        for module, attribute, buffer in declared_buffers(block):
            if buffer.state_name != STATISTICS:
                module.get_buffer(attribute).copy_(read(buffer.tensor.name))
        activations = block(batch, *activations)
    return activations[0]
