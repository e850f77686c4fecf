"""The feed-forward part of a layer with experts."""

from torch import Tensor, nn

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.expert_parallel.experts import ParallelExperts
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.layers.mlp import configured_mlp
from megatron_lite.layers.router import Router
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.linear import Projection, ReplicatedLinear
from megatron_lite.utils.errors import UserError


class MixtureOfExperts(nn.Module):
    """A router, its experts, and perhaps a shared expert, which every token uses and TP splits like any MLP."""

    def __init__(self, name: str, config: DecoderConfig, group: TensorParallelGroup, routes_padding: bool) -> None:
        super().__init__()
        hidden, stds = config.hidden_size, (config.init_method_std, config.output_init_std)
        self.router = Router(f"{name}.gate", config, group, routes_padding)
        self.experts = ParallelExperts(
            f"{name}.experts",
            config.num_experts,
            hidden,
            config.expert_width,
            stds,
            group,
            has_biases=config.mlp_bias,
            swiglu_limit=config.swiglu_limit if config.activation_func == "clamped_swiglu" else None,
        )
        self.shared = self.shared_gate = None
        if width := config.moe_shared_expert_intermediate_size:
            self.shared = configured_mlp(f"{name}.shared_expert", config, width, group)
        if config.moe_shared_expert_gate:
            self.shared_gate = ReplicatedLinear(Projection(f"{name}.shared_expert_gate", hidden, 1, stds[0]), group)

    def forward(self, hidden: Tensor, batch: MicroBatch | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        """Takes and returns [local tokens, hidden], and returns the router's sums."""
        if batch is None:
            raise UserError("A layer with experts must call self.feed_forward(hidden, batch), and return its sums.")
        weights, choices, sums = self.router(hidden, batch)
        output = self.experts(hidden, weights, choices)
        if self.shared is None:
            return output, sums
        shared = self.shared(hidden)
        return output + (shared if self.shared_gate is None else self.shared_gate(hidden).sigmoid() * shared), sums
