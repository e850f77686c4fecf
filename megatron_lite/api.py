"""Where each public name is defined."""

from megatron_lite.cli.commands import run_command
from megatron_lite.cli.own_model import read_weights, train, verify
from megatron_lite.data.samples import IGNORED_LABEL, Samples
from megatron_lite.errors import UserError
from megatron_lite.models.blocks import BlockInfo, Cost, MicroBatch, Model
from megatron_lite.tensor_parallel.embedding import VocabParallelEmbedding
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.head import VocabParallelHead
from megatron_lite.tensor_parallel.linear import ColumnParallelLinear, Projection, RowParallelLinear
from megatron_lite.tensor_parallel.norm import RMSNorm
from megatron_lite.tensor_parallel.sharding import LogicalTensor, ShardedModule, Sharding
from megatron_lite.tensor_parallel.splits import head_share
