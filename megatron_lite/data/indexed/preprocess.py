"""Turning records into token files: one thread reads and writes, while a pool tokenizes the batches in between."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from tqdm import tqdm

from megatron_lite.config.data import MASK_SUFFIX
from megatron_lite.config.preprocess import PreprocessConfig
from megatron_lite.data.indexed.fields import FieldEncoder, keys_of
from megatron_lite.data.indexed.meta import DatasetMeta, TokenizerIdentity
from megatron_lite.data.indexed.resume_point import Output, ResumePoint
from megatron_lite.data.indexed.writer import DatasetWriter, explain_write_errors
from megatron_lite.data.readers.files import InputFile
from megatron_lite.data.readers.reader import Cursor, RecordReader
from megatron_lite.data.tokenizers.huggingface import speed_hint
from megatron_lite.data.tokenizers.tokenizer import Ids, Tokenizer, load_configured_tokenizer
from megatron_lite.utils.console import Notify
from megatron_lite.utils.errors import require
from megatron_lite.utils.machine import usable_cores

# A batch ends at whichever of these comes first. Two batches a worker are in memory at a time.
_BATCH_CHARACTERS = 1 << 19
_BATCH_RECORDS = 4096
_RESUME_POINT_SECONDS = 10.0
_LOG_SECONDS = 30.0  # between progress lines where there is no terminal
_HINT_TOKENS = 10_000_000  # below which speed is not worth a word

Item = TypeVar("Item")
Result = TypeVar("Result")


def preprocess(
    config: PreprocessConfig, show_progress: bool = False, notify: Notify = lambda notice: None
) -> list[Output]:
    keys, keys_flag = (keys_of(config), "--fields") if config.uses_fields else (config.json_keys, "--json-keys")
    reader = RecordReader(config.input, "--input", keys, keys_flag, config)
    tokenizer = load_configured_tokenizer(config)
    ending = _document_ending(config, tokenizer)
    read: Callable[[Cursor], Iterator[list[Any]]] = reader.texts
    encode: Callable[[list[Any]], Sequence[Sequence[Ids]]] = partial(
        _encode_columns, tokenizer, config.keeps_special_tokens
    )
    (only_special,) = tokenizer.encode_batch([""], config.keeps_special_tokens and not config.uses_fields)
    if config.uses_fields:
        fields = FieldEncoder(config, tokenizer)
        read, encode = partial(reader.read, fields.parts), fields.encode
    with explain_write_errors(config.output_prefix), ExitStack() as stack:
        files = _OutputFiles(config, tokenizer, reader.files, stack)
        start = files.begin(notify)
        with _progress_bar(reader.files, start, show_progress) as progress:
            reader.on_bytes_read = progress.update
            batches = _read_batches(reader, read(start))
            workers = config.workers or usable_cores()
            for cursor, columns in _map_in_order(lambda batch: (batch[0], encode(batch[1])), batches, workers):
                files.add(columns, len(only_special), ending)
                files.save_resume_point_if_due(cursor)
        _require_documents(config, reader, files.outputs)
        files.publish(_dataset_meta(config, tokenizer))
    hint = speed_hint(tokenizer) if files.outputs[0].tokens >= _HINT_TOKENS else None
    for notice in filter(None, [*tokenizer.notices, *reader.notices(), hint]):
        notify(notice)
    return files.outputs[:1] if config.uses_fields else files.outputs  # without the loss mask


class _OutputFiles:
    """The files of all keys, which share their resume points and are published together."""

    def __init__(
        self, config: PreprocessConfig, tokenizer: Tokenizer, inputs: Sequence[InputFile], stack: ExitStack
    ) -> None:
        self.outputs = [Output(prefix) for prefix in config.output_prefixes()]
        self._writers = [stack.enter_context(DatasetWriter(each.prefix, tokenizer.vocab_size)) for each in self.outputs]
        self._resume_point = ResumePoint([writer.folder for writer in self._writers], config, tokenizer, inputs)
        self._saved_at = time.monotonic()

    def begin(self, notify: Notify) -> Cursor:
        cursor, earlier = self._resume_point.load() or (Cursor(), [])
        pairs = zip(self._writers, earlier, strict=False)
        if earlier and all(writer.holds(output.documents, output.tokens) for writer, output in pairs):
            notify(f"Resuming an unfinished run after its first {earlier[0].documents:,} documents.")
            self.outputs = earlier
            self._keep_unfinished()
        elif self._resume_point.exists():
            notify("Starting afresh: the files or the flags have changed since an unfinished run.")
            self._resume_point.remove()
            cursor = Cursor()
        for writer, output in zip(self._writers, self.outputs, strict=True):
            writer.start(output.documents, output.tokens)
        return cursor

    def add(self, columns: Sequence[Sequence[Ids]], empty_length: int, ending: list[int]) -> None:
        for writer, output, encoded in zip(self._writers, self.outputs, columns, strict=True):
            # An empty text gets no document, not even one of special tokens.
            documents = [ids for ids in encoded if len(ids) > empty_length]
            writer.builder.add(documents, ending)
            output.documents, output.tokens = writer.builder.documents, writer.builder.tokens
            output.skipped += len(encoded) - len(documents)

    def save_resume_point_if_due(self, cursor: Cursor) -> None:
        if self._resume_point.is_possible and time.monotonic() - self._saved_at >= _RESUME_POINT_SECONDS:
            for writer in self._writers:
                writer.sync()
            self._resume_point.save(cursor, self.outputs)
            self._keep_unfinished()
            self._saved_at = time.monotonic()

    def publish(self, meta: DatasetMeta) -> None:
        for writer in self._writers:
            writer.finish(None if writer.prefix.name.endswith(MASK_SUFFIX) else meta)
        self._resume_point.remove()
        for writer in reversed(self._writers):  # a mask comes before its tokens
            writer.publish()

    def _keep_unfinished(self) -> None:
        for writer in self._writers:
            writer.keep_unfinished = True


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


def _dataset_meta(config: PreprocessConfig, tokenizer: Tokenizer) -> DatasetMeta:
    (ids,) = tokenizer.encode_batch(["a"], config.keeps_special_tokens)
    is_ended = config.add_eos_token if config.uses_fields else config.append_eod or ids[-1:] == [tokenizer.eos_id]
    return DatasetMeta(TokenizerIdentity.of(tokenizer), tokenizer.eos_id if is_ended else None, config.uses_fields)


def _require_documents(config: PreprocessConfig, reader: RecordReader, outputs: Sequence[Output]) -> None:
    advice = f"The first: {reader.first_faults[0]}" if reader.first_faults else "Check --input and --json-keys."
    keys = ["+".join(keys_of(config))] if config.uses_fields else config.json_keys
    for key, output in zip(keys, outputs, strict=False):
        require(
            output.documents,
            f"--input has no text under the key {key!r}, so nothing was written: it has {output.skipped:,} empty "
            f"records and {reader.cursor.bad:,} bad ones. {advice}",
        )


def _read_batches(reader: RecordReader, records: Iterator[list[Any]]) -> Iterator[tuple[Cursor, list[list[Any]]]]:
    """Yields the cursor after each batch, and the batch's rows. A row holds one record's texts or parts."""
    rows: list[list[Any]] = []
    characters = 0
    for row in records:
        rows.append(row)
        characters += sum(len(each) if isinstance(each, str) else len(str(each[0])) for each in row)
        if characters >= _BATCH_CHARACTERS or len(rows) >= _BATCH_RECORDS:
            yield reader.cursor, rows
            rows, characters = [], 0
    if rows:
        yield reader.cursor, rows


def _encode_columns(tokenizer: Tokenizer, add_special_tokens: bool, rows: list[list[str]]) -> list[Sequence[Ids]]:
    return [tokenizer.encode_bulk(texts, add_special_tokens) for texts in zip(*rows, strict=True)]


def _map_in_order(function: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Iterator[Result]:
    """Maps on a thread pool, with few items in flight. The pool's own map would read all items first."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _progress_bar(files: Sequence[InputFile], start: Cursor, show: bool) -> tqdm:
    sizes = [file.size or 0 for file in files]
    interval = 0.1 if sys.stderr.isatty() else _LOG_SECONDS
    return tqdm(
        total=None if any(file.size is None for file in files) else sum(sizes),
        initial=sum(sizes[: start.file]),
        unit="B",
        unit_scale=True,
        leave=False,
        disable=not show,
        delay=interval,
        mininterval=interval,
        maxinterval=2 * _LOG_SECONDS,
    )
