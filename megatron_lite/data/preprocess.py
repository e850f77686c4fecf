"""Records to token files: one thread reads and writes, while a pool tokenizes the batches in between."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from megatron_lite.config.preprocess import PreprocessConfig
from megatron_lite.data.dataset_writer import write_dataset
from megatron_lite.data.readers import find_input_files, read_records
from megatron_lite.data.tokenizer import Tokenizer, load_configured_tokenizer
from megatron_lite.errors import require

# A batch ends at whichever of these comes first. Two batches a worker are in memory at a time.
_BATCH_CHARACTERS = 1 << 18
_BATCH_RECORDS = 4096

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class Output:
    """What was written for one key."""

    prefix: str
    documents: int = 0
    tokens: int = 0
    skipped: int = 0  # empty texts


def preprocess(config: PreprocessConfig, show_progress: bool = False) -> list[Output]:
    files = find_input_files(config.input, "--input")
    tokenizer = load_configured_tokenizer(config)
    encode = partial(_encode_columns, tokenizer, _document_ending(config, tokenizer))
    outputs = [Output(config.prefix_for(key)) for key in config.json_keys]
    with ExitStack() as stack:
        builders = [stack.enter_context(write_dataset(output.prefix, tokenizer.vocab_size)) for output in outputs]
        progress = stack.enter_context(_progress_bar(files, show_progress))
        batches = _read_batches(files, config.json_keys, progress.update)
        for columns in _map_in_order(encode, batches, config.workers or _usable_cores()):
            for output, builder, encoded in zip(outputs, builders, columns, strict=True):
                documents = [ids for ids in encoded if ids]
                builder.add(documents)
                output.documents += len(documents)
                output.tokens += sum(map(len, documents))
                output.skipped += len(encoded) - len(documents)
        for key, output in zip(config.json_keys, outputs, strict=True):
            require(
                output.documents,
                f"--input {' '.join(config.input)} has no text under the key {key!r} ({output.skipped:,} records, "
                "all empty), so nothing was written. Check --input and --json-keys.",
            )
    return outputs


def _document_ending(config: PreprocessConfig, tokenizer: Tokenizer) -> list[int]:
    if not config.append_eod:
        return []
    require(
        tokenizer.eos_id is not None,
        f"--append-eod needs an end-of-sequence (EOS) token, and --tokenizer {config.tokenizer} has none. Name one as "
        '"eos_token" in a tokenizer_config.json beside the tokenizer, or drop --append-eod.',
    )
    assert tokenizer.eos_id is not None
    return [tokenizer.eos_id]


def _read_batches(
    files: Sequence[Path], keys: Sequence[str], on_bytes_read: Callable[[int], object]
) -> Iterator[list[list[str]]]:
    """Batches of rows, each of which holds a record's text for every key."""
    rows: list[list[str]] = []
    characters = 0
    for path in files:
        for record in read_records(path, on_bytes_read):
            rows.append([record.text(key, "--json-keys") for key in keys])
            characters += sum(map(len, rows[-1]))
            if characters >= _BATCH_CHARACTERS or len(rows) >= _BATCH_RECORDS:
                yield rows
                rows, characters = [], 0
    if rows:
        yield rows


def _encode_columns(tokenizer: Tokenizer, ending: list[int], rows: list[list[str]]) -> list[list[list[int]]]:
    """For each key, the ids of each document. An empty text gets none, not even the tokenizer's special tokens."""
    only_special = tokenizer.encode_batch([""])[0]
    return [
        [[] if ids == only_special else ids + ending for ids in tokenizer.encode_batch(texts)]
        for texts in zip(*rows, strict=True)
    ]


def _map_in_order(function: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Iterator[Result]:
    """Like the pool's own map, which however reads all items before it returns the first result."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _usable_cores() -> int:
    # A batch system may grant fewer cores than the machine has.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _progress_bar(files: Sequence[Path], show: bool) -> tqdm:
    total = sum(path.stat().st_size for path in files if path.is_file())
    # With disable=None, tqdm draws only on a terminal.
    return tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None if show else True)
