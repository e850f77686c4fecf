"""Each command's name, purpose and flags. No torch is imported, so --help and a mistyped flag are answered at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megatron_lite.config.cluster import ClusterConfig
from megatron_lite.config.data import DataConfig, TokenizerConfig
from megatron_lite.config.decoding import DecodingConfig, ScoringConfig
from megatron_lite.config.flags import parse_flags
from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.legacy import LegacyPreprocessConfig
from megatron_lite.config.llama import LlamaConfig
from megatron_lite.config.lora import LoraConfig
from megatron_lite.config.options import Settings
from megatron_lite.config.pairs import ChatConfig, InstructionConfig, PairsConfig, PromptConfig
from megatron_lite.config.preprocess import PreprocessConfig
from megatron_lite.config.presets import ModelChoice
from megatron_lite.config.span_corruption import SpanCorruptionConfig
from megatron_lite.config.t5 import T5Config
from megatron_lite.config.text_data import TextDataConfig
from megatron_lite.config.tools import ConvertConfig, GenerateConfig, InspectConfig, InspectExamplesConfig, MergeConfig
from megatron_lite.config.training import TrainingGroups

Groups = tuple[type[Settings], ...]

MODEL_GROUPS: Groups = (ModelChoice, LlamaConfig, T5Config)
TRAINING_GROUPS: Groups = tuple(TrainingGroups.groups().values())
_LLAMA: Groups = (ModelChoice, LlamaConfig, DataConfig, TextDataConfig, *TRAINING_GROUPS)
_T5: Groups = (ModelChoice, T5Config, SpanCorruptionConfig, DataConfig, *TRAINING_GROUPS)
PRETRAINING_GROUPS: Groups = tuple(dict.fromkeys((*_LLAMA, *_T5)))
_TEXT_MODEL: Groups = (TokenizerConfig, ChatConfig, *MODEL_GROUPS)
_FINETUNING: Groups = (
    *(PairsConfig, InstructionConfig, DecodingConfig, ScoringConfig, LoraConfig),
    *_TEXT_MODEL,
    *TRAINING_GROUPS,
)


@dataclass(frozen=True)
class Command:
    script: str
    groups: Groups
    summary: str
    details: str = ""

    def parse(self, argv: Sequence[str]) -> dict[str, Any]:
        return parse_flags(argv, self.groups, self.script, f"{self.summary}. {self.details}")


COMMANDS = {
    "pretrain-llama": Command("pretrain_llama.py", _LLAMA, "Train a causal language model of the Llama family"),
    "pretrain-t5": Command("pretrain_t5.py", _T5, "Train a T5 by span corruption"),
    "finetune": Command(
        "finetune.py",
        _FINETUNING,
        "Tune a T5 or a Llama on sources and targets, chats or instruction tasks, and score it",
        "Without data to train on, or with --train-iters 0, it only evaluates.",
    ),
    "generate": Command(
        "generate.py",
        (GenerateConfig, DecodingConfig, PromptConfig, LayoutConfig, ComputeConfig, *_TEXT_MODEL),
        "Generate text, under any layout",
    ),
    "preprocess": Command(
        "preprocess_data.py",
        (PreprocessConfig, LegacyPreprocessConfig),
        "Turn text into .bin and .idx token files",
        "The same command resumes a run that was interrupted.",
    ),
    "merge": Command("merge_datasets.py", (MergeConfig,), "Join token files into one pair", "They keep their order."),
    "inspect-data": Command(
        "inspect_data.py",
        (InspectConfig, *PRETRAINING_GROUPS),
        "Check token files, and show a document or the text of a step",
        "It takes the flags of the training command.",
    ),
    "inspect-examples": Command(
        "inspect_examples.py",
        (InspectExamplesConfig, *_FINETUNING),
        "Show fine-tuning examples as the model sees them, with the trained tokens marked",
        "It takes the flags of finetune, and reads no weights.",
    ),
    "convert": Command(
        "convert_checkpoint.py",
        (ConvertConfig, *_TEXT_MODEL),
        "Convert between native checkpoints and Hugging Face folders",
    ),
    "plan": Command(
        "plan.py",
        tuple(dict.fromkeys((ClusterConfig, *PRETRAINING_GROUPS))),
        "Rank the layouts for a model and a cluster",
        "Layout flags that you give stay fixed.",
    ),
    "verify": Command(
        "verify_layout.py",
        PRETRAINING_GROUPS,
        "Show that a layout equals one process, on this hardware",
        "Give it the flags of the training command, under the same launcher. It reads no data and saves nothing.",
    ),
}
