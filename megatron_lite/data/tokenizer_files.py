"""Finding a tokenizer's files, and reading the settings that lie beside them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_lite.config.data import GPT2_TYPE, SENTENCEPIECE_TYPES
from megatron_lite.errors import UserError, require
from megatron_lite.hub import resolve_folder
from megatron_lite.json_files import read_json, read_text

# The file that holds the tokenizer in a folder, in order of preference.
_MAIN_FILES = ("tokenizer.json", "tokenizer.model", "*.model", "vocab.json")
# Where these disagree, the later one counts.
_SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")
NAMED_TEMPLATES = "additional_chat_templates"
_COMPANION_FILES = (*_SETTINGS_FILES, "added_tokens.json", "chat_template.jinja")


class TokenizerSettings:
    """What the files beside a tokenizer's main file say about it. All of them are optional."""

    def __init__(self, folder: Path) -> None:
        self.files = [folder / name for name in _COMPANION_FILES if (folder / name).is_file()]
        self._folder = folder
        self._values = {key: value for name in _SETTINGS_FILES for key, value in _read_json(folder / name).items()}

    def special_id(self, role: str, vocabulary: Mapping[str, int], default: int | None) -> int | None:
        """The id of the "bos" or the "eos" token; `default` if the settings do not mention it."""
        if f"{role}_token" not in self._values:
            return default
        return vocabulary.get(self.special_tokens().get(f"{role}_token", ""))

    def special_tokens(self) -> dict[str, str]:
        """Their spellings, by keys such as "eos_token"."""
        named = {key: value for key, value in self._values.items() if key.endswith("_token")}
        spellings = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        return {key: spelling for key, spelling in spellings.items() if isinstance(spelling, str)}

    def chat_templates(self) -> dict[str, str]:
        """By name. The usual one is "default", and transformers takes "tool_use" for chats with tools."""
        files = {path.stem: path for path in sorted(self._folder.glob(f"{NAMED_TEMPLATES}/*.jinja"))}
        if (default := self._folder / "chat_template.jinja").is_file():
            files["default"] = default
        if files:
            return {name: read_text(path) for name, path in files.items()}
        listed = self._values.get("chat_template")
        if isinstance(listed, list):
            listed = {each.get("name"): each.get("template") for each in listed if isinstance(each, dict)}
        named = listed if isinstance(listed, dict) else {"default": listed}
        return {name: template for name, template in named.items() if isinstance(template, str)}

    def sentinel_count(self) -> int:
        count = self._values.get("extra_ids")
        return count if isinstance(count, int) else 0

    def adds(self, role: str) -> bool:
        return bool(self._values.get(f"add_{role}_token"))

    def added_tokens(self) -> dict[str, int]:
        by_id = self._values.get("added_tokens_decoder", {})
        listed = {token["content"]: int(number) for number, token in by_id.items()}
        return _read_json(self._folder / "added_tokens.json") | listed


def find_main_file(name_or_path: str, tokenizer_type: str | None) -> Path:
    path = Path(os.path.expanduser(name_or_path))
    if os.path.isfile(path):
        return path
    require(
        path.suffix not in (".json", ".model") or os.path.isdir(path),
        f"--tokenizer {name_or_path}: there is no such file (looked for {os.path.abspath(path)}).",
    )
    folder = resolve_folder(name_or_path, (*_MAIN_FILES, "merges.txt", *_COMPANION_FILES), "--tokenizer")
    wanted = [pattern for pattern in _MAIN_FILES if _suits(pattern, tokenizer_type)]
    for pattern in wanted:
        if found := sorted(folder.glob(pattern)):
            names = ", ".join(file.name for file in found)
            require(len(found) == 1, f"--tokenizer {name_or_path} holds {names}. Give the path of the one to use.")
            return found[0]
    raise UserError(f"--tokenizer {name_or_path} holds no tokenizer: it has none of {', '.join(wanted)}.")


def _suits(file_name: str, tokenizer_type: str | None) -> bool:
    if tokenizer_type in SENTENCEPIECE_TYPES:
        return file_name.endswith(".model")
    return tokenizer_type != GPT2_TYPE or file_name == "vocab.json"


def _read_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
