"""Where each public name is defined."""

from megatron_lite.api.functions import TrainResult, read_weights, train, verify
from megatron_lite.cli.commands import run_command
from megatron_lite.data.samples import IGNORED_LABEL, Samples
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.layers.mlp import MLP
from megatron_lite.layers.norm import RMSNorm
from megatron_lite.layers.objective import HeadOutputs, Loss, Metric, Objective
from megatron_lite.layers.transformer import TransformerLayer
from megatron_lite.models.costs import BlockInfo, Cost
from megatron_lite.models.decoder import Decoder
from megatron_lite.models.family import Family
from megatron_lite.models.model import Model
from megatron_lite.models.registry import register_family
from megatron_lite.optim.optimizer import Optimizer, ParamGroup
from megatron_lite.optim.registry import register_optimizer
from megatron_lite.sharding.parameters import LogicalTensor, ShardedModule, Sharding
from megatron_lite.tensor_parallel.embedding import VocabParallelEmbedding
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.head import VocabParallelHead
from megatron_lite.tensor_parallel.linear import ColumnParallelLinear, Projection, RowParallelLinear
from megatron_lite.training.callbacks.callback import Callback, Row
from megatron_lite.training.trainer import Trainer
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.ranges import split_heads

head_share = split_heads  # its name in release 0.1.0
