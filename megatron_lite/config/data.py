"""Which tokens to train on, and the tokenizer flags that training and preprocessing share."""

import math
import re
import textwrap
from dataclasses import dataclass, replace
from typing import Any, Self

from megatron_lite.config.fields import FieldsConfig
from megatron_lite.config.options import OptionGroup, flag_name, option
from megatron_lite.config.reading import ReadingConfig
from megatron_lite.utils.errors import require

HUGGING_FACE_TYPES = ("HuggingFaceTokenizer", "PretrainedFromHF")
SENTENCEPIECE_TYPES = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")
GPT2_TYPE = "GPT2BPETokenizer"
PATH_OPTIONS = ("data_path", "train_data_path", "valid_data_path", "test_data_path")
DATA_OPTIONS = (*PATH_OPTIONS, "mock_data")
MASK_SUFFIX = ".mask"  # PREFIX.mask is a corpus of 0 and 1 that says which tokens of PREFIX carry loss
_DEFAULT_SPLIT = "969,30,1"


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig(OptionGroup):
    """Tokenizer."""

    tokenizer: str | None = option(
        None,
        "A hub name, a folder, a tokenizer.json or a SentencePiece model. Training on token files needs none.",
        aliases=("tokenizer_model", "tokenizer_name_or_path", "vocab_file"),
    )
    tokenizer_type: str | None = option(
        None,
        "Megatron's name for the kind of tokenizer. Without it, the files decide. Training also takes NullTokenizer.",
        choices=(*HUGGING_FACE_TYPES, *SENTENCEPIECE_TYPES, GPT2_TYPE),
    )
    merge_file: str | None = option(None, "The merges.txt of a GPT-2 tokenizer, whose vocab.json is --vocab-file.")

    def check(self) -> None:
        require(
            self.tokenizer is not None or self.tokenizer_type is None,
            f"--tokenizer-type {self.tokenizer_type} needs the tokenizer itself. Add --tokenizer NAME_OR_PATH.",
        )
        if self.merge_file is not None:
            require(self.tokenizer, "--merge-file needs the vocabulary that goes with it. Add --vocab-file.")
            require(
                self.tokenizer_type in (None, GPT2_TYPE),
                f"--merge-file is for {GPT2_TYPE}, but --tokenizer-type is {self.tokenizer_type}. Drop one of them.",
            )


