"""The options of DeepSeek's multi-head latent attention, under Megatron's names."""

from dataclasses import dataclass

from megatron_lite.config.options import OptionGroup, UnusedFlagRule, option

LATENT_SHAPE_OPTIONS = ("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")


@dataclass(frozen=True, kw_only=True)
class LatentAttentionOptions(OptionGroup):
    multi_latent_attention: bool = option(
        False,
        "Use DeepSeek's latent attention, which computes keys and values from one low-rank vector for each token.",
    )
    q_lora_rank: int | None = option(
        None, "In latent attention, compute queries from a low-rank vector of this width too.", at_least=1
    )
    kv_lora_rank: int = option(32, "The width of latent attention's low-rank vector for keys and values.", at_least=1)
    qk_head_dim: int = option(128, "The width of the part of a latent query or key that is not rotated.", at_least=1)
    qk_pos_emb_head_dim: int = option(
        64,
        "The width of the part of a latent query or key that is rotated. All heads share this part of the key.",
        at_least=2,
    )
    v_head_dim: int = option(128, "The width of a value in latent attention.", at_least=1)
    latent_norm_epsilon: float = option(
        1e-6, "The epsilon of the norms on the low-rank vectors. DeepSeek's files have no key for it.", above=0
    )

    def unused_flag_rules(self) -> list[UnusedFlagRule]:
        options = set(LatentAttentionOptions.options()) - {"multi_latent_attention"}
        return [UnusedFlagRule(not self.multi_latent_attention, options, "without --multi-latent-attention")]
