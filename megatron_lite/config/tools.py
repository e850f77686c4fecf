"""The options that belong to one of the smaller commands."""

import re
from dataclasses import MISSING, dataclass

from megatron_lite.config.options import OptionGroup, option
from megatron_lite.config.preprocess import require_file_name
from megatron_lite.utils.errors import UserError, require

_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(OptionGroup):
    """Generation."""

    load: str = option(MISSING, "A run's folder, one checkpoint, a Hugging Face folder or a hub model.")
    prompt: tuple[str, ...] = option((), "One prompt or several.")
    input: tuple[str, ...] = option(
        (), "Files of records to take the prompts from, in place of --prompt. See --source-field."
    )
    chat: bool = option(False, "Give each prompt as a user's turn, through the chat template.")
    output: str | None = option(None, "Write JSON Lines with source and prediction to this file, in place of printing.")
    micro_batch_size: int = option(
        8, "The number of prompts that each replica answers at a time.", aliases=("batch_size",), at_least=1
    )
    seed: int = option(1234, "The seed of sampling.", at_least=0, below=2**63)

    def check(self) -> None:
        require(bool(self.prompt) != bool(self.input), "Give either --prompt TEXT or --input FILE.")


@dataclass(frozen=True, kw_only=True)
class HarnessConfig(OptionGroup):
    """The scored model."""

    load: str = option(
        MISSING, "A run's folder, one checkpoint, a Hugging Face folder or a hub model.", aliases=("pretrained",)
    )
    micro_batch_size: int = option(
        8, "The number of requests that each replica answers at a time.", aliases=("batch_size",), at_least=1
    )
    max_length: int | None = option(
        None,
        "The most tokens that the model reads at once. Default: its context, or else its tokenizer's "
        "model_max_length, or else 2,048.",
        at_least=1,
    )
    seed: int = option(1234, "The seed of sampling.", at_least=0, below=2**63)


@dataclass(frozen=True, kw_only=True)
class TasksConfig(OptionGroup):
    """Tasks of lm-evaluation-harness."""

    tasks: tuple[str, ...] = option(MISSING, "Names of tasks or groups, patterns of names, or YAML files.")
    include_path: tuple[str, ...] = option((), "Folders with YAML files of your own tasks.")
    num_fewshot: int | None = option(
        None, "The number of solved examples before each question. Default: the task's.", at_least=0
    )
    limit: float | None = option(
        None, "Score only this many examples of a task. A value below 1 is a fraction of them.", above=0
    )
    apply_chat_template: bool = option(False, "Give each question as a chat, through the chat template.")
    system_instruction: str | None = option(
        None, "Put this text before each question. In a chat it is the system's message."
    )
    gen_kwargs: str | None = option(None, "Override the tasks' generation options, as in max_gen_toks=64,num_beams=2.")
    confirm_run_unsafe_code: bool = option(False, "Allow tasks that run the code which the model writes.")
    output: str | None = option(None, "Write the harness's results to this JSON file.")
    log_samples: bool = option(False, "Add each example with its requests and answers to --output.")

    def check(self) -> None:
        require(self.output or not self.log_samples, "--log-samples needs --output.")


@dataclass(frozen=True, kw_only=True)
class ConvertConfig(OptionGroup):
    """Conversion."""

    load: str | None = option(None, "A run's folder, one checkpoint, a Hugging Face folder or a hub model.")
    average: tuple[str, ...] = option((), "Convert the mean of these models' weights, in place of --load.")
    save: str = option(MISSING, "The folder to write, which must be new or empty.")
    to: str = option(
        MISSING,
        "The format to write. peft writes LoRA adapters alone, and the others merge them into the weights.",
        choices=("hf", "native", "peft"),
    )
    dtype: str | None = option(
        None,
        "The precision of the written weights. Default: that of the source.",
        choices=(*_PRECISIONS.values(), *_PRECISIONS),
    )
    max_shard_size: str = option("5GB", "The size of an output file, unless one tensor is larger.")
    verify: bool = option(False, "Compare logits and ids with transformers, which holds the model in memory in fp32.")
    mtp_source: str | None = option(
        None,
        "The model from which an export copies the heads for multi-token prediction, if it has moved since training.",
    )
    drop_mtp: bool = option(False, "Leave out the heads for multi-token prediction.")

    mutually_exclusive = (("mtp_source", "drop_mtp"), ("load", "average"))

    def check(self) -> None:
        require(self.load is not None or self.average, "--load is required, or --average with several models.")
        require(
            len(self.average) != 1,
            "--average needs two models or more. A run's folder stands for its newest step alone, so name the steps, "
            "as in run/step-*.",
        )
        require(
            not (self.average and self.to == "peft"),
            "The mean of LoRA's products is no adapter of their rank, so --average needs --to hf or --to native.",
        )

    @property
    def precision(self) -> str | None:
        return self.dtype and _PRECISIONS.get(self.dtype, self.dtype)

    @property
    def shard_bytes(self) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmg])(i?))?b?", self.max_shard_size.lower())
        if match is None:
            raise UserError(f"--max-shard-size is {self.max_shard_size}, but must be a size such as 500MB or 5GB.")
        return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmg".index(match[2] or " "))


@dataclass(frozen=True, kw_only=True)
class MergeConfig(OptionGroup):
    """Merging."""

    input: tuple[str, ...] = option(MISSING, "Prefixes of token files, folders of them, or globs.")
    output_prefix: str = option(MISSING, "The output is PREFIX.bin and .idx.")

    def check(self) -> None:
        require_file_name(self.output_prefix)


@dataclass(frozen=True, kw_only=True)
class InspectConfig(OptionGroup):
    """What to show. Default: the counts, after a check of every token."""

    document: int | None = option(None, "Show this document, counted from 0.", at_least=0)
    step: int | None = option(None, "Show the samples of this step, counted from 1. Give the run's flags.", at_least=1)
    ids: bool = option(False, "Show a document or a step's samples as token ids, not as text.")
    show_loss: bool = option(True, "Score the step's samples with a checkpoint of the run, under the flags' layout.")
    loss_checkpoint: str | None = option(
        None,
        "The weights with which to score the step's samples. Default: the run's latest checkpoint up to that step.",
        is_local=True,
    )

    mutually_exclusive = (("document", "step"),)

    def check(self) -> None:
        require(not (self.ids and self.shows_counts), "--ids needs --document N or --step N.")
        require(
            self.loss_checkpoint is None or (self.step and self.show_loss),
            "--loss-checkpoint scores the samples of a step, so it needs --step N, without --no-show-loss.",
        )

    @property
    def shows_counts(self) -> bool:
        return self.document is None and self.step is None


@dataclass(frozen=True, kw_only=True)
class InspectExamplesConfig(OptionGroup):
    """Which examples to show."""

    example: tuple[int, ...] = option(
        (0,), "The numbers of the examples to show in each split, counted from 0.", at_least=0
    )
