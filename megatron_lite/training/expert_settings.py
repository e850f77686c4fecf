"""What a command's settings mean for a model with experts: upcycling, a new bias, and what to tell the user."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.checkpoint.upcycling import upcycled, with_router_bias
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.run import RunConfig
from megatron_lite.config.settings import ConvertSettings, ModelSettings, RankSettings, TrainingSettings
from megatron_lite.sharding.initialization import RandomWeights
from megatron_lite.utils.errors import require


def with_experts(stored: StoredModel, options: Mapping[str, Any], settings: ModelSettings) -> StoredModel:
    """Returns the model with the experts or the routers' bias that `options` add to it, or else `stored` itself."""
    has, choice = stored.record.config, settings.model
    training = settings if isinstance(settings, TrainingSettings) else None
    if has.get("num_experts"):
        if has["moe_router_enable_expert_bias"] or not options.get("moe_router_enable_expert_bias"):
            return stored
        require(
            not (training and training.lora),
            "LoRA freezes the routers, so --moe-router-enable-expert-bias cannot add a bias to them.",
        )
        return with_router_bias(stored)
    if not options.get("num_experts"):
        require(not choice.moe_use_upcycling, "--moe-use-upcycling needs --num-experts.")
        return stored
    require(
        choice.moe_use_upcycling or isinstance(settings, ConvertSettings),
        f"--num-experts is {options['num_experts']}, but {stored.folder} holds a dense model. "
        "--moe-use-upcycling copies its MLPs into experts.",
    )
    require(not (training and training.lora), "Upcycle with convert first: LoRA needs a stored model.")
    random = RandomWeights(RunConfig.seed)
    if training:  # the new tensors are read before a rank has its GPU, and in a dry run, so the CPU draws them
        random = RandomWeights.for_job(training.run.seed, replace(training.compute, device="cpu"))
    return upcycled(stored, options, choice.moe_upcycling_granularity, random)


def review_experts(config: DecoderConfig, settings: ModelSettings, is_upcycled: bool) -> Iterator[str]:
    """Refuses what does not work with experts, and yields notices."""
    require(
        not (isinstance(settings, RankSettings) and settings.compute.mlp_chunk_size),
        "--mlp-chunk-size does not work with experts. Use --recompute-granularity mlp.",
    )
    if is_upcycled and not (config.renormalizes and config.moe_router_topk_scaling_factor == 1):
        yield "The routing weights do not add up to 1, so this model starts unlike the dense one."
    if is_upcycled and config.activation_func == "clamped_swiglu":
        yield "The experts' activation is not that of the MLPs, so this model starts unlike the dense one."
    if not isinstance(settings, TrainingSettings):
        return
    if config.moe_router_load_balancing_type == "aux_loss":
        yield "aux_loss would follow the micro-batch, so it is taken as seq_aux_loss."
    if config.renormalizes and config.moe_router_topk == 1:
        yield "A lone expert's weight is 1, so only balancing trains the routers. See --moe-router-pre-softmax."
    if settings.lora:
        yield "LoRA leaves the routers and the routed experts as they are."
