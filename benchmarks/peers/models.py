"""Builds or opens the transformers model that the peers train."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from megatron_lite.config.architecture import Architecture
from megatron_lite.models.registry import FAMILIES, huggingface_form


def model_class(config: Any) -> Any:
    import transformers

    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def load_model(peer: str, option: str, folder: str, device: torch.device) -> Any:
    """Opens the model in fp32. transformers' own expert parallelism splits it as it loads."""
    import transformers
    from transformers.distributed import DistributedConfig

    config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)
    load = partial(model_class(config).from_pretrained, folder, config=config, dtype=torch.float32)
    if peer == "transformers-ep":
        split = DistributedConfig(fsdp_size=dist.get_world_size(), ep_size=dist.get_world_size())
        return load(distributed_config=split, experts_implementation=option or None).train()
    model = load()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device, copy=True)  # lets go of the mapped file
    return model.to(device).train()


def huggingface_config(config: Architecture) -> Any:
    import transformers

    family = next(each for each in FAMILIES.values() if each.model.config_class is type(config))
    _, stored = huggingface_form(family, config, None)
    return transformers.AutoConfig.for_model(stored.pop("model_type"), **stored)
