"""The options of a mixture of experts, under Megatron's names."""

import ast
from dataclasses import dataclass
from typing import Any

from megatron_lite.config.options import OptionGroup, UnusedFlagRule, option
from megatron_lite.utils.errors import UserError, require

# Those that decide which tensors there are.
EXPERT_SHAPE_OPTIONS = (
    *("num_experts", "moe_ffn_hidden_size", "moe_layer_freq"),
    *("moe_shared_expert_intermediate_size", "moe_shared_expert_gate", "moe_router_enable_expert_bias"),
    "moe_router_linear_bias",
)
# Those that act on training, and not on what given weights compute.
BALANCING_OPTIONS = (
    *("moe_router_load_balancing_type", "moe_aux_loss_coeff"),
    *("moe_z_loss_coeff", "moe_router_bias_update_rate"),
)
SWIGLU_ALPHA = 1.702  # in clamped_swiglu, the factor on the gate inside the sigmoid
_MOST_LAYERS = 100_000


@dataclass(frozen=True, kw_only=True)
class ExpertOptions(OptionGroup):
    num_experts: int = option(0, "The number of routed experts in a layer. 0 makes a dense model.", at_least=0)
    moe_ffn_hidden_size: int | None = option(
        None, "The width of a routed expert. Default: --ffn-hidden-size.", at_least=1
    )
    moe_layer_freq: str = option(
        "1",
        "Which layers have experts: N for every Nth from the first, or a list with 0 or 1 for each, as in "
        "'[0]*3+[1]*58'.",
    )
    moe_shared_expert_intermediate_size: int = option(
        0, "The width of the shared expert, which every token uses. 0 leaves it out.", at_least=0
    )
    moe_shared_expert_gate: bool = option(False, "Multiply the shared expert by a learned sigmoid gate.")
    swiglu_limit: float = option(7.0, "The value at which --activation-func clamped_swiglu clamps its inputs.", above=0)
    moe_router_linear_bias: bool = option(False, "Add a trained bias to the router's logits.")
    moe_router_topk: int = option(2, "The number of experts that each token chooses.", at_least=1)
    moe_router_score_function: str = option(
        "softmax", "The function that turns the router's logits into scores.", choices=("softmax", "sigmoid")
    )
    moe_router_pre_softmax: bool = option(
        False, "Take the softmax over all experts before choosing the top k, and not over the chosen ones."
    )
    moe_router_norm_topk_prob: bool | None = option(
        None, "Divide the chosen sigmoid scores by their sum. Default: on, unless only one expert is chosen."
    )
    moe_router_topk_scaling_factor: float = option(1.0, "Multiply the chosen experts' weights by this.", above=0)
    moe_router_num_groups: int | None = option(None, "Divide the experts into this many groups.", at_least=1)
    moe_router_group_topk: int | None = option(
        None, "The number of groups that a token may choose its experts from.", at_least=1
    )
    moe_router_group_scores: int | None = option(
        None, "Rank a group by the sum of this many of its best scores. Default: top k / group top k.", at_least=1
    )
    moe_router_load_balancing_type: str = option(
        "global_aux_loss",
        "What the balancing loss evens out: each sample, or the global batch. aux_loss is taken as seq_aux_loss.",
        choices=("seq_aux_loss", "global_aux_loss", "aux_loss", "none"),
    )
    moe_aux_loss_coeff: float = option(0.01, "The weight of each layer's balancing loss. 0 turns it off.", at_least=0)
    moe_z_loss_coeff: float = option(0.0, "The weight of each router's z-loss.", at_least=0)
    moe_router_enable_expert_bias: bool = option(
        False, "Balance the load by a bias on the scores that choose the experts."
    )
    moe_router_bias_update_rate: float = option(
        1e-3, "How far each step moves the bias of --moe-router-enable-expert-bias. 0 keeps it as it is.", at_least=0
    )

    @property
    def renormalizes(self) -> bool:
        """Whether the chosen experts' weights are divided by their sum. The default for sigmoid is Megatron's."""
        if self.moe_router_score_function == "softmax":
            return not self.moe_router_pre_softmax
        return self.moe_router_topk > 1 if self.moe_router_norm_topk_prob is None else self.moe_router_norm_topk_prob

    @property
    def limits_groups(self) -> bool:
        """Whether a token may choose from only some of the groups."""
        return self.moe_router_group_topk != self.moe_router_num_groups

    @property
    def group_scores(self) -> int:
        """How many of a group's best scores add up to its own."""
        return self.moe_router_group_scores or max(1, self.moe_router_topk // (self.moe_router_group_topk or 1))

    @property
    def aux_loss_type(self) -> str | None:
        chosen = self.moe_router_load_balancing_type
        if chosen == "none" or not self.moe_aux_loss_coeff:
            return None
        return "seq_aux_loss" if chosen == "aux_loss" else chosen

    def routing(self) -> tuple[object, ...]:
        """Returns what decides which experts a token takes, and their weights."""
        scores = self.moe_router_score_function, self.renormalizes, self.moe_router_topk_scaling_factor
        groups = self.moe_router_num_groups, self.moe_router_group_topk, self.group_scores
        return self.moe_router_topk, *scores, groups if self.limits_groups else None

    def check_routing(self) -> None:
        experts, top_k = self.num_experts, self.moe_router_topk
        groups, open_groups = self.moe_router_num_groups, self.moe_router_group_topk
        require(top_k <= experts, f"--moe-router-topk {top_k} is more than --num-experts {experts}.")
        require(
            self.moe_shared_expert_intermediate_size or not self.moe_shared_expert_gate,
            "--moe-shared-expert-gate needs --moe-shared-expert-intermediate-size.",
        )
        require(bool(groups) == bool(open_groups), "Give --moe-router-num-groups and --moe-router-group-topk together.")
        if groups and open_groups:
            require(experts % groups == 0, f"--moe-router-num-groups {groups} does not divide {experts} experts.")
            require(
                open_groups <= groups and top_k <= open_groups * experts // groups,
                f"--moe-router-group-topk {open_groups} must be at most the {groups} groups, and leave a token "
                f"{top_k} experts to choose.",
            )
            require(
                self.group_scores <= experts // groups,
                f"A group has {experts // groups} experts, too few to rank it by its {self.group_scores} best scores.",
            )

    def unused_flag_rules(self) -> list[UnusedFlagRule]:
        if not self.num_experts:
            return [UnusedFlagRule(True, set(ExpertOptions.options()) - {"num_experts"}, "without --num-experts")]
        balancing, is_sigmoid = self.moe_router_load_balancing_type, self.moe_router_score_function == "sigmoid"
        is_rate_unused = self.moe_router_bias_update_rate and not self.moe_router_enable_expert_bias
        return [
            UnusedFlagRule(is_sigmoid, ["moe_router_pre_softmax"], "with sigmoid scores"),
            UnusedFlagRule(not is_sigmoid, ["moe_router_norm_topk_prob"], "with softmax. See --moe-router-pre-softmax"),
            UnusedFlagRule(not self.limits_groups, ["moe_router_group_scores"], "while all groups are open to a token"),
            UnusedFlagRule(
                balancing == "none" and self.moe_aux_loss_coeff, ["moe_aux_loss_coeff"], "with the type none"
            ),
            UnusedFlagRule(
                balancing != "none" and not self.moe_aux_loss_coeff,
                ["moe_router_load_balancing_type"],
                "while --moe-aux-loss-coeff is 0",
            ),
            UnusedFlagRule(is_rate_unused, ["moe_router_bias_update_rate"], "without --moe-router-enable-expert-bias"),
        ]


def expert_layers(frequency: str, layers: int) -> tuple[int, ...]:
    """Returns the layers that --moe-layer-freq gives experts."""
    try:
        pattern = _evaluated(ast.parse(frequency.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        pattern = None
    if isinstance(pattern, int) and pattern > 0:
        return tuple(range(0, layers, pattern))
    if not isinstance(pattern, list) or not all(each in (0, 1) for each in pattern):
        raise UserError(f"--moe-layer-freq is {frequency}, but must be a number above 0, or a list like [0]*1+[1]*3.")
    require(len(pattern) == layers, f"--moe-layer-freq lists {len(pattern)} layers, but the model has {layers}.")
    return tuple(index for index, has_experts in enumerate(pattern) if has_experts)


def layer_freq(has_experts: list[bool]) -> str:
    """Returns the --moe-layer-freq that gives those layers experts."""
    return "1" if all(has_experts) else f"[{','.join(str(int(each)) for each in has_experts)}]"


def _evaluated(node: ast.expr) -> Any:
    """Evaluates the lists, sums and repeats of a Python expression, as Megatron's flags have, and runs no code."""
    if not isinstance(node, ast.BinOp):
        return ast.literal_eval(node)
    left, right = _evaluated(node.left), _evaluated(node.right)
    if isinstance(node.op, ast.Add):
        return left + right
    sizes = [each if isinstance(each, int) else len(each) for each in (left, right)]
    if isinstance(node.op, ast.Mult) and sizes[0] * sizes[1] <= _MOST_LAYERS:
        return left * right
    raise ValueError(node)
