"""The options of turning text into token files."""

import dataclasses
import os
from dataclasses import dataclass

from megatron_lite.config.data import TokenizerConfig
from megatron_lite.config.options import option
from megatron_lite.errors import require


@dataclass(frozen=True, kw_only=True)
class PreprocessConfig(TokenizerConfig):
    """Preprocessing."""

    input: tuple[str, ...] = option(dataclasses.MISSING, "JSON Lines files, folders of them, or globs.")
    output_prefix: str = option(dataclasses.MISSING, "The output is PREFIX_KEY_document.bin and .idx.")
    json_keys: tuple[str, ...] = option(("text",), "The keys that hold text. Each gets its own pair of files.")
    append_eod: bool = option(False, "End every document with the tokenizer's end-of-sequence token.")
    workers: int | None = option(None, "Threads that tokenize. Default: all cores.", at_least=1)
    dataset_impl: str = option("mmap", "Megatron's name for the file format, of which there is one.", choices=("mmap",))

    def check(self) -> None:
        super().check()
        require(self.tokenizer, "--tokenizer is required: a hub name, a folder, a tokenizer.json or a .model file.")
        require(
            os.path.basename(self.output_prefix),
            f"--output-prefix '{self.output_prefix}' must end in a name for the files, as in data/corpus.",
        )
        for key in self.json_keys:
            require(self.json_keys.count(key) == 1, f"--json-keys names {key} twice. Give each key once.")
            require("/" not in key, f"--json-keys {key} cannot be part of a file name. Use a key without a slash.")

    def prefix_for(self, key: str) -> str:
        return f"{os.path.expanduser(self.output_prefix)}_{key}_document"
