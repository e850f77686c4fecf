"""Times the way from token files to the first batch, against megatron-core's cold start. Imports are not counted."""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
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
    parser.add_argument("--documents", type=int, default=10_000_000, help="In the synthetic index.")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    # Each measurement gets a new process, in which megatron-core is already imported.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["megatron.core.datasets.gpt_dataset"])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        prefix = given.data_path or _write_index(Path(folder, "synthetic"), given.documents)
        epoch = open_datasets(DataConfig(data_path=(prefix,), split=SPLIT), SEQ_LENGTH, 1 << 31, SEED).train.per_epoch
        assert epoch is not None
        for epochs in (1, 10):
            times: dict[str, list[float]] = {"megatron-core": [], "native": [], "megatron": []}
            for _ in range(given.rounds):
                with tempfile.TemporaryDirectory() as cache:
                    times["megatron-core"].append(pool.submit(_theirs, prefix, epochs * epoch, cache).result())
                for order in ("native", "megatron"):
                    times[order].append(pool.submit(_ours, prefix, epochs * epoch, order).result())
            theirs, native, megatron = map(statistics.median, times.values())
            print(
                f"A run of {epochs * epoch:,} samples: megatron-core {theirs:.2f} s, ours {native:.2f} s, "
                f"ours with --data-order megatron {megatron:.2f} s.",
                flush=True,
            )


def _ours(prefix: str, samples: int, order: str) -> float:
    started = time.perf_counter()
    config = DataConfig(data_path=(prefix,), split=SPLIT, data_order=order)
    open_datasets(config, SEQ_LENGTH, 1 << 31, SEED, train_samples=samples).train.batch(range(BATCH))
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
