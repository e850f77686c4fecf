"""The optimizer and its learning-rate schedule."""

import math
from dataclasses import dataclass

from megatron_lite.config.options import OptionGroup, flag_name, option
from megatron_lite.utils.errors import require

DEEPSPEED_STYLES = ("WarmupLR", "WarmupDecayLR")


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(OptionGroup):
    """Optimizer."""

    optimizer: str = option(
        "adam",
        "adam (AdamW), muon (Muon for the layers' matrices, AdamW for the rest), adam8bit (bitsandbytes' AdamW with "
        "8-bit moments), sgd, or one that you registered.",
    )
    weight_decay: float = option(
        0.01, "The decoupled weight decay of every parameter but norms and biases.", at_least=0
    )
    adam_beta1: float = option(0.9, "The decay of Adam's running mean of the gradient.", at_least=0, below=1)
    adam_beta2: float = option(0.999, "The decay of Adam's running mean of the squared gradient.", at_least=0, below=1)
    adam_eps: float = option(1e-8, "The epsilon in the denominator of Adam's update.", above=0)
    clip_grad: float = option(1.0, "Clip the whole gradient to this norm. 0 turns clipping off.", at_least=0)
    z_loss_coeff: float = option(
        0.0, "The weight of the z-loss: the mean of logsumexp(logits)^2 over the labelled tokens.", at_least=0
    )
    sgd_momentum: float = option(0.9, "The momentum of --optimizer sgd.", at_least=0, below=1)
    muon_momentum: float = option(0.95, "The momentum of --optimizer muon.", at_least=0, below=1)
    muon_use_nesterov: bool = option(True, "Use Nesterov's momentum in Muon.", aliases=("muon_nesterov",))
    muon_num_ns_steps: int = option(
        5, "The number of Newton-Schulz iterations that orthogonalise Muon's update.", at_least=1
    )
    muon_scale_mode: str = option(
        "spectral",
        "Scale Muon's update by the square root of max(rows, columns) for spectral, of rows / columns for "
        "unit_rms_norm, or of max(1, rows / columns) for shape_scaling.",
        choices=("spectral", "unit_rms_norm", "shape_scaling"),
    )
    muon_extra_scale_factor: float = option(
        0.2, "Also multiply Muon's update by this. The default makes it as large as AdamW's.", above=0
    )
    muon_exclude: tuple[str, ...] = option(
        (), "Train the matrices whose names match these patterns with AdamW instead of Muon."
    )
    lr_mult: tuple[str, ...] = option(
        (),
        "Entries of PATTERN=FACTOR, which multiply the learning rate of the tensors whose names match. The last match "
        "counts.",
    )
    weight_decay_mult: tuple[str, ...] = option(
        (),
        "Entries of PATTERN=FACTOR, which decay the tensors that match, norms and biases too, by FACTOR x "
        "--weight-decay.",
    )
    freeze: tuple[str, ...] = option(
        (), "Do not train the tensors whose names match these patterns, such as 'model.layers.0.*'."
    )

    def check(self) -> None:
        for name in ("lr_mult", "weight_decay_mult"):
            self.multipliers(name)

    def multipliers(self, name: str) -> dict[str, float]:
        """Returns the factors of the option `lr_mult` or `weight_decay_mult` by pattern, in the order given."""
        factors: dict[str, float] = {}
        for entry in getattr(self, name):
            pattern, _, number = entry.rpartition("=")
            try:
                factor = float(number)
            except ValueError:
                factor = math.nan
            require(
                pattern and 0 <= factor < math.inf,
                f"{flag_name(name)} has {entry!r}, but takes PATTERN=FACTOR with a factor of at least 0, such as "
                "'*.mlp.*=0.5'.",
            )
            factors.pop(pattern, None)  # a repeated pattern counts in its last place
            factors[pattern] = factor
        return factors


