"""Gives a stored model the experts or the router's bias that it lacks, without changing what it computes."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.checkpoint.stored_tensors import StoredTensor, StoredTensors
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.experts import ExpertOptions
from megatron_lite.models.registry import family_named
from megatron_lite.sharding.initialization import RandomWeights
from megatron_lite.sharding.parameters import WEIGHT, LogicalTensor, Slice
from megatron_lite.utils.errors import require

_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(\w+\.(?:weight|bias))")


@dataclass(frozen=True)
class _UpcycledTensors(StoredTensors):
    """Each run of `granularity` experts holds one copy of the MLP, and has one row of the router for all."""

    source: StoredTensors
    wanted: Mapping[str, LogicalTensor]
    granularity: int
    random: RandomWeights

    def read_into(self, out: Tensor, part: Slice) -> None:
        name = part.tensor.name
        if name in self.source.tensors:
            return self.source.read_into(out, part)
        if match := _EXPERT.fullmatch(name):
            return self._read_expert(out, part, f"{match[1]}.{match[3]}", int(match[2]))
        if name.endswith("shared_expert.down_proj.weight"):  # so the new shared expert adds nothing at first
            out.zero_()
            return None
        tensor = self.wanted[name]
        self.random.read_into(whole := torch.empty(tensor.shape), tensor.whole())
        if name.endswith(".gate.weight"):
            whole = whole[:: self.granularity].repeat_interleave(self.granularity, dim=0)
        out.copy_(whole[part.box.within(tensor.whole().box)])
        return None

    def _read_expert(self, out: Tensor, part: Slice, dense_name: str, expert: int) -> None:
        is_down = dense_name.endswith(".down_proj.weight")
        starts = list(part.box.starts)
        if not dense_name.endswith(".down_proj.bias"):  # each expert has all of that, as their weights add up to 1
            channel_dim = 1 if is_down else 0
            starts[channel_dim] += expert % self.granularity * part.tensor.shape[channel_dim]
        spans = (range(start, start + size) for start, size in zip(starts, part.box.shape, strict=True))
        values = self.source.read(dense_name, *spans)
        # The experts of a copy each get only a part of its routing weight.
        out.copy_(values * self.granularity if is_down else values)


def upcycled(stored: StoredModel, options: Mapping[str, Any], granularity: int, random: RandomWeights) -> StoredModel:
    """Returns a dense model's weights as a mixture of experts with those options, and a random router."""
    dense = family_named(stored.record.family).stored_config(stored.record.config)
    require(isinstance(dense, DecoderConfig), f"{stored.folder} holds a {stored.record.family}, which has no experts.")
    width, rest = divmod(dense.ffn_hidden_size, granularity)
    given = {name: options[name] for name in ExpertOptions.options() if name in options}
    config = DecoderConfig.from_values(asdict(dense) | {"moe_ffn_hidden_size": width} | given)
    require(
        not rest and config.expert_width == width,
        f"Experts of width {config.expert_width} are not the MLP of width {dense.ffn_hidden_size} in {granularity} "
        "equal parts. See --moe-upcycling-granularity, and leave out --moe-ffn-hidden-size.",
    )
    require(
        config.num_experts % granularity == config.moe_router_topk % granularity == 0,
        f"--moe-upcycling-granularity {granularity} must divide --num-experts and --moe-router-topk.",
    )
    weights = _with_new_tensors(stored, config, granularity, random)
    record = replace(stored.record, config=asdict(config), adapter=None)
    return replace(stored, record=record, tensors={WEIGHT: weights}, state=None, base=None, merged=None)


def with_router_bias(stored: StoredModel) -> StoredModel:
    """Returns a mixture of experts with a bias of zero in its routers. A run can go on from it."""
    require(stored.base is None, f"{stored.folder} holds LoRA adapters, whose routers cannot be given a bias.")
    record = replace(stored.record, config={**stored.record.config, "moe_router_enable_expert_bias": True})
    weights = _with_new_tensors(
        stored, DecoderConfig.from_stored(record.config), granularity=1, random=RandomWeights(0)
    )
    return replace(stored, record=record, tensors={**stored.tensors, WEIGHT: weights})


def _with_new_tensors(
    stored: StoredModel, config: DecoderConfig, granularity: int, random: RandomWeights
) -> StoredTensors:
    if not stored.weights.tensors:  # a dry run needs none
        return stored.weights
    family = family_named(stored.record.family)
    stored.weights.require_match(family.stored_model(stored.record.config).logical_tensors())
    wanted = family.model(config, 1).logical_tensors()
    shapes = {name: StoredTensor(tensor.shape, ()) for name, tensor in wanted.items()}
    return _UpcycledTensors(stored.folder, shapes, stored.weights, wanted, granularity, random)
