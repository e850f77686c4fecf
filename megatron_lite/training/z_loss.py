"""Applies --z-loss-coeff to a model's head from outside, so that it also works in a user's own model."""

from torch import nn

from megatron_lite.layers.objective import LOSS
from megatron_lite.models.model import Model
from megatron_lite.tensor_parallel.head import VocabParallelHead, ZLoss
from megatron_lite.utils.errors import require

Z_LOSS = "z_loss"
NEEDS_THE_HEAD = (
    "--z-loss-coeff works inside the cross-entropy of VocabParallelHead, from which this model's loss does not come. "
    "Drop the flag, and declare the z-loss as a Loss among the terms."
)


def require_z_loss_applies(model: Model, coefficient: float) -> None:
    if not coefficient:
        return
    terms = model.loss_terms()
    require(LOSS not in terms and _heads(model.unsplit()[-1]), NEEDS_THE_HEAD)
    require(
        Z_LOSS not in terms,
        f"--z-loss-coeff adds a term named {Z_LOSS!r}, which the model has already. Drop the flag, or rename it.",
    )


def attach_z_loss(blocks: nn.Module, coefficient: float) -> ZLoss | None:
    """Gives all heads in `blocks` one z-loss, and returns it. With a coefficient of 0 there is none."""
    z_loss = ZLoss(coefficient) if coefficient else None
    for head in _heads(blocks):
        head.z_loss = z_loss
    return z_loss


def _heads(root: nn.Module) -> list[VocabParallelHead]:
    return [module for module in root.modules() if isinstance(module, VocabParallelHead)]