@dataclass(frozen=True, kw_only=True)
class LossScaleConfig(OptionGroup):
    """Loss scaling (fp16 only). A step that overflows on any rank is skipped on all."""

    loss_scale: float | None = option(
        None, "Keep the loss scale fixed at this value. Default, or with 0: it is dynamic.", at_least=0
    )
    initial_loss_scale: float = option(65536.0, "The value at which a dynamic loss scale starts.", above=0)
    min_loss_scale: float = option(1.0, "The lowest loss scale. Having to halve it again ends the run.", above=0)
    loss_scale_window: int = option(
        1000, "Double the loss scale after this many steps without an overflow.", at_least=1
    )
    hysteresis: int = option(
        2, "Halve the loss scale only from this many overflows on, counted since it last doubled.", at_least=1
    )
    consecutive_hysteresis: bool = option(False, "Count only overflows that follow one another towards --hysteresis.")


@dataclass(frozen=True, kw_only=True)
class LearningRateConfig(OptionGroup):
    """Learning rate."""

    lr: float = option(3e-4, "The peak learning rate.", at_least=0)
    min_lr: float = option(0.0, "The learning rate at the end of the decay.", at_least=0)
    decoupled_lr: float | None = option(
        None, "The peak learning rate of the embedding and the output layer. Default: --lr.", at_least=0
    )
    decoupled_min_lr: float | None = option(
        None,
        "The learning rate of the embedding and the output layer at the end of the decay. Default: --min-lr.",
        at_least=0,
    )
    lr_decay_style: str = option(
        "linear",
        "The shape of the decay.",
        choices=("constant", "linear", "cosine", "inverse-square-root", "WSD", *DEEPSPEED_STYLES),
    )
    lr_warmup_type: str | None = option(
        None,
        "The shape of the warm-up under WarmupLR and WarmupDecayLR, which rise from --min-lr. Default: log.",
        choices=("log", "linear"),
    )
    lr_warmup_iters: int | None = option(
        None, "The number of steps over which the rate rises from 0. Default: none.", at_least=0
    )
    lr_warmup_samples: int | None = option(None, "The length of the warm-up in samples.", at_least=0)
    lr_warmup_fraction: float | None = option(
        None, "The length of the warm-up as a fraction of the decay's.", at_least=0, below=1
    )
    lr_decay_iters: int | None = option(
        None, "The step at which the decay ends, warm-up included. Default: the last.", at_least=1
    )
    lr_decay_samples: int | None = option(
        None, "The number of samples after which the decay ends, warm-up included.", at_least=1
    )
    lr_wsd_decay_iters: int | None = option(
        None, "The length of WSD's final decay in steps. Until then it holds the peak rate.", at_least=1
    )
    lr_wsd_decay_samples: int | None = option(None, "The length of WSD's final decay in samples.", at_least=1)
    lr_wsd_decay_style: str = option(
        "linear", "The shape of WSD's decay.", choices=("linear", "cosine", "exponential", "minus_sqrt")
    )

    mutually_exclusive = (
        ("lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction"),
        ("lr_decay_iters", "lr_decay_samples"),
        ("lr_wsd_decay_iters", "lr_wsd_decay_samples"),
    )

    @property
    def embedding_min_lr(self) -> float:
        return self.min_lr if self.decoupled_min_lr is None else self.decoupled_min_lr

    def check(self) -> None:
        require(self.min_lr <= self.lr, f"--min-lr {self.min_lr} is above --lr {self.lr}.")
        if self.decoupled_lr is None:
            require(self.decoupled_min_lr is None, "--decoupled-min-lr needs --decoupled-lr.")
        else:
            require(
                self.embedding_min_lr <= self.decoupled_lr,
                f"--decoupled-lr {self.decoupled_lr} is below {self.embedding_min_lr}, its --decoupled-min-lr.",
            )
        require(
            self.lr_warmup_type is None or self.lr_decay_style in DEEPSPEED_STYLES,
            f"--lr-warmup-type is for --lr-decay-style {' and '.join(DEEPSPEED_STYLES)}.",
        )
        require(
            (self.lr_decay_style == "WSD") == bool(self.lr_wsd_decay_iters or self.lr_wsd_decay_samples),
            "--lr-decay-style WSD and --lr-wsd-decay-iters (or --lr-wsd-decay-samples) need each other.",
        )
