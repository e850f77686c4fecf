"""Checks a stored model against transformers."""

from pathlib import Path

import torch
from torch import Tensor, nn

from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.distributed.groups import Group
from megatron_lite.errors import UserError, require
from megatron_lite.models.blocks import MicroBatch
from megatron_lite.models.families import FAMILIES
from megatron_lite.tensor_parallel.gradient_sink import GradientSink
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.sharding import declared_parameters

_LENGTH = 64


def require_transformers() -> None:
    try:
        import transformers  # noqa: F401
    except ImportError:
        raise UserError(
            "--verify compares with transformers, which is not installed: pip install transformers"
        ) from None


def logit_error(stored: StoredModel, huggingface: Path, dtype: torch.dtype) -> float:
    """The largest difference between the two sides' logits, over the largest logit. Weights are rounded to `dtype`."""
    import transformers

    tokens = torch.randint(stored.record.config["vocab_size"], (2, _LENGTH), generator=torch.Generator().manual_seed(0))
    ours = logits(stored, tokens, dtype)
    transformers.logging.disable_progress_bar()
    reference, report = transformers.AutoModelForCausalLM.from_pretrained(
        huggingface, dtype=torch.float32, output_loading_info=True
    )
    require(not any(report.values()), f"transformers does not load {huggingface} cleanly: {report}")
    with torch.no_grad():
        theirs = reference(tokens).logits.flatten(0, 1)
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


@torch.no_grad()
def logits(stored: StoredModel, tokens: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """[batch, sequence] -> [tokens, vocabulary], in fp32 and with one block in memory at a time."""
    model = FAMILIES[stored.record.family].build(stored.record.config, tokens.shape[1])
    batch = MicroBatch({"tokens": tokens} | model.derived_tensors({"tokens": tokens}))
    activations: tuple[Tensor, ...] = ()
    for index in range(len(model.blocks())):
        block = model.build_block(index, TensorParallelGroup(), Group())
        for module, attribute, sharding in list(declared_parameters(block)):
            weight = torch.empty(sharding.shape, dtype=dtype)
            heights = [part.box.shape[0] for part in sharding.slices]
            for part, rows in zip(sharding.slices, weight.split(heights), strict=True):
                stored.weights.read_into(rows, part)
            module.bind(attribute, nn.Parameter(weight.float()), GradientSink())
        activations = block(batch, *activations)
    return activations[0]
