"""Finding a tokenizer's files, and reading the settings that lie beside them."""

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

    def __init__(self, folder: Path) -> None:
        self.files = [path for name in SETTINGS_FILES for path in sorted(folder.glob(name)) if path.is_file()]
        self._folder = folder
        config, older = _read_json(folder / "tokenizer_config.json"), _read_json(folder / "special_tokens_map.json")
        # transformers takes the list of added tokens for a sign that the older file is out of date.
        self.values = older | config if "added_tokens_decoder" in config else config | older

    @property
    def class_name(self) -> str:
        return str(self.values.get("tokenizer_class") or "").removesuffix("Fast")

    def switch(self, key: str) -> bool | None:
        value = self.values.get(key)
        require(value in (None, True, False), f"{self._naming(key)} is {value!r}, but must be true or false.")
        return None if value is None else bool(value)

    def special_id(self, role: str, vocabulary: Mapping[str, int], default: int | None) -> int | None:
        """The id of the "bos" or the "eos" token; `default` if the settings do not mention it."""
        if f"{role}_token" not in self.values:
            return default
        return vocabulary.get(self.special_tokens().get(f"{role}_token", ""))

    def model_ids(self, role: str) -> list[int]:
        """The "bos" or "eos" ids that the settings of a model in the same folder name."""
        named = (_read_json(self._folder / name).get(f"{role}_token_id") for name in _MODEL_FILES)
        flat = (token for each in named for token in (each if isinstance(each, list) else [each]))
        return [token for token in flat if isinstance(token, int)]

    def special_tokens(self) -> dict[str, str]:
        """Their spellings, by keys such as "eos_token"."""
        named = {key: value for key, value in self.values.items() if key.endswith("_token")}
        if isinstance(extra := self.values.get("extra_special_tokens"), dict):
            named |= extra
        return {key: spelling for key, value in named.items() if (spelling := _spelling(value))}

    def listed_special_tokens(self) -> list[str]:
        """The spellings of those that have no key of their own."""
        lists = [self.values[key] for key in _TOKEN_LISTS if isinstance(self.values.get(key), list)]
        return list(dict.fromkeys(spelling for each in lists for token in each if (spelling := _spelling(token))))

    def chat_templates(self) -> dict[str, str]:
        """By name. The usual one is "default", and transformers takes "tool_use" for chats with tools."""
        files = {path.stem: path for path in sorted(self._folder.glob(f"{NAMED_TEMPLATES}/*.jinja"))}
        if (default := self._folder / "chat_template.jinja").is_file():
            files["default"] = default
        if files:
            return {name: read_text(path) for name, path in files.items()}
        listed = self.values.get("chat_template")
        if isinstance(listed, list):
            listed = {each.get("name"): each.get("template") for each in listed if isinstance(each, dict)}
        named = listed if isinstance(listed, dict) else {"default": listed}
        return {name: template for name, template in named.items() if isinstance(template, str)}

    def sentinel_count(self) -> int:
        count = self.values.get("extra_ids")
        return count if isinstance(count, int) else 0

    def adds(self, role: str) -> bool | None:
        return self.switch(f"add_{role}_token")

    def added_tokens(self, vocabulary: Mapping[str, int], already_added: Mapping[str, int]) -> list[AddedToken]:
        """The tokens that the settings add to the main file's `vocabulary`, or whose matching they change."""
        roles, listed = self.special_tokens(), self.listed_special_tokens()
        named = [*(roles[key] for key in _ROLES if key in roles), *roles.values(), *listed]
        tokens = {token.content: token for token in self._described_tokens()}
        taken = {*already_added.values(), *(token.id for token in tokens.values())}
        for content, number in _read_json(path := self._folder / "added_tokens.json").items():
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
        """What transformers would take from these settings, and is not taken here."""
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
        return f"{key} in {self._folder / 'tokenizer_config.json'}"


def template_file(name: str) -> str:
    """Where transformers looks for the chat template of this name."""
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


def _spelling(token: object) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _read_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
