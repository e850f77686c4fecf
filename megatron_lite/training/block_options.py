"""Recomputation and compilation, applied to a block from outside so that model code knows of neither."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_lite.config.layout import ComputeConfig
from megatron_lite.models.blocks import MicroBatch
from megatron_lite.pipeline.partition import Partition
from megatron_lite.pipeline.stage import Activations, Block
from megatron_lite.tensor_parallel.head import VocabParallelHead


def prepare_block(module: nn.Module, index: int, partition: Partition, compute: ComputeConfig) -> Block:
    if not partition.blocks[index].is_layer:
        for head in module.modules():
            if compute.compile and isinstance(head, VocabParallelHead):
                head.compile_kernels()
        return module
    run = _recomputed if compute.checkpoint_activations else _plain
    # The module is an argument, so all layers of one kind share one graph.
    return partial(torch.compile(run, fullgraph=True) if compute.compile else run, module)


def _plain(module: nn.Module, batch: MicroBatch, *activations: Tensor) -> Activations:
    return module(batch, *activations)


def _recomputed(module: nn.Module, batch: MicroBatch, *activations: Tensor) -> Activations:
    draws = batch.dropout_keys is not None
    return checkpoint(module, batch, *activations, use_reentrant=False, preserve_rng_state=draws)
