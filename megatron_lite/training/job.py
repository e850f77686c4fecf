"""A training job: everything decided and checked before any rank starts work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.adapters import NewAdapters
from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel
from megatron_lite.config.lora import LoraConfig
from megatron_lite.config.options import flag_name
from megatron_lite.config.run import BatchSizes
from megatron_lite.config.settings import TrainingSettings
from megatron_lite.data.pretrain.mix_history import MixHistory
from megatron_lite.data.pretrain.splits import Datasets
from megatron_lite.data.sft.mix import ExampleMix
from megatron_lite.distributed.mesh import World
from megatron_lite.generation.scorer import Scorer
from megatron_lite.layers.lora import add_adapters
from megatron_lite.models.model import Model
from megatron_lite.optim.learning_rate import LearningRateSchedule
from megatron_lite.optim.loss_scale import LossScale
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.sharding.freezing import freeze
from megatron_lite.sharding.initialization import RandomWeights
from megatron_lite.sharding.parameters import FROZEN, WEIGHT, TensorSource
from megatron_lite.training.callbacks.callback import Callback
from megatron_lite.training.engine import TrainEngine
from megatron_lite.training.load_plan import LoadPlan
from megatron_lite.training.reference import Reference
from megatron_lite.utils.errors import require


@dataclass(frozen=True, kw_only=True)
class Job:
    """A checked training job, which travels to the ranks by pickle."""

    settings: TrainingSettings
    model: Model
    record: ModelRecord
    tokenizer_files: Mapping[str, bytes]  # which checkpoints carry
    open_data: Callable[[], Datasets]
    load_plan: LoadPlan
    batch_sizes: BatchSizes
    steps: int
    schedule: LearningRateSchedule
    optimizer_class: type[Optimizer]
    frozen: frozenset[str]  # tensors that are not trained, in a run without LoRA
    data_identity: Mapping[str, Any]  # what decides the samples
    notices: Sequence[str]
    scorer: Scorer | None
    callbacks: Sequence[Callback] = ()  # the user's
    mix_history: MixHistory | None = None  # of token files in our own order
    evaluation_fingerprint: str = ""  # of what a change of mix leaves alone
    teacher: StoredModel | None = None  # the weights of `model.teacher`
    teacher_fingerprint: str | None = None  # of those, unless this is a dry run without them
    reference: Reference | None = None  # DPO's
    example_mix: ExampleMix | None = None  # of fine-tuning's files, if they have weights

    @property
    def noted_settings(self) -> dict[str, Any]:
        """Returns settings that a checkpoint stores only to warn when a resumed run changes them."""
        settings = self.settings
        values = asdict(settings.optimizer) | asdict(settings.distillation) | asdict(settings.preferences)
        del values["reference_model"]  # which is checked by its weights
        noted = {name: list(each) if isinstance(each, tuple) else each for name, each in values.items()}  # as in JSON
        return {"global_batch_size": self.batch_sizes.full, **noted}

    @property
    def total_samples(self) -> int:
        """Returns how many samples the run will have read after its last step."""
        state = self.load_plan.train_state
        return self.batch_sizes.samples_in(max(0, self.steps - state.step), state.consumed_samples)

    @property
    def lora(self) -> LoraConfig | None:
        return self.record.lora

    @property
    def unfinished_evaluation(self) -> list[str]:
        return self.load_plan.unevaluated_splits if self.settings.output.eval_iters else []

    def logs_at(self, step: int) -> bool:
        return step % self.settings.output.log_interval == 0 or step == self.steps

    def build_engine(self, world: World) -> TrainEngine:
        settings = self.settings
        if self.lora:
            adapt = partial(add_adapters, self.lora)
        else:
            only_evaluates = not (self.steps or settings.checkpoint.save)  # and so needs no optimizer
            adapt = partial(freeze, names=None if only_evaluates else self.frozen)
        return TrainEngine(
            self.model,
            world,
            settings.layout,
            settings.compute,
            settings.optimizer,
            settings.run.seed,
            adapt,
            self.optimizer_class,
        )

    def tensor_sources(self) -> dict[str, TensorSource]:
        """Returns where each state of the engine comes from."""
        stored = self.load_plan.stored
        if stored and self.load_plan.resumes:
            return {FROZEN: (stored.base or stored).weights, **stored.tensors}
        return self.starting_weights(stored)

    def starting_weights(self, stored: StoredModel | None) -> dict[str, TensorSource]:
        """Returns the sources that make the engine compute as that model does. New adapters change nothing."""
        random = RandomWeights.for_job(self.settings.run.seed, self.settings.compute)
        if stored is None:
            return {FROZEN: random, WEIGHT: random}
        return {FROZEN: stored.weights, WEIGHT: NewAdapters(stored.weights, random) if self.lora else stored.weights}

    def signature(self) -> dict[str, str]:
        """Returns what all ranks must agree on, or they would hang or train different things."""
        stored = self.load_plan.stored
        return {
            **self.settings.signature(),
            **{flag_name(name): str(value) for name, value in self.record.config.items()},
            "the data": " ".join(map(str, self.data_identity.values())),
            "the mixes": self.mix_history.fingerprint() if self.mix_history else "none",
            "the model": f"{self.model.describe()} of {len(self.model.blocks())} blocks",
            "the loss terms": str(self.model.loss_terms()),
            "the number of frozen tensors": str(len(self.frozen)),
            "LoRA": str(self.lora),
            "the scoring": self.scorer.describe() if self.scorer else "none",
            "the step that --save holds, which all machines must share,": str(self.load_plan.train_state.step),
            "the unfinished evaluation": str(self.unfinished_evaluation),
            "the weights": stored.weights.fingerprint() if stored else "random",
            "the teacher": str(self.teacher_fingerprint),
            "the reference": self.reference.describe() if self.reference else "none",
        }

    def first_loss_scale(self) -> LossScale | None:
        config, stored = self.settings.loss_scale, (self.load_plan.state or {}).get("loss_scale")
        if self.settings.compute.precision != "fp16":
            return None
        return LossScale.from_stored(stored) if stored and not config.loss_scale else LossScale.initial(config)

    def reason_not_to_run(self) -> str | None:
        switch = self.settings.control.kill_switch_path
        if switch and Path(switch).expanduser().exists():
            return f"The kill switch {switch} exists, so the run does not start. Remove that file to go on."
        plan = self.load_plan
        if not (plan.stored and plan.resumes) or plan.train_state.step < self.steps or self.unfinished_evaluation:
            return None
        require(
            plan.has_learnt or not self.steps,
            f"The run in {plan.stored.folder} has ended without learning anything. Start again with a new --save.",
        )
        hints = ["Raise its length to go on." if plan.from_save_dir else "Raise its length, or add --finetune."]
        if self.mix_history and len(self.mix_history.mixes) > 1 and self.settings.run.train_iters is None:
            hints.append("An epoch, which is the default length, stays that of the run's first mix.")
        if self.scorer:
            hints.append("--train-iters 0 evaluates it again.")
        where = f"{plan.stored.folder} is at step {plan.train_state.step}, and the flags ask for {self.steps}"
        return " ".join([f"This run is already finished: {where}.", *hints, *plan.notices])
