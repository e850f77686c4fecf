"""The programs that benchmarks/preprocess.py races. Each writes its files with megatron-core's builder.

    python -m benchmarks.preprocess_peers {classic,gigatoken} INPUT TOKENIZER_FILE PREFIX VOCAB_SIZE EOD_ID WORKERS

The last line of output is the seconds spent after the imports, of which torch's takes several.
"""

import json
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import sentencepiece
import tokenizers
from megatron.core.datasets import indexed_dataset

_DOCUMENTS_PER_TASK = 32
_encode: Callable[[str], list[int]]  # each worker's own


def main() -> None:
    peer, source, tokenizer, prefix = sys.argv[1:5]
    vocab_size, eod_id, workers = map(int, sys.argv[5:])
    started = time.perf_counter()
    builder = indexed_dataset.IndexedDatasetBuilder(f"{prefix}.bin", indexed_dataset.DType.optimal_dtype(vocab_size))
    for ids in (_classic if peer == "classic" else _gigatoken)(source, tokenizer, eod_id, workers):
        builder.add_document(ids, [len(ids)])
    builder.finalize(f"{prefix}.idx")
    print(time.perf_counter() - started)


def _classic(source: str, tokenizer: str, eod_id: int, workers: int) -> Iterator[Any]:
    """A pool of processes that parse and encode one document a call. Megatron also pays for transformers' wrapper."""
    with open(source, encoding="utf-8") as lines, multiprocessing.Pool(workers, _load, (tokenizer,)) as pool:
        for ids in pool.imap(_encode_line, lines, _DOCUMENTS_PER_TASK):
            ids.append(eod_id)
            yield ids


def _load(tokenizer: str) -> None:
    global _encode
    if tokenizer.endswith(".model"):
        _encode = sentencepiece.SentencePieceProcessor(model_file=tokenizer).encode
        return
    backend = tokenizers.Tokenizer.from_file(tokenizer)
    backend.no_truncation()
    _encode = lambda text: backend.encode(text).ids  # noqa: E731


def _encode_line(line: str) -> list[int]:
    return _encode(json.loads(line)["text"])


def _gigatoken(source: str, tokenizer: str, eod_id: int, workers: int) -> Iterator[Any]:
    """The whole file in one call, on all cores."""
    import awkward
    import gigatoken

    load = gigatoken.Tokenizer.from_sentencepiece if tokenizer.endswith(".model") else gigatoken.Tokenizer
    documents = load(tokenizer).encode_files(gigatoken.JsonlFileSource([source], field="text"))
    ends = np.cumsum(awkward.to_numpy(awkward.num(documents)))
    for ids in np.split(awkward.to_numpy(awkward.flatten(documents)), ends[:-1]):
        yield np.append(ids, eod_id)


if __name__ == "__main__":
    main()
