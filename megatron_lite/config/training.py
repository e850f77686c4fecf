"""The groups of options that every kind of training has."""

from dataclasses import dataclass

from megatron_lite.config.checkpoint import CheckpointConfig, ControlConfig
from megatron_lite.config.cluster import ClusterConfig
from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.legacy import LegacyConfig
from megatron_lite.config.optimizer import LearningRateConfig, LossScaleConfig, OptimizerConfig
from megatron_lite.config.options import Settings
from megatron_lite.config.run import OutputConfig, RunConfig


@dataclass(frozen=True)
class TrainingGroups:
    layout: LayoutConfig
    compute: ComputeConfig
    run: RunConfig
    optimizer: OptimizerConfig
    learning_rate: LearningRateConfig
    loss_scale: LossScaleConfig
    checkpoint: CheckpointConfig
    control: ControlConfig
    output: OutputConfig
    legacy: LegacyConfig
    cluster: ClusterConfig

    @staticmethod
    def groups() -> dict[str, type[Settings]]:
        return dict(TrainingGroups.__annotations__)
