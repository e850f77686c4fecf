"""T5's attention: unscaled, over samples of different lengths, with a learned bias for each distance."""

import math
from functools import lru_cache, partial

import torch
from torch import Tensor, nn

from megatron_lite.config.t5 import T5Config
from megatron_lite.distributed.device import to_device
from megatron_lite.kernels.attention import attend
from megatron_lite.kernels.dropout import dropout, hash32
from megatron_lite.layers.dropout import token_keys
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.layers.varlen import VarlenBatch
from megatron_lite.sharding.parameters import LogicalTensor, ShardedModule, Sharding
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.linear import ColumnParallelLinear, Projection, RowParallelLinear, residual_dtype
from megatron_lite.utils.ranges import scaled, split_range

ENCODER, DECODER = "encoder", "decoder"


@lru_cache(maxsize=1024)
def distance_buckets(config: T5Config, side: str, length: int, device: torch.device) -> Tensor:
    """Returns [2 x length - 1]: the bias table's row for each distance from key to query, from 1 - length upwards."""
    distances = torch.arange(1 - length, length)
    count = config.relative_attention_num_buckets
    if side == ENCODER:
        count //= 2  # the upper half is for keys that come after the query
    exact = count // 2
    gaps = distances.abs()
    # Far buckets grow logarithmically. Where their edges fall depends on fp32's rounding of just this expression.
    far = (gaps.clamp(min=exact) / exact).log() / math.log(config.relative_attention_max_distance / exact)
    buckets = torch.where(gaps < exact, gaps, (exact + (far * (count - exact)).long()).clamp(max=count - 1))
    if side == ENCODER:
        buckets = torch.where(distances < 0, buckets + count, buckets)
    return to_device(buckets.numpy(), device)


