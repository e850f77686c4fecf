"""The optimizer and its learning-rate schedule."""

from dataclasses import dataclass

from megatron_lite.config.options import Settings, option
from megatron_lite.errors import require


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Settings):
    """Optimizer (AdamW)."""

    weight_decay: float = option(0.01, "Decoupled decay of every parameter but norms and biases.", at_least=0)
    adam_beta1: float = option(0.9, "Decay of the gradient's running mean.", at_least=0, below=1)
    adam_beta2: float = option(0.999, "Decay of the squared gradient's running mean.", at_least=0, below=1)
    adam_eps: float = option(1e-8, "Added to the denominator of the update.", above=0)
    clip_grad: float = option(1.0, "Largest norm of the whole gradient. 0 turns clipping off.", at_least=0)


@dataclass(frozen=True, kw_only=True)
class LearningRateConfig(Settings):
    """Learning rate."""

    lr: float = option(3e-4, "The peak rate.", at_least=0)
    min_lr: float = option(0.0, "The rate at the end of the decay.", at_least=0)
    lr_decay_style: str = option(
        "linear", "The shape of the decay.", choices=("constant", "linear", "cosine", "inverse-square-root", "WSD")
    )
    lr_warmup_iters: int | None = option(None, "Steps over which the rate rises from 0. Default: none.", at_least=0)
    lr_warmup_samples: int | None = option(None, "The warm-up in samples.", at_least=0)
    lr_warmup_fraction: float | None = option(None, "The warm-up as a share of the decay.", at_least=0, below=1)
    lr_decay_iters: int | None = option(
        None, "The step at which the decay ends, warm-up included. Default: the last.", at_least=1
    )
    lr_decay_samples: int | None = option(None, "The end of the decay in samples.", at_least=1)
    lr_wsd_decay_iters: int | None = option(None, "WSD holds the peak, then decays over this many steps.", at_least=1)
    lr_wsd_decay_samples: int | None = option(None, "WSD's decay in samples.", at_least=1)

    def check(self) -> None:
        require(self.min_lr <= self.lr, f"--min-lr {self.min_lr} is above --lr {self.lr}.")
        self.at_most_one("lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction")
        self.at_most_one("lr_decay_iters", "lr_decay_samples")
        self.at_most_one("lr_wsd_decay_iters", "lr_wsd_decay_samples")
        require(
            (self.lr_decay_style == "WSD") == bool(self.lr_wsd_decay_iters or self.lr_wsd_decay_samples),
            "--lr-decay-style WSD and --lr-wsd-decay-iters (or --lr-wsd-decay-samples) need each other.",
        )
