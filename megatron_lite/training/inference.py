"""A stored model on its ranks, frozen, for the commands that generate or score."""

from dataclasses import replace

from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.config.settings import RankSettings
from megatron_lite.distributed.mesh import World
from megatron_lite.kernels.apex import require_apex
from megatron_lite.models.model import Model
from megatron_lite.sharding.freezing import freeze
from megatron_lite.training.engine import TrainEngine
from megatron_lite.training.loading import load_frozen
from megatron_lite.training.model_source import ModelSource

TRAINING_OPTIONS = (
    *("recompute_granularity", "recompute_num_layers", "recompute_method", "checkpoint_activations"),
    *("deepspeed", "deepspeed_config", "grad_reduce_in_bf16", "hidden_dropout", "attention_dropout"),
    *("use_cpu_initialization", "fp8_wgrad"),
)


def inference_source(settings: RankSettings) -> ModelSource:
    """Returns the source of a model without attention dropout, with which some layouts would be refused."""
    if settings.compute.use_apex:
        require_apex(settings.compute.device)
    return ModelSource(replace(settings, architecture={**settings.architecture, "attention_dropout": 0.0}))


def frozen_engine(model: Model, stored: StoredModel, settings: RankSettings, world: World) -> TrainEngine:
    """Returns this rank's part of the model, with its weights and without gradients or an optimizer's state."""
    engine = TrainEngine(model, world, settings.layout, settings.compute, OptimizerConfig(), adapt=freeze)
    load_frozen(engine, stored)
    return engine