@dataclass(frozen=True, kw_only=True)
class DataConfig(TokenizerConfig):
    """Data."""

    data_path: tuple[str, ...] = option(
        (),
        "The token files, as PREFIX or as WEIGHT PREFIX WEIGHT PREFIX ... Prefixes without weights are blended by "
        "size.",
    )
    data_schedule: tuple[str, ...] = option(
        (),
        "Change the mix after given steps. Each entry is STEP: and then what --data-path takes, as in 9000: 0.2 web "
        "0.8 math.",
    )
    split: str = option(_DEFAULT_SPLIT, "The shares of the documents for training, validation and test, in file order.")
    train_data_path: tuple[str, ...] = option(
        (), "Token files for training alone, in place of --data-path and --split."
    )
    valid_data_path: tuple[str, ...] = option((), "Token files for validation, beside --train-data-path.")
    test_data_path: tuple[str, ...] = option((), "Token files for the test at the end, beside --train-data-path.")
    mock_data: bool = option(False, "Train on seeded random tokens, to try out a layout or measure its speed.")
    data_order: str = option(
        "native",
        "The order of the training samples. megatron gives that of megatron-core, which depends on the run's length.",
        choices=("native", "megatron"),
    )
    data_cache_path: str | None = option(
        None, "The folder that keeps large sample indexes and tokenized text. Default: ~/.cache/megatron_lite."
    )
    reset_attention_mask: bool = option(
        False, "Let tokens attend only within their document, which ends with its EOD token."
    )
    reset_position_ids: bool = option(False, "Start the positions again from 0 after each EOD token.")
    eod_mask_loss: bool = option(False, "Take no loss where the input is the EOD token.")
    eod_id: int | None = option(
        None,
        "The token that ends a document, for --reset-attention-mask, --reset-position-ids and --eod-mask-loss. "
        "Default: the data's own, or the tokenizer's EOS.",
        at_least=0,
    )

    mutually_exclusive = tuple(("data_path", "mock_data", f"{split}_data_path") for split in ("train", "valid", "test"))

    def check(self) -> None:
        super().check()
        given = [flag_name(name) for name in DATA_OPTIONS if getattr(self, name)]
        if self.data_path or self.mock_data:
            require(
                len(given) == 1,
                f"{' and '.join(given[:2])} both name the data. Give one, or use --train-data-path with "
                "--valid-data-path.",
            )
        elif given:
            require(self.train_data_path, f"{given[0]} needs data to train on as well. Add --train-data-path.")
            require(self.split == _DEFAULT_SPLIT, "--split cuts --data-path, but --train-data-path is whole. Drop it.")
        require(
            not (self.mock_data and self.data_order == "megatron"),
            "--data-order megatron is an order of token files, and --mock-data has none. Drop one of them.",
        )
        if self.data_schedule:
            require(
                self.data_path or self.train_data_path,
                "--data-schedule changes a mix of token files. Give the first mix as --data-path.",
            )
            require(
                self.data_order == "native",
                "--data-order megatron has one mix for the whole run, so it excludes --data-schedule. Drop one.",
            )
        self.prefixes()
        self.split_shares()

    @property
    def eod_flags(self) -> list[str]:
        """The given flags that need to know the EOD token."""
        names = ("reset_attention_mask", "reset_position_ids", "eod_mask_loss")
        return [flag_name(name) for name in names if getattr(self, name)]

    def prefixes(self) -> list[tuple[str, str]]:
        """Every corpus that is named, after the flag that names it."""
        named = [(flag_name(name), prefix) for name in PATH_OPTIONS for _, prefix in self.sources(name)]
        scheduled = {prefix: None for entries in self.scheduled_mixes().values() for _, prefix in entries}
        known = {prefix for _, prefix in named}
        return named + [("--data-schedule", prefix) for prefix in scheduled if prefix not in known]

    def sources(self, name: str = "data_path") -> list[tuple[float | None, str]]:
        """The weight and the prefix of each corpus of one option. Either all have a weight or none has."""
        return weighted_names(list(getattr(self, name)), flag_name(name))

    def scheduled_mixes(self) -> dict[int, list[tuple[float | None, str]]]:
        """The sources of each mix of --data-schedule, by the step that it follows, in order."""
        return {
            step: weighted_names(words, f"--data-schedule at {step}") for step, words in self._scheduled_words().items()
        }

    def with_mix_of(self, step: int) -> Self:
        """Returns these settings without a schedule, and with the mix that it gives that step."""
        begun = [words for after, words in self._scheduled_words().items() if after < step]
        mix: dict[str, Any] = {"data_path" if self.data_path else "train_data_path": tuple(begun[-1])} if begun else {}
        return replace(self, data_schedule=(), **mix)

    def _scheduled_words(self) -> dict[int, list[str]]:
        words_by_step: dict[int, list[str]] = {}
        step = 0
        for text in self.data_schedule:
            # Whole entries may be in quotes, or on the lines of a YAML file.
            for word in text.split() if re.match(r"\s*\d+:\s", text) else [text]:
                if re.fullmatch(r"\d{1,18}:", word):
                    require(
                        int(word[:-1]) > step,
                        f"--data-schedule has '{word}' after step {step}, but its steps must rise, from 1 on. The "
                        "first mix is --data-path.",
                    )
                    step = int(word[:-1])
                    words_by_step[step] = []
                else:
                    require(step, f"--data-schedule begins with '{word}'. Begin with a step, as in 9000: 1 web 4 math.")
                    words_by_step[step].append(word)
        for step, words in words_by_step.items():
            require(words, f"--data-schedule has no source after '{step}:'. Give what --data-path would take.")
        return words_by_step

    def split_shares(self) -> list[float]:
        """The shares of training, validation and test, which add up to 1."""
        words = re.findall(r"[^\s,/;:%'\"]+", self.split)  # Megatron's scripts leave quotes in it
        require(
            1 <= len(words) <= 3 and all(is_number(word) and 0 <= float(word) < math.inf for word in words),
            f"--split is '{self.split}', but must be one to three numbers, none negative, as in 98,2,0.",
        )
        shares = [float(word) for word in words] + [0.0] * (3 - len(words))
        require(shares[0] > 0, f"--split {self.split} leaves the train split empty. Make the first number above 0.")
        return [share / sum(shares) for share in shares]


@dataclass(frozen=True, kw_only=True)
class TextDataConfig(FieldsConfig, ReadingConfig):
    """Text data (in place of token files)."""

    train_data: tuple[str, ...] = option(
        (), "Files, folders or globs of text records to train on. --fields defaults to 'text'."
    )
    valid_data: tuple[str, ...] = option(
        (), "Files, folders or globs of text records for validation. Default: what --split cuts off."
    )

    def check(self) -> None:
        super().check()
        require("-" not in (*self.train_data, *self.valid_data), "A run cannot resume on standard input. Give files.")


def weighted_names(words: list[str], flag: str) -> list[tuple[float | None, str]]:
    """Reads NAME ... or WEIGHT NAME WEIGHT NAME ..., and gives None for each weight of the first form."""
    if len(words) == 1 and is_number(words[0].partition(" ")[0]):
        words = words[0].split()  # a whole blend in quotes, or on one line of a YAML file
    if len(words) == 1 or not any(map(is_number, words)):
        return [(None, prefix) for prefix in words]
    weights, prefixes = words[::2], words[1::2]
    require(
        len(weights) == len(prefixes) and all(map(is_number, weights)),
        f"{flag} is {textwrap.shorten(' '.join(words), 400)}. Put a weight before every prefix or file, as in "
        "0.7 web 0.3 code, or none.",
    )
    for weight, prefix in zip(weights, prefixes, strict=True):
        require(
            0 < float(weight) < math.inf,
            f"{flag} gives {prefix} the weight {weight}, but a weight must be a finite number above 0.",
        )
    return [(float(weight), prefix) for weight, prefix in zip(weights, prefixes, strict=True)]


def is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
