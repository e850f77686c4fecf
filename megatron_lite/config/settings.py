"""Each command's settings: typed and checked option groups, which `resolve` builds once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from megatron_lite.config.architecture import ModelChoice
from megatron_lite.config.checkpoint import CheckpointConfig, ControlConfig
from megatron_lite.config.cluster import ClusterConfig
from megatron_lite.config.data import DATA_OPTIONS, DataConfig, TextDataConfig, TokenizerConfig
from megatron_lite.config.decoding import DecodingConfig, ScoringConfig
from megatron_lite.config.distillation import DistillationConfig
from megatron_lite.config.health import HealthConfig
from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.megatron.defaults import DefaultsConfig
from megatron_lite.config.megatron.legacy import LegacyConfig, LegacyPreprocessConfig
from megatron_lite.config.optimizer import LearningRateConfig, LossScaleConfig, OptimizerConfig
from megatron_lite.config.options import OptionGroup, UnusedFlagRule, flag_name
from megatron_lite.config.preferences import PreferenceConfig
from megatron_lite.config.preprocess import PreprocessConfig
from megatron_lite.config.run import DEFAULT_GLOBAL_BATCH, OutputConfig, RunConfig
from megatron_lite.config.sft import ChatConfig, InstructionConfig, PromptConfig, SftDataConfig
from megatron_lite.config.span_corruption import SpanCorruptionConfig
from megatron_lite.config.tools import (
    ConvertConfig,
    GenerateConfig,
    HarnessConfig,
    InspectConfig,
    InspectExamplesConfig,
    MergeConfig,
    TasksConfig,
)
from megatron_lite.utils.errors import require


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A command's settings. `resolve` fills each field whose type is an option group."""

    explicit: frozenset[str] = frozenset()  # the options that the user named
    as_typed: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the words that gave each flag
    notices: tuple[str, ...] = ()  # from resolving them

    def unused_flag_notices(self, *rules: UnusedFlagRule) -> list[str]:
        return [
            f"{self._as_given(name)} has no effect {rule.when}."
            for rule in rules
            for name in sorted(self.explicit.intersection(rule.options))
            if rule.applies
        ]

    def _as_given(self, name: str) -> str:
        """Returns an option's flag, in its negative form if the user gave that."""
        negative = flag_name(f"no_{name}")
        return negative if self.as_typed.get(name) == [negative] else flag_name(name)


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """The settings of any command that names a model."""

    model: ModelChoice
    tokenizer: TokenizerConfig
    chat: ChatConfig
    architecture: Mapping[str, Any]  # options that override those of a preset or a checkpoint
    default_architecture: Mapping[str, Any]  # options of a model that has neither, unless `architecture` has them


