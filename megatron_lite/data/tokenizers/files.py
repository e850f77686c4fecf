"""Finding a tokenizer's files, and reading the settings that lie beside them."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_lite.config.data import GPT2_TYPE, SENTENCEPIECE_TYPES
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import read_json, read_text
from megatron_lite.utils.hub import resolve_folder

# The file that holds the tokenizer in a folder, in order of preference.
_MAIN_FILES = ("tokenizer.json", "tokenizer.model", "*.model", "vocab.json")
NAMED_TEMPLATES = "additional_chat_templates"
_TEMPLATE_FILES = ("chat_template.jinja", f"{NAMED_TEMPLATES}/*.jinja")
SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json", "added_tokens.json", *_TEMPLATE_FILES)
_MODEL_FILES = ("generation_config.json", "config.json")
# In the order in which transformers gives them ids.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_TOKEN_SWITCHES = ("single_word", "lstrip", "rstrip", "normalized", "special")
# These can change the ids in transformers. Other keys that are not read here concern padding, cutting or decoding.
_NOT_APPLIED = ("auto_map", "do_lower_case", "fix_mistral_regex", "sp_model_kwargs")
GPT2_CLASS = "GPT2Tokenizer"
QWEN_CLASS = "Qwen2Tokenizer"
END_OF_TEXT = "<|endoftext|>"
# The tokens that a class of transformers has when the settings do not mention them.
_CLASS_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "T5Tokenizer": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
    "GemmaTokenizer": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    GPT2_CLASS: dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT),
    QWEN_CLASS: dict.fromkeys(("eos_token", "unk_token", "pad_token"), END_OF_TEXT),
}


@dataclass(frozen=True)
class AddedToken:
    """A token that is found in the text before the rest is split. The fields are those of tokenizer.json."""

    id: int
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = True


class TokenizerSettings:
    """What the files beside a tokenizer's main file say about it. All of them are optional."""

    def __init__(self, folder: Path, *overrides: Path) -> None:
        """`overrides` are folders of adapters. Their settings win key by key, and the last folder's over all."""
        self._folders = (folder, *overrides)
        self.files = [path for each in self._folders for path in _settings_files(each)]
        self.values = {key: value for each in self._folders for key, value in _read_values(each).items()}
        self._implied_class = None if self.class_name else _implied_class(folder)
        if self._implied_class:
            self.values["tokenizer_class"] = self._implied_class

    def portable_files(self) -> dict[str, bytes]:
        """Returns files, by name, that give these settings in one folder and without a config.json."""
        folder = self._folders[0]
        if not self._implied_class and self.files == _settings_files(folder):
            return {path.relative_to(folder).as_posix(): path.read_bytes() for path in self.files}
        values = {key: value for key, value in self.values.items() if key != "chat_template"}
        files = {template_file(name): text.encode() for name, text in self.chat_templates().items()}
        if (added := self._last_file("added_tokens.json")).exists():
            files[added.name] = added.read_bytes()
        return files | {"tokenizer_config.json": json.dumps(values, indent=2).encode() + b"\n"}

    @property
    def class_name(self) -> str:
        return str(self.values.get("tokenizer_class") or "").removesuffix("Fast")

    def switch(self, key: str) -> bool | None:
        value = self.values.get(key)
        require(value in (None, True, False), f"{self._naming(key)} is {value!r}, but must be true or false.")
        return None if value is None else bool(value)

    def special_id(self, role: str, vocabulary: Mapping[str, int], default: int | None) -> int | None:
        """Returns the id of the "bos" or "eos" token, or `default` if neither the settings nor the class name it."""
        if f"{role}_token" not in self.values:
            spelling = self.class_tokens().get(f"{role}_token")
            return vocabulary.get(spelling, default) if spelling else default
        return vocabulary.get(self.special_tokens().get(f"{role}_token", ""))

    def model_ids(self, role: str) -> list[int]:
        """Returns the "bos" or "eos" ids that the settings of a model in the same folder name."""
        named = (_read_json(self._last_file(name)).get(f"{role}_token_id") for name in _MODEL_FILES)
        flat = (token for each in named for token in (each if isinstance(each, list) else [each]))
        return [token for token in flat if isinstance(token, int)]

    def class_tokens(self) -> dict[str, str]:
        """Returns the spellings that transformers' class gives to the special tokens that the settings leave out."""
        return {key: token for key, token in _CLASS_TOKENS.get(self.class_name, {}).items() if key not in self.values}

    def special_tokens(self) -> dict[str, str]:
        """Returns the spellings of the special tokens that the settings name, by keys such as "eos_token"."""
        named = {key: value for key, value in self.values.items() if key.endswith("_token")}
        if isinstance(extra := self.values.get("extra_special_tokens"), dict):
            named |= extra
        return {key: spelling for key, value in named.items() if (spelling := _spelling(value))}

    def listed_special_tokens(self) -> list[str]:
        """Returns the spellings of the special tokens that have no key of their own."""
        lists = [self.values[key] for key in _TOKEN_LISTS if isinstance(self.values.get(key), list)]
        return list(dict.fromkeys(spelling for each in lists for token in each if (spelling := _spelling(token))))

    def chat_templates(self) -> dict[str, str]:
        """Returns the templates by name: "default", and others such as "tool_use" for chats with tools."""
        return next(filter(None, map(_read_templates, reversed(self._folders))), {})

    def sentinel_count(self) -> int:
        count = self.values.get("extra_ids")
        return count if isinstance(count, int) else 0

    def adds(self, role: str) -> bool | None:
        return self.switch(f"add_{role}_token")

    def added_tokens(self, vocabulary: Mapping[str, int], already_added: Mapping[str, int]) -> list[AddedToken]:
        """Returns the tokens that the settings add to the main file's `vocabulary`, or whose matching they change."""
        roles, listed = self.special_tokens(), self.listed_special_tokens()
        named = [*(roles[key] for key in _ROLES if key in roles), *roles.values(), *listed]
        tokens = {token.content: token for token in self._described_tokens()}
        taken = {*already_added.values(), *(token.id for token in tokens.values())}
        for content, number in _read_json(path := self._last_file("added_tokens.json")).items():
            require(type(number) is int, f"{path} gives {content!r} the id {number!r}, which is no whole number.")
            if number not in taken and content not in tokens and content not in already_added:
                tokens[content] = AddedToken(number, content, normalized=content not in named, special=False)
        tokens = {content: replace(each, special=each.special or content in named) for content, each in tokens.items()}
        free = max([*vocabulary.values(), *(token.id for token in tokens.values())], default=-1) + 1
        # A name such as pad_token alone does not make the vocabulary outgrow the model's. See `notices`.
        grows = any(content not in vocabulary and content not in tokens for content in listed)
        for content in named:
            if content not in tokens and content not in already_added and (grows or content in vocabulary):
                tokens[content] = AddedToken(vocabulary.get(content, free), content)
                free = max(free, tokens[content].id + 1)
        return sorted(tokens.values(), key=lambda token: token.id)

    def notices(self, vocabulary: Mapping[str, int], adds_bos: bool) -> list[str]:
        """Returns a notice for each setting that transformers applies and this library does not."""
        notices = [
            f"The tokenizer's {key} is {spelling!r}, to which none of its files gives an id, so it is plain text."
            for key, spelling in self.special_tokens().items()
            if spelling not in vocabulary
        ]
        if keys := [key for key in _NOT_APPLIED if self.values.get(key)]:
            notices.append(f"tokenizer_config.json sets {', '.join(keys)}, which is not applied to the ids.")
        if self.class_name == "LlamaTokenizer" and self.adds("bos") is None and not adds_bos:
            notices.append(
                "Texts get no BOS, though a LlamaTokenizer adds one in transformers 4. Set add_bos_token in "
                "tokenizer_config.json to choose."
            )
        return notices

    def _described_tokens(self) -> list[AddedToken]:
        tokens, described = [], self.values.get("added_tokens_decoder") or {}
        fault = f'{self._naming("added_tokens_decoder")} must map each id to an object with text as its "content".'
        require(isinstance(described, dict), fault)
        for number, entry in described.items():
            require(number.isdecimal() and isinstance(entry, dict) and _spelling(entry), fault)
            switches = {"special": False, "normalized": not entry.get("special")}
            switches |= {key: bool(entry[key]) for key in _TOKEN_SWITCHES if key in entry}
            tokens.append(AddedToken(int(number), entry["content"], **switches))
        return tokens

    def _naming(self, key: str) -> str:
        folder = next((each for each in reversed(self._folders) if key in _read_values(each)), self._folders[0])
        return f"{key} in {folder / 'tokenizer_config.json'}"

    def _last_file(self, name: str) -> Path:
        paths = [folder / name for folder in self._folders]
        return next((path for path in reversed(paths) if path.exists()), paths[0])


