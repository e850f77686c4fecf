"""Measures the seconds and the private memory from token files to the first batch, beside megatron-core's cold start.

Imports are not counted. Private memory is the growth of RssAnon + RssShmem in /proc/PID/status, which leaves out mapped
files. Another process reads it every millisecond, so that it sees the peak of a build too.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from megatron_lite.config.data import DataConfig
from megatron_lite.data.indexed.dataset import HEADER
from megatron_lite.data.pretrain.splits import open_datasets

SEQ_LENGTH, VOCAB_SIZE, BATCH, SEED, SPLIT = 2048, 50_000, 32, 1234, "969,30,1"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-path", help="A prefix. Default: a synthetic index over a sparse file of tokens.")
    parser.add_argument("--documents", type=int, default=100_000_000, help="In the synthetic index.")
    parser.add_argument("--epochs", type=int, default=1, help="Of the planned run, on which Megatron's order depends.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true", help="Leave out megatron-core.")
    given = parser.parse_args()
    multiprocessing.set_forkserver_preload([] if given.no_peer else ["megatron.core.datasets.gpt_dataset"])
    with tempfile.TemporaryDirectory() as folder:
        prefix = given.data_path or _write_index(Path(folder, "synthetic"), given.documents)
        config = DataConfig(data_path=(prefix,), split=SPLIT, data_cache_path=folder)
        epoch = open_datasets(config, SEQ_LENGTH, 1 << 31, SEED).train.per_epoch
        assert epoch is not None
        samples = given.epochs * epoch
        results: dict[str, list[tuple[float, int]]] = defaultdict(list)
        for _ in range(given.rounds):
            for order in ("native", "megatron"):
                with tempfile.TemporaryDirectory(dir=folder) as cache:
                    ours = partial(_ours, prefix, samples, cache, order)
                    results[f"{order} order, empty cache"].append(_measure(partial(ours, 0)))
                    results[f"{order} order, warm cache"].append(_measure(partial(ours, 0)))
                    if order == "native":
                        results["native order, into epoch 2"].append(_measure(partial(ours, epoch - BATCH // 2)))
            if not given.no_peer:
                with tempfile.TemporaryDirectory(dir=folder) as cache:
                    results["megatron-core, empty cache"].append(_measure(partial(_theirs, prefix, samples, cache)))
    print(f"A run of {samples:,} samples. The median time and the largest peak of {given.rounds} rounds:")
    for name, rounds in results.items():
        seconds, peaks = zip(*rounds, strict=True)
        print(f"{name:30}{statistics.median(seconds):8.2f} s{max(peaks) / 2**20:10,.0f} MiB private")


def _measure(work: Callable[[], float]) -> tuple[float, int]:
    """Returns the seconds that `work` reports from a new process, and the peak of the private bytes that it adds."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        process = pool.submit(os.getpid).result()
        before = peak = _private_bytes(process)
        running = pool.submit(work)
        while not running.done():
            peak = max(peak, _private_bytes(process))
            time.sleep(0.001)
        return running.result(), peak - before


def _private_bytes(process: int) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"^Rss(?:Anon|Shmem):\s+(\d+) kB", status, re.MULTILINE)))


def _ours(prefix: str, samples: int, cache: str, order: str, first: int) -> float:
    started = time.perf_counter()
    config = DataConfig(data_path=(prefix,), split=SPLIT, data_order=order, data_cache_path=cache)
    data = open_datasets(config, SEQ_LENGTH, 1 << 31, SEED, train_samples=samples)
    data.train.batch(range(first, first + BATCH))
    if data.valid:
        data.valid.batch(range(BATCH))
    return time.perf_counter() - started


def _theirs(prefix: str, samples: int, cache: str) -> float:
    """`cache` is empty. It is asked for no attention mask, which saves it time."""
    from megatron.core.datasets import helpers  # noqa: F401 (it would be imported while the clock runs)
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    started = time.perf_counter()
    config = GPTDatasetConfig(
        random_seed=SEED,
        sequence_length=SEQ_LENGTH,
        blend=([prefix], None),
        split=SPLIT,
        path_to_cache=cache,
        tokenizer=SimpleNamespace(vocab_size=VOCAB_SIZE, eod=0, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    train, _, _ = BlendedMegatronDatasetBuilder(GPTDataset, [samples, BATCH, BATCH], lambda: True, config).build()
    for position in range(BATCH):
        train[position]
    return time.perf_counter() - started


def _write_index(prefix: Path, documents: int) -> str:
    lengths = np.random.default_rng(0).lognormal(6, 1, documents).astype(np.int32) + 1
    ends = 2 * np.cumsum(lengths, dtype=np.int64)
    with open(f"{prefix}.idx", "wb") as index:
        index.write(HEADER.pack(b"MMIDIDX\0\0", 1, 8, documents, documents + 1))
        for array in (lengths, ends - 2 * lengths, np.arange(documents + 1)):
            array.tofile(index)
    with open(f"{prefix}.bin", "wb") as tokens:
        tokens.truncate(ends[-1])
    return str(prefix)


if __name__ == "__main__":
    main()