@dataclass(frozen=True, kw_only=True)
class RankSettings(ModelSettings):
    """The settings of any command that runs a model on ranks."""

    layout: LayoutConfig
    compute: ComputeConfig

    def signature(self) -> dict[str, str]:
        """Returns what all ranks must agree on, by flag. Paths may differ from machine to machine."""
        return {
            flag_name(name): str(getattr(group, name))
            for group in (self.layout, self.compute, *self._further_signed_groups())
            for name, declared in group.options().items()
            if not declared.is_local
        }

    def _further_signed_groups(self) -> tuple[OptionGroup, ...]:
        return ()


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(RankSettings):
    run: RunConfig
    optimizer: OptimizerConfig
    learning_rate: LearningRateConfig
    loss_scale: LossScaleConfig
    checkpoint: CheckpointConfig
    control: ControlConfig
    health: HealthConfig
    output: OutputConfig
    legacy: LegacyConfig
    cluster: ClusterConfig
    distillation: DistillationConfig
    preferences: PreferenceConfig
    lora: Mapping[str, Any]  # the LoRA options that were given, as a resume takes the others from its checkpoint
    # The layout options that were given, while the planner has yet to choose the others. `layout` is then a stand-in.
    given_layout: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        last_rank = max(self.output.profile_ranks)
        ranks = self.layout.world_size if self.given_layout is None else self.cluster.gpus
        require(last_rank < ranks, f"--profile-ranks names rank {last_rank}, but there are {ranks}, counted from 0.")
        for name in ("lr_decay_iters", "lr_warmup_iters", "lr_wsd_decay_iters"):
            require(
                not (self.run.rampup_batch_size and getattr(self.learning_rate, name)),
                f"Under --rampup-batch-size steps differ in size, so give {flag_name(name)} in samples instead.",
            )

    @property
    def packs(self) -> bool:
        return False

    def signature(self) -> dict[str, str]:
        return super().signature() | {"--packing": str(self.packs), "--save": str(bool(self.checkpoint.save))}

    def _further_signed_groups(self) -> tuple[OptionGroup, ...]:
        learning = self.run, self.optimizer, self.learning_rate, self.loss_scale, self.distillation, self.preferences
        return *learning, self.checkpoint, self.control, self.health, self.output

    def training_notices(self) -> list[str]:
        """Tells the user of each flag that does nothing in this job, and of defaults that may surprise."""
        output, is_fp16, style = self.output, self.compute.precision == "fp16", self.learning_rate.lr_decay_style
        on_board = ["tensorboard_queue_size", *(name for name in output.options() if name.endswith("_to_tensorboard"))]
        profiling = ["profile_step_start", "profile_step_end", "profile_ranks", "profile_dir"]
        evaluating = ["eval_interval", "eval_interval_epochs", "eval_micro_batch_size"]
        has_no_end = style in ("constant", "inverse-square-root", "WarmupLR")
        dynamic_scale = set(LossScaleConfig.options()) - {"loss_scale"}
        cluster = set(ClusterConfig.options()) - {"dry_run", "layout", "top"}
        rule = UnusedFlagRule
        unused = self.unused_flag_notices(
            rule(not is_fp16, LossScaleConfig.options(), "without --fp16"),
            rule(is_fp16 and self.loss_scale.loss_scale, dynamic_scale, "with a fixed scale"),
            rule(
                not output.wandb_project,
                ["wandb_exp_name", "wandb_save_dir", "wandb_offline"],
                "without --wandb-project",
            ),
            rule(not output.eval_iters, evaluating, "with --eval-iters 0"),
            rule(not output.profile, profiling, "without --profile"),
            rule(not output.tensorboard_dir, on_board, "without TensorBoard"),
            rule(has_no_end, ["lr_decay_iters", "lr_decay_samples"], f"with the {style} style"),
            rule(style == "constant", ["min_lr", "decoupled_min_lr"], "with the constant style"),
            rule(style != "WSD", ["lr_wsd_decay_style"], f"with the {style} style"),
            rule(not self.checkpoint.save, ["save_optim", "async_save"], "without --save"),
            rule(self.compute.device == "cpu", ["share_gpus"], "on the CPU"),
            rule(not (self.cluster.dry_run or self.cluster.layout), cluster, "without --dry-run or --layout auto"),
            rule(True, ["top"], "outside the planner"),
        )
        on_layout = self.layout_notices() if self.given_layout is None else []
        return [*self.notices, *self.legacy.notices(), *unused, *on_layout]

    def layout_notices(self) -> list[str]:
        """Returns those of the training notices that need the layout to be settled."""
        notices = self.unused_flag_notices(
            UnusedFlagRule(self.layout.dp_cp == 1, ["grad_reduce_in_bf16"], "without --dp or --cp"),
            UnusedFlagRule(self.layout.world_size == 1, HealthConfig.options(), "on a single rank"),
            *self.layout.unused_flag_rules(),
        )
        batch = self.run.samples_per_step(self.layout.replicas)
        if self.run.train_iters == 0:
            notices.append("No step is trained, so the flags for training have no effect.")
        elif self.run.global_batch_size is None and batch != DEFAULT_GLOBAL_BATCH:
            notices.append(f"A step has {batch} samples, to fit this layout. --global-batch-size fixes it for all.")
        elif not self.packs and (idle := -batch % (self.run.micro_batch_size * self.layout.replicas)):
            notices.append(
                f"{batch} samples do not fill micro-batches of {self.run.micro_batch_size} on DP "
                f"{self.layout.replicas}, so a step takes as long as one of {batch + idle}. The result is the same."
            )
        return notices


AnyTraining = TypeVar("AnyTraining", bound=TrainingSettings)


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(TrainingSettings):
    data: DataConfig
    text: TextDataConfig
    spans: SpanCorruptionConfig

    @property
    def names_data(self) -> bool:
        paths = (getattr(self.data, name) for name in DATA_OPTIONS)
        return any(paths) or bool(self.text.train_data or self.text.valid_data)


@dataclass(frozen=True, kw_only=True)
class PlanSettings(PretrainSettings):
    """The planner's settings, whose layout is still open."""

    defaults: DefaultsConfig

    def __post_init__(self) -> None:
        """Skips the checks that need the number of ranks, which the training command makes."""


@dataclass(frozen=True, kw_only=True)
class InspectDataSettings(PretrainSettings):
    inspect: InspectConfig


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(TrainingSettings):
    examples: SftDataConfig
    instructions: InstructionConfig
    decoding: DecodingConfig
    scoring: ScoringConfig

    @property
    def packs(self) -> bool:
        """Returns whether examples are packed, once planning has settled that."""
        return bool(self.examples.packing)


@dataclass(frozen=True, kw_only=True)
class InspectExamplesSettings(FinetuneSettings):
    inspect: InspectExamplesConfig


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(RankSettings):
    generate: GenerateConfig
    decoding: DecodingConfig
    prompts: PromptConfig


@dataclass(frozen=True, kw_only=True)
class HarnessSettings(RankSettings):
    harness: HarnessConfig


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(HarnessSettings):
    tasks: TasksConfig


@dataclass(frozen=True, kw_only=True)
class ConvertSettings(ModelSettings):
    convert: ConvertConfig


@dataclass(frozen=True, kw_only=True)
class PreprocessSettings(Settings):
    preprocess: PreprocessConfig
    legacy: LegacyPreprocessConfig


@dataclass(frozen=True, kw_only=True)
class MergeSettings(Settings):
    merge: MergeConfig
