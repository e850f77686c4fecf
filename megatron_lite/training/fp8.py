"""Chooses the linear layers that multiply in FP8, and gives them their casts."""

from collections.abc import Sequence

from torch import nn

from megatron_lite.config.layout import ComputeConfig
from megatron_lite.kernels.fp8 import E4M3, E5M2, require_fp8_device
from megatron_lite.layers.lora import DOWN, UP
from megatron_lite.models.costs import BlockInfo
from megatron_lite.models.model import Model
from megatron_lite.tensor_parallel.fp8_casts import Fp8Casts, Fp8Recipe, OutputPart
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.linear import ColumnParallelLinear, LocalLinear, RowParallelLinear
from megatron_lite.utils.errors import require

Fp8Capable = ColumnParallelLinear | RowParallelLinear | LocalLinear


def fp8_layers(blocks: Sequence[BlockInfo], compute: ComputeConfig) -> list[int]:
    """Returns the indices of the blocks that have FP8."""
    layers = [index for index, block in enumerate(blocks) if block.is_layer and compute.fp8_format]
    if not compute.first_last_layers_bf16:
        return layers
    return layers[compute.num_layers_at_start_in_bf16 : max(0, len(layers) - compute.num_layers_at_end_in_bf16)]


def fp8_linears(block: nn.Module) -> list[Fp8Capable]:
    """Returns the linear layers of a block that FP8 applies to, which leaves out routers and LoRA's adapters."""
    linears = []
    for module in block.modules():
        if isinstance(module, Fp8Capable) and module.output_dtype is None:
            projection = module.projections[0] if isinstance(module, ColumnParallelLinear) else module.projection
            if not projection.name.endswith((DOWN, UP)):
                linears.append(module)
    return linears


def check_fp8_model(model: Model, compute: ComputeConfig) -> list[str]:
    """Raises `UserError` if --fp8-format would reach nothing. Returns notices on what it does not reach."""
    if not compute.fp8_format:
        return []
    layers, blocks = fp8_layers(model.blocks(), compute), model.unsplit()
    require(
        layers or not compute.first_last_layers_bf16,
        "--first-last-layers-bf16 leaves no layer for --fp8-format. Lower --num-layers-at-start-in-bf16 or "
        "--num-layers-at-end-in-bf16.",
    )
    require(
        any(fp8_linears(blocks[index]) for index in layers),
        "--fp8-format is for the parallel linear layers of blocks with is_layer=True, and this model has none.",
    )
    on_experts = (
        f"The routed experts multiply in {compute.precision}. FP8 is for attention and for dense and shared MLPs."
    )
    return [on_experts] if model.has_experts else []


def use_fp8(block: nn.Module, compute: ComputeConfig, group: TensorParallelGroup) -> None:
    """Switches a layer to FP8. All tensor-parallel ranks call it together."""
    require_fp8_device(group.mesh.device.type)
    dtype = E5M2 if compute.fp8_format == "hybrid" else E4M3
    is_rowwise = compute.fp8_recipe == "rowwise"
    for linear in fp8_linears(block):
        is_trained = any(not linear.main_grads[name].is_frozen for name in linear.weight_names)
        recipe = Fp8Recipe(dtype, is_rowwise, has_fp8_wgrad=is_trained and compute.has_fp8_wgrad)
        if isinstance(linear, ColumnParallelLinear):
            linear.fp8 = Fp8Casts(group, recipe, "output", _output_parts(linear, group))
        else:
            linear.fp8 = Fp8Casts(group, recipe, "input" if isinstance(linear, RowParallelLinear) else None)


def _output_parts(linear: ColumnParallelLinear, group: TensorParallelGroup) -> list[OutputPart]:
    holders = [projection.holders or group.this_rank for projection in linear.projections]
    # A rank that alone has its KV head must still join the sum for those that share theirs.
    of_all_ranks = group.gather_objects([len(ranks) for ranks in holders])
    parts = []
    for number, (projection, ranks) in enumerate(zip(linear.projections, holders, strict=True)):
        own = projection.local_channels(projection.out_features, group)
        is_replicated = any(counts[number] > 1 for counts in of_all_ranks)
        parts.append(
            OutputPart(own.start, own.stop, projection.out_features, is_replicated, len(ranks), ranks.index(group.rank))
        )
    return parts
