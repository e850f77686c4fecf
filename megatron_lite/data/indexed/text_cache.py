"""Tokenizes the text of --train-data into the cache as a run starts, to be read like any token files.

So it is shuffled, split and resumed by the same pure function, and no rank tokenizes another's samples in every step.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from megatron_lite.config.data import DataConfig, TextDataConfig, TokenizerConfig
from megatron_lite.config.preprocess import PreprocessConfig
from megatron_lite.data.indexed.cache import build_once, cache_folder
from megatron_lite.data.indexed.preprocess import preprocess
from megatron_lite.data.indexed.resume_point import file_stamp
from megatron_lite.data.indexed.writer import explain_write_errors
from megatron_lite.data.readers.files import find_input_files
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.utils.errors import require

_NOTICES = "notices.txt"  # every start repeats them, such as a count of skipped records
_RECIPE = 2  # raise it when the same text and flags would give other tokens


def with_tokenized(data: DataConfig, text: TextDataConfig, tokenizer: Tokenizer, notices: list[str]) -> DataConfig:
    """Returns the data settings with the paths of the text's token files, which it makes if the cache lacks them."""
    require(not (data.prefixes() or data.mock_data), "--train-data and token files both name the data. Give one.")
    require(
        not text.valid_data or data.split == DataConfig.split, "--valid-data takes the place of --split. Drop that."
    )
    train = _tokenized(text.train_data, "--train-data", data, text, tokenizer, notices)
    if not text.valid_data:
        return replace(data, data_path=(train,))
    valid = _tokenized(text.valid_data, "--valid-data", data, text, tokenizer, notices)
    return replace(data, train_data_path=(train,), valid_data_path=(valid,))


def _tokenized(
    names: Sequence[str], flag: str, data: DataConfig, text: TextDataConfig, tokenizer: Tokenizer, notices: list[str]
) -> str:
    flags = {name: value for name, value in asdict(text).items() if name in PreprocessConfig.options()}
    if not text.uses_fields:
        flags["fields"] = "text"
    files = find_input_files(names, flag, text.format)
    require(all(file.size is not None for file in files), f"{flag} must name files, as a resume reads them again.")
    content = [hashlib.sha256(path.read_bytes()).hexdigest() for path in tokenizer.files]
    key = hashlib.sha256(repr([_RECIPE, flags, content, *map(file_stamp, files)]).encode()).hexdigest()[:16]
    folder = cache_folder(data.data_cache_path) / key
    flags |= {name: getattr(data, name) for name in TokenizerConfig.options()}
    flags["tokenizer"] = data.tokenizer or tokenizer.name
    config = PreprocessConfig(input=tuple(names), output_prefix=Path(files[0].path).name, **flags)
    with explain_write_errors(folder):
        build_once(folder, partial(_tokenize_into, config))
        notices += [line for line in (folder / _NOTICES).read_text().splitlines() if line not in tokenizer.notices]
    return str(folder / config.output_prefixes()[0])


def _tokenize_into(config: PreprocessConfig, folder: Path) -> None:
    folder.mkdir()
    notices: list[str] = []
    preprocess(replace(config, output_prefix=str(folder / config.output_prefix)), True, notices.append)
    (folder / _NOTICES).write_text("".join(f"{notice}\n" for notice in notices))
