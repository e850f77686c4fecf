"""Each command's name, purpose and flags. No torch is imported, so --help and a mistyped flag are answered at once."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_lite.config.architecture import ModelChoice
from megatron_lite.config.checkpoint import SAVING_OPTIONS, CheckpointConfig, ControlConfig
from megatron_lite.config.cluster import ClusterConfig
from megatron_lite.config.data import DATA_OPTIONS, DataConfig, TextDataConfig, TokenizerConfig
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.decoding import DecodingConfig, ScoringConfig
from megatron_lite.config.distillation import DistillationConfig
from megatron_lite.config.fp8 import FP8_OPTIONS
from megatron_lite.config.health import HealthConfig
from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.lora import LoraConfig
from megatron_lite.config.megatron.defaults import DefaultsConfig
from megatron_lite.config.megatron.legacy import LegacyConfig, LegacyPreprocessConfig
from megatron_lite.config.optimizer import LearningRateConfig, LossScaleConfig, OptimizerConfig
from megatron_lite.config.options import flag_name
from megatron_lite.config.preferences import PreferenceConfig
from megatron_lite.config.preprocess import PreprocessConfig
from megatron_lite.config.resolve import ARCHITECTURE_GROUPS, Command, Groups, Values
from megatron_lite.config.run import OutputConfig, RunConfig
from megatron_lite.config.settings import (
    ConvertSettings,
    FinetuneSettings,
    GenerateSettings,
    HarnessSettings,
    InspectDataSettings,
    InspectExamplesSettings,
    MergeSettings,
    PlanSettings,
    PreprocessSettings,
    PretrainSettings,
    ScoreSettings,
)
from megatron_lite.config.sft import ChatConfig, InstructionConfig, PromptConfig, SftDataConfig
from megatron_lite.config.span_corruption import SpanCorruptionConfig
from megatron_lite.config.t5 import T5Config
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

MODEL_GROUPS: Groups = (ModelChoice, *ARCHITECTURE_GROUPS)
TRAINING_GROUPS: Groups = (
    *(LayoutConfig, ComputeConfig, RunConfig, OptimizerConfig, LearningRateConfig, LossScaleConfig),
    *(CheckpointConfig, ControlConfig, HealthConfig, OutputConfig, LegacyConfig, ClusterConfig),
)
_LLAMA: Groups = (ModelChoice, DecoderConfig, DataConfig, TextDataConfig, DistillationConfig, *TRAINING_GROUPS)
_T5: Groups = (ModelChoice, T5Config, SpanCorruptionConfig, DataConfig, DistillationConfig, *TRAINING_GROUPS)
PRETRAINING_GROUPS: Groups = tuple(dict.fromkeys((*_LLAMA, *_T5, DefaultsConfig)))
_TEXT_MODEL: Groups = (TokenizerConfig, ChatConfig, *MODEL_GROUPS)
_FINETUNING: Groups = (
    *(SftDataConfig, InstructionConfig, PreferenceConfig, DistillationConfig),
    *(DecodingConfig, ScoringConfig, LoraConfig),
    *_TEXT_MODEL,
    *TRAINING_GROUPS,
)


_WHOLE_PROMPT = 1 << 30
_NOT_IN_FINETUNING = {
    "seq_length": "--max-source-length and --max-target-length",
    "train_tokens": "--train-epochs",
    "step_batch_size_schedule": "--rampup-batch-size",
}


def _with_demo_defaults(values: Values) -> Values:
    """Adds the defaults of the short demonstration on the built-in sample, if no data is named."""
    if any(values.get(name) for name in (*DATA_OPTIONS, "train_data", "valid_data")):
        return values
    demo: Values = {"lr": 3e-3, "split": "95,5,0", "seq_length": 128}
    if "eval_interval_epochs" not in values:
        demo["eval_interval"] = 50
    if not {"micro_batch_size", "global_batch_size"} & set(values):
        demo["micro_batch_size"] = 2
    if not {"train_samples", "train_tokens", "train_epochs"} & set(values):
        demo["train_iters"] = 100
    return demo | values


def _with_finetuning_defaults(values: Values) -> Values:
    """Adds fine-tuning's defaults: it evaluates on every example, and without any to train on it only evaluates."""
    for name, instead in _NOT_IN_FINETUNING.items():
        require(name not in values, f"{flag_name(name)} does not apply, as examples differ in length. Use {instead}.")
    values = {"eval_iters": sys.maxsize, **values}
    tasks = values.get("task_config_dir")
    has_examples = values.get("train_data") or (tasks and Path(tasks, "train_tasks.json").expanduser().exists())
    if not (has_examples or {"train_iters", "train_samples", "train_epochs"} & set(values)):
        values["train_iters"] = 0
    if values.get("train_iters") == 0:  # nothing will be saved
        return {name: value for name, value in values.items() if name not in SAVING_OPTIONS}
    return values


