"""Gated DeltaNet, the linear attention of Qwen3-Next: a short causal convolution, then the gated delta rule."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.context_parallel.recurrence import DeltaRule
from megatron_lite.distributed.device import to_device
from megatron_lite.kernels.gated_delta_rule import DeltaInputs, delta_rule_forward, delta_rule_step
from megatron_lite.layers.kv_cache import KVCache
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.layers.mlp import ACTIVATIONS
from megatron_lite.layers.norm import RMSNorm
from megatron_lite.sharding.parameters import LogicalTensor, ShardedModule, Sharding
from megatron_lite.tensor_parallel.all_reduce import AllReduce
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.linear import ColumnParallelLinear, Projection, RowParallelLinear
from megatron_lite.utils.ranges import scaled, split_heads

# Means and deviations as in Mamba-2, whose A is uniform from 1 to 16, and whose step is log-uniform from 0.001 to 0.1.
_INITIAL = {"A_log": (1.96, 0.67), "dt_bias": (-4.6, 1.33)}
_L2_EPSILON = 1e-6


class GatedDeltaNet(ShardedModule):
    """Each rank computes its own value heads, and holds the query and key heads that serve them."""

    query_conv: Tensor  # [channels, 1, tokens seen], with the current token last
    key_conv: Tensor
    value_conv: Tensor
    A_log: Tensor  # for each head, a token's decay is exp(-exp(A_log) softplus(a + dt_bias))
    dt_bias: Tensor

    def __init__(self, name: str, config: DecoderConfig, group: TensorParallelGroup) -> None:
        super().__init__()
        self.key_size, self.value_size = config.linear_key_head_dim, config.linear_value_head_dim
        hidden, key_width, value_width = config.hidden_size, config.linear_key_width, config.linear_value_width
        count, taps = config.linear_num_value_heads, config.linear_conv_kernel_dim
        split = split_heads(count, config.linear_num_key_heads, group.size, group.rank)
        heads = split.query_heads  # values outnumber keys here, as queries do in attention
        key_rows, value_rows = scaled(split.kv_heads, self.key_size), scaled(heads, self.value_size)
        project = partial(Projection, in_features=hidden, init_std=config.init_method_std)
        like_keys = partial(project, out_features=key_width, share=key_rows, holders=split.kv_holders)
        projections = [
            *(like_keys(f"{name}.in_proj_{part}") for part in "qk"),
            *(project(f"{name}.in_proj_{part}", out_features=value_width, share=value_rows) for part in "vz"),
            *(project(f"{name}.in_proj_{part}", out_features=count, share=heads) for part in "ba"),
        ]
        self.input = ColumnParallelLinear(projections, group)
        for part, each in zip(("query", "key", "value"), projections[:3], strict=True):
            shape, rows = (each.out_features, 1, taps), each.local_channels(each.out_features, group)
            weight = LogicalTensor(f"{name}.conv1d_{part[0]}.weight", shape, init_std=(3 * taps) ** -0.5)  # as Conv1d's
            self.declare(f"{part}_conv", Sharding((weight.slice(0, rows),), each.holders or group.this_rank, True))
        for part, (mean, std) in _INITIAL.items():
            vector = LogicalTensor(f"{name}.{part}", (count,), mean, std)
            self.declare(part, Sharding((vector.slice(0, heads),), group.this_rank, partial=True))
        self.activation = ACTIVATIONS.get(config.activation_func, F.silu)  # clamped_swiglu is for experts alone
        self.rule, self.sum_over_ring = DeltaRule(group.mesh.cp), AllReduce([group.mesh.cp])
        self.norm = RMSNorm(f"{name}.norm", self.value_size, config.norm_epsilon, group, per_head=True)
        output = Projection(f"{name}.out_proj", value_width, hidden, config.output_init_std, share=value_rows)
        self.output = RowParallelLinear(output, group)
        self.history = taps - 1  # the earlier tokens that the convolution sees

    def forward(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        """Takes and returns [local tokens, hidden]."""
        samples, length = batch["tokens"].shape
        *qkv, gate, beta, step = self.input(hidden, samples * length)
        log_decay = -self.A_log.float().exp() * F.softplus(step.float() + self.dt_bias.float())
        rows = samples if batch.cache is not None else samples * len(self.rule.own_chunks)
        parts = [each.unflatten(0, (rows, -1)) for each in (torch.cat(qkv, dim=1), log_decay, beta.float().sigmoid())]
        out = self._over_samples(batch, *parts) if batch.cache is None else self._generating(batch.cache, *parts)
        return self.output(self.norm(out).view(gate.shape) * F.silu(gate))

    def _over_samples(self, batch: MicroBatch, qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """Takes [batch x this rank's chunks, tokens of a chunk, channels or heads]."""
        positions = None
        if "documents" in batch.tensors:
            positions = self.rule.document_positions(batch["documents"], batch["tokens"].view(qkv.shape[:2]))[..., None]
            log_decay = log_decay.masked_fill(positions == 0, -torch.inf)
        if self.sum_over_ring.is_needed and self.history:
            earlier = self.rule.own(self.sum_over_ring(self.rule.edge_terms(qkv, self.history)))
            qkv = torch.cat([earlier, qkv], dim=1)
        else:
            qkv = F.pad(qkv, (0, 0, self.history, 0))
        return self.rule(DeltaInputs(*self._heads(qkv, positions), log_decay, beta))

    def _generating(self, cache: KVCache, qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """Takes the prompts, which are padded on the right, or one new token for each row."""
        if cache.generated:
            earlier, state = cache.states[self]
            qkv = torch.cat([earlier, qkv], dim=1)
            out, state = delta_rule_step(DeltaInputs(*self._heads(qkv), log_decay, beta), state)
            cache.states[self] = qkv[:, 1:], state
            return out
        lengths = to_device(cache.prompt_lengths, qkv.device)[:, None, None]
        is_padding = torch.arange(qkv.shape[1], device=qkv.device)[:, None] >= lengths
        qkv = F.pad(qkv, (0, 0, self.history, 0))
        inputs = DeltaInputs(*self._heads(qkv), log_decay.masked_fill(is_padding, 0), beta.masked_fill(is_padding, 0))
        out, states = delta_rule_forward(inputs, inputs.zero_state())
        last_tokens = lengths + torch.arange(self.history, device=qkv.device)[:, None]
        cache.states[self] = qkv.take_along_dim(last_tokens, dim=1), states[-1].clone()
        return out

    def _heads(self, qkv: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Convolves [batch, history + tokens, channels] into queries, keys and values, within each token's document."""
        weights = (self.query_conv, self.key_conv, self.value_conv)
        taps, tokens = torch.cat(weights)[:, 0].float(), qkv.shape[1] - self.history
        total = qkv[:, self.history :] * taps[:, -1]
        for tap in range(self.history):
            term = qkv[:, tap : tap + tokens] * taps[:, tap]
            total = total + (term if positions is None else term.masked_fill(positions < self.history - tap, 0))
        query, key, value = self.activation(total.to(qkv.dtype)).split([len(each) for each in weights], dim=2)
        return self._unit(query) * self.key_size**-0.5, self._unit(key), value.unflatten(2, (-1, self.value_size))

    def _unit(self, channels: Tensor) -> Tensor:
        """Cuts the channels into heads of length 1. RMSNorm has a fused kernel, and differs only by a factor."""
        size = self.key_size
        return F.rms_norm(channels.unflatten(2, (-1, size)), (size,), eps=_L2_EPSILON / size) * size**-0.5