class PositionBias(ShardedModule):
    """The relative position bias. Every layer of a stack declares the same table, so they share it on any stages."""

    weight: Tensor
    table_of = "positions"

    def __init__(self, side: str, config: T5Config, heads: range, group: TensorParallelGroup) -> None:
        super().__init__()
        self.side = side
        name = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        shape = (config.relative_attention_num_buckets, config.num_attention_heads)
        table = LogicalTensor(name, shape, init_std=config.hidden_size**-0.5)
        self.declare("weight", Sharding((table.slice(1, heads),), group.this_rank, partial=True))

    def forward(self, batch: MicroBatch) -> Tensor:
        """Returns [heads, distances], in fp32 for its gradient's long sums. The decoder's also masks the future."""
        buckets = batch[f"{self.side}_buckets"]
        bias = self.weight.float().t()[:, buckets]
        if self.side == ENCODER:
            return bias
        return bias.masked_fill(torch.arange(len(buckets), device=bias.device) < len(buckets) // 2, -torch.inf)


class _Attention(nn.Module):
    def __init__(self, name: str, config: T5Config, site: int, group: TensorParallelGroup) -> None:
        super().__init__()
        self.head_size, self.dropout, self.site = config.head_size, config.attention_dropout, site
        self.heads = split_range(config.num_attention_heads, group.size, group.rank)
        hidden, width, rows = config.hidden_size, config.attention_width, scaled(self.heads, config.head_size)
        project = partial(Projection, in_features=hidden, out_features=width, init_std=hidden**-0.5, share=rows)
        # The scores are not divided by the root of the head size, so the queries start that much smaller.
        query = project(f"{name}.q", init_std=(hidden * config.head_size) ** -0.5)
        self.projections = [query, project(f"{name}.k"), project(f"{name}.v")]
        self.output = RowParallelLinear(Projection(f"{name}.o", width, hidden, width**-0.5, share=rows), group)

    def by_head(self, projected: list[Tensor]) -> list[Tensor]:
        return [rows.unflatten(1, (-1, self.head_size)) for rows in projected]

    def core_attention(
        self, heads: list[Tensor], bias: Tensor | None, batch: MicroBatch, side: str, key_side: str
    ) -> Tensor:
        """Returns the attention output.

        It and the queries, keys and values in `heads` are [tokens, heads, head size].
        """
        rate = 0.0 if batch.dropout_keys is None else self.dropout
        sequences = batch.sequences[side], batch.sequences[key_side]
        if not goes_by_sample(heads[0]):
            return attend_padded(heads, bias, *sequences, rate)
        offsets = hash32(torch.arange(self.heads.start, self.heads.stop))[:, None]
        row_keys = token_keys(batch, side, self.site) + offsets if rate else None
        return attend_each(heads, bias, *sequences, rate, row_keys)

    def project_out(self, attn_out: Tensor) -> Tensor:
        return self.output(attn_out.reshape(attn_out.shape[0], -1).to(residual_dtype(attn_out.dtype)))


class SelfAttention(_Attention):
    def __init__(self, name: str, side: str, config: T5Config, site: int, group: TensorParallelGroup) -> None:
        super().__init__(name, config, site, group)
        self.side = side
        self.qkv = ColumnParallelLinear(self.projections, group)
        self.position_bias = PositionBias(side, config, self.heads, group)

    def forward(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        heads = self.by_head(self.qkv(hidden, batch.sequences[self.side].tokens))
        bias = self.position_bias(batch)
        if batch.cache is None or self.side == ENCODER:
            return self.project_out(self.core_attention(heads, bias, batch, self.side, self.side))
        query, key, value = (each[:, None] for each in heads)
        past = bias[None, :, None, batch.cache.generated :].flip(3).to(query.dtype)
        return self.project_out(attend(query, *batch.cache.extend(self, key, value), past, 0.0, scale=1.0))


class CrossAttention(_Attention):
    def __init__(self, name: str, config: T5Config, site: int, group: TensorParallelGroup) -> None:
        super().__init__(name, config, site, group)
        self.query = ColumnParallelLinear(self.projections[:1], group)
        self.key_value = ColumnParallelLinear(self.projections[1:], group)

    def forward(self, hidden: Tensor, batch: MicroBatch, memory: Tensor | None) -> Tensor:
        """Attends to `memory`, the encoder's output. Generation passes it only for the first token, and caches it."""
        heads = self.by_head(self.query(hidden, batch.sequences[DECODER].tokens))
        cache = batch.cache
        if memory is not None:
            source = batch.sequences[ENCODER]
            heads += self.by_head(self.key_value(memory.to(hidden.dtype), source.tokens))
            if cache is None:
                return self.project_out(self.core_attention(heads, None, batch, DECODER, ENCODER))
            cache.of_source[self] = torch.stack([source.padded(each) for each in heads[1:]])
        assert cache is not None
        key, value = cache.of_source[self]
        mask = batch["source_mask"][:, None, None]
        return self.project_out(attend(heads[0][:, None], key, value, mask, 0.0, scale=1.0))


def goes_by_sample(query: Tensor) -> bool:
    """Returns whether to attend one sample at a time.

    The CPU's fused kernel has neither dropout nor a bias's gradient. Compiled code cannot loop over lengths.
    """
    return query.is_cpu and not torch.compiler.is_compiling()


def attend_padded(
    heads: list[Tensor], bias: Tensor | None, queries: VarlenBatch, keys: VarlenBatch, rate: float
) -> Tensor:
    """Attends over the whole micro-batch, padded, in one fused kernel."""
    query, key, value = queries.padded(heads[0]), keys.padded(heads[1]), keys.padded(heads[2])
    mask = None if bias is None else _for_all_pairs(bias, key.shape[1])[None].to(query.dtype)
    if keys.is_ragged:
        is_real = keys.is_real[:, None, None]
        mask = is_real if mask is None else mask.masked_fill(~is_real, -torch.inf)
    return queries.unpadded(attend(query, key, value, mask, rate, scale=1.0))


def _for_all_pairs(bias: Tensor, length: int) -> Tensor:
    """Expands [heads, distances] to [heads, queries, keys]. Unlike a gather's, its gradient is a plain sum."""
    if length == 1:
        return bias[:, None]
    # Repeats of a row, cut into rows one shorter, each start one place further back.
    repeated = bias.flip(1).repeat(1, length)[:, length - 1 : length - 1 + length * (2 * length - 2)]
    return repeated.unflatten(1, (length, -1))[:, :, :length]


def attend_each(
    heads: list[Tensor],
    bias: Tensor | None,
    queries: VarlenBatch,
    keys: VarlenBatch,
    rate: float,
    row_keys: Tensor | None,
) -> Tensor:
    """Attends one sample at a time, without padding. `row_keys` is [heads, tokens], for dropout."""
    query, key, value = (each.float().transpose(0, 1) for each in heads)
    outputs, done = [], 0
    samples = zip(
        query.split(queries.lengths, 1), key.split(keys.lengths, 1), value.split(keys.lengths, 1), strict=True
    )
    for sample_query, sample_key, sample_value in samples:
        height, width = sample_query.shape[1], sample_key.shape[1]
        if bias is None:
            scores = sample_query @ sample_key.mT
        else:
            # With the keys in reverse, each query's biases are a window on the distances, and need no copy.
            sample_value = sample_value.flip(1)
            middle = bias.shape[1] // 2
            windows = bias[:, middle - width + 1 : middle + width].contiguous().unfold(1, width, 1)
            scores = torch.baddbmm(windows, sample_query, sample_key.flip(1).mT)
        weights = scores.softmax(2)
        if row_keys is not None:
            weights = dropout(weights.flatten(0, 1), rate, row_keys[:, done : done + height].flatten()).view_as(scores)
        outputs.append((weights @ sample_value).transpose(0, 1))
        done += height
    return torch.cat(outputs).to(heads[0].dtype)