def _without_weights_or_gpus(values: Values) -> Values:
    """Makes a command plan as a dry run does. It drops the FP8 flags, which would be held to a GPU's rules."""
    return {name: value for name, value in values.items() if name not in FP8_OPTIONS} | {"dry_run": True}


PRETRAIN_LLAMA = Command(
    "pretrain_llama.py",
    PretrainSettings,
    _LLAMA,
    "Train a causal language model of any family, dense or with experts",
    with_defaults=_with_demo_defaults,
)
PRETRAIN_GPT = Command(
    "pretrain_gpt.py",
    PretrainSettings,
    _LLAMA,
    "Train a causal language model with Megatron-LM's defaults",
    "In place of the defaults below, a model that flags describe has LayerNorm, GELU, biases, learned positions, tied "
    "embeddings, dropout of 0.1 and no balancing loss, and the precision is fp32. Megatron's own flags, such as "
    "--swiglu, are in docs/flags.md.",
    _with_demo_defaults,
    has_megatron_defaults=True,
)
PRETRAIN_T5 = Command(
    "pretrain_t5.py", PretrainSettings, _T5, "Train a T5 by span corruption", with_defaults=_with_demo_defaults
)
FINETUNE = Command(
    "finetune.py",
    FinetuneSettings,
    _FINETUNING,
    "Tune a model on sources and targets, chats, instruction tasks or preferences, and score it",
    "Without data to train on, or with --train-iters 0, it only evaluates.",
    _with_finetuning_defaults,
)
GENERATE = Command(
    "generate.py",
    GenerateSettings,
    (GenerateConfig, DecodingConfig, PromptConfig, LayoutConfig, ComputeConfig, *_TEXT_MODEL),
    "Generate text, under any layout",
    with_defaults=lambda values: {"max_source_length": _WHOLE_PROMPT} | values,
)
HARNESS_MODEL = Command(
    "MegatronLiteLM",
    HarnessSettings,
    (HarnessConfig, LayoutConfig, ComputeConfig, *_TEXT_MODEL),
    "A model for lm-evaluation-harness",
)
SCORE = Command(
    "score.py",
    ScoreSettings,
    (TasksConfig, *HARNESS_MODEL.groups),
    "Score a model on tasks of lm-evaluation-harness, under any layout",
)
PREPROCESS = Command(
    "preprocess_data.py",
    PreprocessSettings,
    (PreprocessConfig, LegacyPreprocessConfig),
    "Turn text into .bin and .idx token files",
    "The same command resumes a run that was interrupted.",
)
MERGE = Command(
    "merge_datasets.py", MergeSettings, (MergeConfig,), "Join token files into one pair", "They keep their order."
)
INSPECT_DATA = Command(
    "inspect_data.py",
    InspectDataSettings,
    (InspectConfig, *PRETRAINING_GROUPS),
    "Check token files, and show a document or a step's samples and their losses",
    "It takes the flags of the training command.",
    lambda values: _without_weights_or_gpus(_with_demo_defaults(values)),
)
SCORE_STEP = replace(INSPECT_DATA, with_defaults=_with_demo_defaults)  # the same flags, for real devices
INSPECT_EXAMPLES = Command(
    "inspect_examples.py",
    InspectExamplesSettings,
    (InspectExamplesConfig, *_FINETUNING),
    "Show fine-tuning examples as the model sees them, with the trained tokens marked",
    "It takes the flags of finetune, and reads no weights.",
    _without_weights_or_gpus,
)
CONVERT = Command(
    "convert_checkpoint.py",
    ConvertSettings,
    (ConvertConfig, *_TEXT_MODEL, DefaultsConfig),
    "Convert between native checkpoints and Hugging Face folders, or average several",
)
PLAN = Command(
    "plan.py",
    PlanSettings,
    tuple(dict.fromkeys((ClusterConfig, *PRETRAINING_GROUPS))),
    "Rank the layouts for a model and a cluster",
    "Layout flags that you give stay fixed.",
)
VERIFY = Command(
    "verify_layout.py",
    PretrainSettings,
    PRETRAINING_GROUPS,
    "Show that a layout equals one process, on this hardware",
    "Give it the flags of the training command, under the same launcher. It reads no data and saves nothing.",
)
COMMANDS: dict[str, Command[Any]] = {
    "pretrain-llama": PRETRAIN_LLAMA,
    "pretrain-gpt": PRETRAIN_GPT,
    "pretrain-t5": PRETRAIN_T5,
    "finetune": FINETUNE,
    "generate": GENERATE,
    "score": SCORE,
    "preprocess": PREPROCESS,
    "merge": MERGE,
    "inspect-data": INSPECT_DATA,
    "inspect-examples": INSPECT_EXAMPLES,
    "convert": CONVERT,
    "plan": PLAN,
    "verify": VERIFY,
}
