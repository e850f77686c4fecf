"""Gated DeltaNet, a linear attention."""

from torch import nn

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.tensor_parallel.group import TensorParallelGroup


class GatedDeltaNet(nn.Module):
    def __init__(self, name: str, config: DecoderConfig, group: TensorParallelGroup) -> None:
        raise NotImplementedError