def template_file(name: str) -> str:
    """Returns the file in which transformers looks for the chat template of this name."""
    require(not set(name) & set("/\\\0"), f"The chat template named {name!r} cannot be saved under that name.")
    return "chat_template.jinja" if name == "default" else f"{NAMED_TEMPLATES}/{name}.jinja"


def find_main_file(name_or_path: str, tokenizer_type: str | None) -> Path:
    path = Path(os.path.expanduser(name_or_path))
    if os.path.isfile(path):
        return path
    require(
        path.suffix not in (".json", ".model") or os.path.isdir(path),
        f"--tokenizer {name_or_path}: there is no such file (looked for {os.path.abspath(path)}).",
    )
    folder = resolve_folder(name_or_path, (*_MAIN_FILES, "merges.txt", *SETTINGS_FILES, *_MODEL_FILES), "--tokenizer")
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


def _settings_files(folder: Path) -> list[Path]:
    return [path for name in SETTINGS_FILES for path in sorted(folder.glob(name)) if path.is_file()]


def _read_values(folder: Path) -> dict[str, Any]:
    config, older = _read_json(folder / "tokenizer_config.json"), _read_json(folder / "special_tokens_map.json")
    # transformers takes the list of added tokens for a sign that the older file is out of date.
    return older | config if "added_tokens_decoder" in config else config | older


def _read_templates(folder: Path) -> dict[str, str]:
    files = {path.stem: path for path in sorted(folder.glob(f"{NAMED_TEMPLATES}/*.jinja"))}
    if (default := folder / "chat_template.jinja").is_file():
        files["default"] = default
    if files:
        return {name: read_text(path) for name, path in files.items()}
    listed = _read_values(folder).get("chat_template")
    if isinstance(listed, list):
        listed = {each.get("name"): each.get("template") for each in listed if isinstance(each, dict)}
    named = listed if isinstance(listed, dict) else {"default": listed}
    return {name: template for name, template in named.items() if isinstance(template, str)}


def _implied_class(folder: Path) -> str | None:
    """Returns the class that config.json implies for a vocab.json, which does not itself say how to split a text."""
    if (folder / "tokenizer.json").exists() or not (folder / "vocab.json").exists():
        return None
    config = _read_json(folder / "config.json")
    is_qwen = str(config.get("model_type")).startswith(("qwen2", "qwen3"))
    return config.get("tokenizer_class") or (QWEN_CLASS if is_qwen else None)


def _spelling(token: object) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _read_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
