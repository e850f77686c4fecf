"""DeepSeek's multi-head latent attention."""

from torch import nn

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.tensor_parallel.group import TensorParallelGroup


class LatentAttention(nn.Module):
    def __init__(self, name: str, config: DecoderConfig, index: int, group: TensorParallelGroup) -> None:
        raise NotImplementedError
