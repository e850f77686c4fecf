"""Those of Megatron's flags without effect that have a type and are listed by --help. tables.py has the others."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron_lite.config.options import OptionGroup, flag_name, option

_REFUSED = ("moe_expert_capacity_factor", "moe_input_jitter_eps", "moe_router_force_load_balancing")
_NO_PADDING = "Padding is never part of the model here: any vocabulary splits over any TP."
_FROM_TOKENIZER = "The token files depend on the tokenizer's own size alone."
_FILES_ONLY = "The tokenizer's files are read directly, and none of its code is run."
_ONE_STREAM = "All workers share one stream of documents, which keeps its order."


@dataclass(frozen=True, kw_only=True)
class _WithoutEffect(OptionGroup):
    def notices(self) -> list[str]:
        return [
            f"{flag_name(name)} has no effect. {each.help}"
            for name, each in self.options().items()
            if getattr(self, name)
        ]


@dataclass(frozen=True, kw_only=True)
class LegacyConfig(_WithoutEffect):
    """Accepted from old scripts, without effect."""

    optimizer_split_size: int | None = option(None, "The optimizer already works on one flat buffer for each layer.")
    pad_vocab_size_to: int | None = option(None, _NO_PADDING)
    make_vocab_size_divisible_by: int | None = option(None, _NO_PADDING)
    checkpoint_num_layers: int | None = option(None, "Layers are recomputed one at a time.")
    deepspeed_activation_checkpointing: bool = option(False, "Both engines recompute in the same way.")
    expert_tensor_parallel_size: int | None = option(None, "Each expert is whole on its rank. --ep deals them out.")
    moe_grouped_gemm: bool = option(False, "The experts' matmuls are always grouped.")
    moe_permute_fusion: bool = option(False, "--compile turns on the experts' fused kernels.")
    moe_shared_expert_overlap: bool = option(False, "The all-to-all overlaps with the routed experts themselves.")
    moe_token_dispatcher_type: str | None = option(None, "Tokens always travel by all-to-all.")
    moe_router_dtype: str | None = option(None, "The router always computes in fp32.", choices=("fp32",))
    moe_expert_capacity_factor: float | None = option(None, "Refused: dropping tokens would follow the layout.")
    moe_input_jitter_eps: float | None = option(None, "Refused: the router's input gets no noise.")
    moe_router_force_load_balancing: bool = option(False, "Refused: the router always chooses by its scores.")

    @classmethod
    def refusals(cls, values: Mapping[str, Any]) -> list[str]:
        return [f"{flag_name(name)}. {cls.options()[name].help}" for name in _REFUSED if values.get(name)]


@dataclass(frozen=True, kw_only=True)
class LegacyPreprocessConfig(_WithoutEffect):
    """Accepted from old scripts, without effect."""

    vocab_size: int | None = option(None, _FROM_TOKENIZER)
    pad_vocab_size_to: int | None = option(None, _FROM_TOKENIZER)
    make_vocab_size_divisible_by: int | None = option(None, _FROM_TOKENIZER)
    trust_remote_code: bool = option(False, _FILES_ONLY)
    tokenizer_hf_no_use_fast: bool = option(False, _FILES_ONLY)
    partitions: int | None = option(None, _ONE_STREAM)
    keep_sequential_samples: bool = option(False, _ONE_STREAM)
    chunk_size: int | None = option(None, _ONE_STREAM)
    log_interval: int | None = option(None, "Progress is shown by time.")
