"""The options of turning text into token files."""

import dataclasses
import os
from dataclasses import dataclass

from megatron_lite.config.data import MASK_SUFFIX, TokenizerConfig
from megatron_lite.config.fields import FieldsConfig
from megatron_lite.config.options import option
from megatron_lite.config.reading import ReadingConfig
from megatron_lite.utils.errors import require


@dataclass(frozen=True, kw_only=True)
class PreprocessConfig(FieldsConfig, ReadingConfig, TokenizerConfig):
    """Preprocessing."""

    input: tuple[str, ...] = option(
        dataclasses.MISSING,
        "Files, folders, globs, or - for standard input: JSON Lines, JSON, text, CSV, TSV or Parquet, "
        "plain or in gzip, zstd, bz2 or xz.",
    )
    output_prefix: str = option(dataclasses.MISSING, "The output is PREFIX_KEY_document.bin and .idx.")
    json_keys: tuple[str, ...] = option(("text",), "The keys or columns that hold text. Each gets its own files.")
    append_eod: bool = option(False, "End every document with the tokenizer's end-of-sequence token.")
    add_special_tokens: bool = option(True, "Keep the tokens that the tokenizer puts around a text, such as BOS.")
    tokenizer_hf_no_include_special_tokens: bool = option(False, "Megatron's name for --no-add-special-tokens.")
    workers: int | None = option(None, "The number of threads that tokenize. Default: one for each core.", at_least=1)
    dataset_impl: str = option("mmap", "Megatron's name for the file format, of which there is one.", choices=("mmap",))

    def check(self) -> None:
        super().check()
        require(self.tokenizer, "--tokenizer is required: a hub name, a folder, a tokenizer.json or a .model file.")
        require_file_name(self.output_prefix)
        self.require_fields_for_details()
        require(
            not self.uses_fields or (self.json_keys == ("text",) and not self.append_eod and self.keeps_special_tokens),
            "--fields decides keys and special tokens. Drop --json-keys, --append-eod, --no-add-special-tokens.",
        )
        for key in self.json_keys:
            require(self.json_keys.count(key) == 1, f"--json-keys names {key} twice. Give each key once.")
            require("/" not in key, f"--json-keys {key} cannot be part of a file name. Use a key without a slash.")

    @property
    def keeps_special_tokens(self) -> bool:
        return self.add_special_tokens and not self.tokenizer_hf_no_include_special_tokens

    def output_prefixes(self) -> list[str]:
        """Returns a prefix for each key, or with --fields those of the tokens and of their loss mask."""
        if self.uses_fields:
            return [self.prefix_for("fields"), self.prefix_for("fields") + MASK_SUFFIX]
        return [self.prefix_for(key) for key in self.json_keys]

    def prefix_for(self, key: str) -> str:
        return f"{os.path.expanduser(self.output_prefix)}_{key}_document"


def require_file_name(output_prefix: str) -> None:
    require(
        os.path.basename(output_prefix) not in ("", ".", ".."),
        f"--output-prefix '{output_prefix}' must end in a name for the files, as in data/corpus.",
    )
