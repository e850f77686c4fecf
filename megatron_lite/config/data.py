"""Which tokens to train on, and the tokenizer flags that training and preprocessing share."""

import math
import re
from dataclasses import dataclass

from megatron_lite.config.options import Settings, option
from megatron_lite.errors import require

HUGGING_FACE_TYPES = ("HuggingFaceTokenizer", "PretrainedFromHF")
SENTENCEPIECE_TYPES = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")
GPT2_TYPE = "GPT2BPETokenizer"


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig(Settings):
    """Tokenizer."""

    tokenizer: str | None = option(
        None,
        "A hub name, a folder, a tokenizer.json or a SentencePiece model. Training on token files needs none.",
        aliases=("tokenizer_model", "tokenizer_name_or_path", "vocab_file"),
    )
    tokenizer_type: str | None = option(
        None,
        "Megatron's name for the kind of tokenizer. Without it, the files decide.",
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
        (), "Token files, as PREFIX or as WEIGHT PREFIX WEIGHT PREFIX ... Prefixes without weights blend by size."
    )
    split: str = option("969,30,1", "The shares of the documents for training, validation and test, in file order.")
    mock_data: bool = option(False, "Train on seeded random tokens, to try out a layout or measure its speed.")

    def check(self) -> None:
        super().check()
        require(not (self.data_path and self.mock_data), "--data-path and --mock-data both name the data. Give one.")
        self.sources()
        self.split_shares()

    def sources(self) -> list[tuple[float | None, str]]:
        """The weight and the prefix of each corpus. Either all have a weight or none has."""
        words = list(self.data_path)
        if len(words) == 1 and _is_number(words[0].partition(" ")[0]):
            words = words[0].split()  # a whole blend in quotes, or on one line of a YAML file
        if len(words) == 1 or not any(map(_is_number, words)):
            return [(None, prefix) for prefix in words]
        weights, prefixes = words[::2], words[1::2]
        require(
            len(weights) == len(prefixes) and all(map(_is_number, weights)),
            f"--data-path is {' '.join(words)}. Put a weight before every prefix, as in 0.7 web 0.3 code, or none.",
        )
        for weight, prefix in zip(weights, prefixes, strict=True):
            require(
                0 < float(weight) < math.inf,
                f"--data-path gives {prefix} the weight {weight}, but a weight must be a finite number above 0.",
            )
        return [(float(weight), prefix) for weight, prefix in zip(weights, prefixes, strict=True)]

    def split_shares(self) -> list[float]:
        """The shares of training, validation and test, which add up to 1."""
        words = re.findall(r"[^\s,/;:%]+", self.split)
        require(
            1 <= len(words) <= 3 and all(_is_number(word) and 0 <= float(word) < math.inf for word in words),
            f"--split is '{self.split}', but must be one to three numbers, none negative, as in 98,2,0.",
        )
        shares = [float(word) for word in words] + [0.0] * (3 - len(words))
        require(shares[0] > 0, f"--split {self.split} leaves the train split empty. Make the first number above 0.")
        return [share / sum(shares) for share in shares]


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
