"""The examples of fine-tuning: records with a source and a target, chats, or instruction tasks."""

import glob
import os
from dataclasses import dataclass

from megatron_lite.config.data import is_number, weighted_names
from megatron_lite.config.options import OptionGroup, flag_name, option
from megatron_lite.config.reading import ReadingConfig
from megatron_lite.utils.errors import require


@dataclass(frozen=True, kw_only=True)
class ChatConfig(OptionGroup):
    """Chats."""

    chat_template: str | None = option(
        None,
        "Use this chat template in place of the tokenizer's: a Jinja file, the template itself, or a model that has "
        "it. It is saved with the model.",
    )


@dataclass(frozen=True, kw_only=True)
class PromptConfig(ReadingConfig):
    """Sources."""

    source_field: str = option(
        "source",
        "The key or column that holds the source, or a preference pair's prompt.",
        aliases=("text_column", "prompt_field"),
    )
    messages_field: str | None = option(
        None,
        "The key under which each record holds a chat's messages. messages, conversations and conversation need no "
        "flag.",
    )
    source_prefix: str = option("", "Put this text before every source, such as 'summarize: ' for T5.")
    source_suffix: str = option("", "Put this text after every source. It stays when the source is cut.")
    max_source_length: int = option(
        512, "Cut a source at this many tokens. generate cuts only if this is given.", at_least=2
    )


@dataclass(frozen=True, kw_only=True)
class SftDataConfig(PromptConfig):
    """Examples."""

    train_data: tuple[str, ...] = option(
        (),
        "Files, folders or globs of records to train on, or WEIGHT NAME WEIGHT NAME ... Without any, the run only "
        "evaluates.",
    )
    valid_data: tuple[str, ...] = option(
        (), "Files, folders or globs of records for validation, without weights. Each name gets its own loss."
    )
    test_data: tuple[str, ...] = option((), "Files, folders or globs of records for a test at the end.")
    packing: bool | None = option(
        None,
        "Pack a step's examples end to end into balanced rows, in place of padding them. Default: on, where that "
        "leaves the result as it is.",
    )
    target_field: str = option("target", "The key or column that holds the target.", aliases=("summary_column",))
    eval_target_field: str | None = option(
        None, "The key or column of the target in the validation and test records, if it differs from --target-field."
    )
    max_train_examples: int | None = option(
        None, "Train on only this many first examples. In a mix with weights, that holds for each source.", at_least=1
    )
    max_eval_examples: int | None = option(
        None, "Use at most this many examples for validation, and as many for the test.", at_least=1
    )
    n_dataset_fractions: int | None = option(
        None, "Split the training examples into this many parts, by the seed, and train on one.", at_least=1
    )
    train_fraction_number: int | None = option(
        None, "The part of --n-dataset-fractions to train on, counted from 0.", at_least=0
    )

    def check(self) -> None:
        super().check()
        files = (*self.train_data, *self.valid_data, *self.test_data)
        require("-" not in files, "A run cannot resume on standard input. Give files.")
        count, number = self.n_dataset_fractions, self.train_fraction_number
        require(
            (count is None) == (number is None), "--n-dataset-fractions and --train-fraction-number need each other."
        )
        require((number or 0) < (count or 1), f"--train-fraction-number is {number}, but {count} are counted from 0.")
        for split in ("valid", "test"):
            require(
                all(weight is None for weight, _ in self.sources(split)),
                f"--{split}-data takes no weights, as an evaluation reads each example once. Give only the names.",
            )

    def sources(self, split: str) -> list[tuple[float | None, str]]:
        """Returns the weight, if there is one, and the name of each source of a split."""
        words = list(getattr(self, f"{split}_data"))
        # A folder may well be named 2024.
        if all(
            os.path.exists(word) or glob.glob(word, recursive=True) for word in words if is_number(word) or " " in word
        ):
            return [(None, word) for word in words]
        return weighted_names(words, f"--{split}-data")


@dataclass(frozen=True, kw_only=True)
class InstructionConfig(OptionGroup):
    """Instruction tasks (in place of --train-data)."""

    data_dir: str | None = option(
        None, "The folder that holds TASK/DATASET/ with train.json, dev.json, test.json and labels.json."
    )
    task_config_dir: str | None = option(
        None, "The folder that holds train_tasks.json, dev_tasks.json and test_tasks.json."
    )
    instruction_file: str | None = option(None, "The JSON file with each task's instructions.")
    instruction_strategy: str = option(
        "single",
        "single uses each task's first instruction, and multiple a seeded choice for each record.",
        choices=("single", "multiple"),
    )
    add_task_name: bool = option(False, "Start each prompt with its task.")
    add_dataset_name: bool = option(False, "Name the dataset in each prompt.")
    common_dataset_name: str | None = option(None, "Under --add-dataset-name, give every dataset this name.")
    max_num_instances_per_task: int = option(
        10000, "Train on a seeded sample of at most this many examples from each dataset.", at_least=1
    )
    max_num_instances_per_eval_task: int = option(
        200,
        "Validate on a seeded sample of at most this many examples from each dataset. A test reads all.",
        at_least=1,
    )
    over_sampling: bool = option(False, "Repeat a smaller training set until it reaches --max-num-instances-per-task.")

    def check(self) -> None:
        if self.changed_options():
            for name in ("data_dir", "task_config_dir", "instruction_file"):
                require(getattr(self, name), f"Instruction tasks need {flag_name(name)} too.")
        require(
            self.add_dataset_name or not self.common_dataset_name, "--common-dataset-name needs --add-dataset-name."
        )
