"""Checks a stored model against transformers."""

from pathlib import Path

import torch
from torch import Tensor, nn

from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.errors import require
from megatron_lite.models.blocks import MicroBatch
from megatron_lite.models.families import family_named
from megatron_lite.tensor_parallel.gradient_sink import GradientSink
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.sharding import declared_parameters

_LENGTH = 64


def logit_error(stored: StoredModel, huggingface: Path, dtype: torch.dtype) -> float:
    """The largest difference between the two sides' logits, over the largest logit. Weights are rounded to `dtype`."""
    import transformers

    tokens = torch.randint(stored.record.config["vocab_size"], (2, _LENGTH), generator=torch.Generator().manual_seed(0))
    ours = logits(stored, tokens, dtype)
    transformers.logging.disable_progress_bar()
    has_encoder = transformers.AutoConfig.from_pretrained(huggingface).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    reference, report = kind.from_pretrained(huggingface, dtype=torch.float32, output_loading_info=True)
    require(not any(report.values()), f"transformers does not load {huggingface} cleanly: {report}")
    with torch.no_grad():
        theirs = reference(tokens, labels=tokens).logits.flatten(0, 1)
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


@torch.no_grad()
def logits(stored: StoredModel, tokens: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """[batch, sequence] -> [tokens, vocabulary], in fp32 and with one block in memory at a time.

    A model with an encoder gets the tokens as its source and as its target.
    """
    model = family_named(stored.record.family).from_stored(stored.record.config)
    labelled = model.micro_batch(dict.fromkeys(("tokens", "source", "labels"), tokens.numpy()), tokens.device)
    batch = MicroBatch({k: v for k, v in labelled.tensors.items() if k != "labels"}, sequences=labelled.sequences)
    activations: tuple[Tensor, ...] = ()
    for index in range(len(model.blocks())):
        block = model.build_block(index, TensorParallelGroup())
        for module, attribute, sharding in list(declared_parameters(block)):
            weight = torch.cat([stored.weights.read(part.tensor.name) for part in sharding.slices])
            module.bind(attribute, nn.Parameter(weight.to(dtype).float()), GradientSink())
        activations = block(batch, *activations)
    return activations[0]
