"""Feeds damaged token files and hostile arguments to the C++ code, built with AddressSanitizer and UBSan.

Run it with `make fuzz`. It needs GCC on Linux. Any read out of bounds ends the run with the sanitizer's report.
"""

import argparse
import os
import random
import struct
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from contextlib import suppress
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
LIBRARY = ROOT / "build/fuzz/_native.so"
EDGES = [0, 1, 2, -1, 255, 2**31 - 1, -(2**31), 2**31, 2**32, 2**62, 2**63 - 1, -(2**63)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inside", choices=("canary", "fuzz"), help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.inside:
        native = load_sanitized()
        return read_out_of_bounds(native) if given.inside == "canary" else fuzz(native, given.rounds, given.seed)
    build()
    runtimes = [subprocess.getoutput(f"g++ -print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    settings = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    command = [sys.executable, "-m", "tests.data.fuzz", *sys.argv[1:], "--inside"]
    canary = subprocess.run([*command, "canary"], env=os.environ | settings, capture_output=True, text=True)
    assert "heap-buffer-overflow" in canary.stderr, f"The sanitizer missed a deliberate fault: {canary.stderr}"
    sys.exit(subprocess.run([*command, "fuzz"], env=os.environ | settings).returncode)


def build():
    import pybind11

    if LIBRARY.exists() and all(path.stat().st_mtime < LIBRARY.stat().st_mtime for path in ROOT.glob("csrc/*")):
        return
    LIBRARY.parent.mkdir(parents=True, exist_ok=True)
    flags = "-std=c++17 -O0 -g1 -shared -fPIC -fvisibility=hidden -D_GLIBCXX_ASSERTIONS"
    flags += " -fsanitize=address,undefined -fno-sanitize-recover=all"
    includes = [f"-I{folder}" for folder in (pybind11.get_include(), sysconfig.get_path("include"))]
    subprocess.run(["g++", *flags.split(), *includes, ROOT / "csrc/bindings.cpp", "-o", LIBRARY], check=True)


def load_sanitized():
    """The sanitizer guards the heap but not a memory map, so files are read into the heap here."""
    import megatron_lite.data

    spec = spec_from_file_location("megatron_lite.data._native", LIBRARY)
    native = megatron_lite.data._native = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(native)
    mapped = native.MappedFile
    native.MappedFile = lambda descriptor, size: np.frombuffer(mapped(descriptor, size), np.uint8).copy()
    return native


def read_out_of_bounds(native):
    lengths = np.lib.stride_tricks.as_strided(np.zeros(4, np.int32), (5,))
    native.first_misplaced_document(lengths, np.zeros(5, np.int64), 2)


def fuzz(native, rounds, seed):
    rng, outcomes = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(rounds):
            outcomes[f"damaged files {read_damaged_files(native, rng, Path(folder))}"] += 1
            for misuse in (misuse_sample_index, misuse_orders, misuse_builder):
                outcome = "refused"
                with suppress(IndexError, ValueError, native.DamagedIndex):
                    misuse(native, rng, Path(folder))
                    outcome = "served"
                outcomes[f"{misuse.__name__} {outcome}"] += 1
    print(f"No crash in {rounds:,} rounds:", *(f"{n:8,} {name}" for name, n in sorted(outcomes.items())), sep="\n")


def number(rng, usual):
    return rng.choice(EDGES) if rng.random() < 0.1 else rng.randrange(usual)


def read_damaged_files(native, rng, folder):
    """Anything but a UserError is a failure."""
    from megatron_lite.config.data import DataConfig
    from megatron_lite.data.indexed.dataset import IndexedDataset
    from megatron_lite.data.indexed.inspection import check_and_describe
    from megatron_lite.data.pretrain.splits import open_datasets
    from megatron_lite.utils.errors import UserError

    with open(folder / "c.bin", "w+b") as tokens, open(folder / "c.idx", "w+b") as index:
        builder = native.DatasetBuilder(tokens.fileno(), index.fileno(), rng.random() < 0.5, 100, 0, 0)
        builder.add([rng.choices(range(100), k=rng.randrange(9)) for _ in range(rng.randrange(9))])
        builder.finish()
    for _ in range(rng.randint(1, 2)):
        damage(rng, folder / rng.choice(["c.idx"] * 5 + ["c.bin"]))
    try:
        config = DataConfig(data_path=(str(folder / "c"),), split="1", data_order=rng.choice(["native", "megatron"]))
        train = open_datasets(config, rng.randint(1, 4), 100, 0).train
        train.batch(range(2 * train.per_epoch))
        check_and_describe(IndexedDataset(folder / "c"), None, None)
    except UserError:
        return "refused"
    return "served"


def damage(rng, path):
    content = bytearray(path.read_bytes())
    at = rng.choice([rng.randint(0, len(content)), 17, 18, 26, 34 + 4 * rng.randrange(20)])
    patch = struct.pack("<q", rng.choice([*EDGES, *range(12)]))[: rng.choice([1, 4, 8])]
    # Mostly in place, which keeps the size right and so reaches the later checks.
    content[at : at + rng.choice([len(patch)] * 6 + [0, len(content)])] = patch
    path.write_bytes(content)


def misuse_sample_index(native, rng, folder):
    """What a file that is overwritten after its check can do."""
    count = rng.randint(1, 4)
    tokens = np.zeros(rng.randrange(60), rng.choice([np.uint8, np.uint16, np.int32, np.int64]))
    lengths = np.array([number(rng, 20) for _ in range(count)], np.int64).astype(np.int32)
    offsets = np.array([number(rng, 40) for _ in range(count - (rng.random() < 0.1))], np.int64)
    native.first_misplaced_document(lengths, offsets, tokens.itemsize)
    parts = [rng.randrange(-1, 70) for _ in range(rng.randrange(3))]
    table = native.ShuffleTable(sum(parts) if rng.random() < 0.9 else number(rng, 99), rng.choice([4, 8]), 0)
    draws, pieces = rng.choice([native.Draws.split_mix, native.Draws.numpy])(rng.getrandbits(32)), []
    with open(folder / "scratch", "w+b") as scratch:
        table.write(parts, draws, lengths, rng.randrange(-1, 8), scratch.fileno(), pieces.append)
    content = np.frombuffer(b"".join(pieces), np.uint8).copy()
    for array in (offsets, lengths, content):
        if len(array) and rng.random() < 0.2:
            array[rng.randrange(len(array))] = np.array(rng.choice(EDGES)).astype(array.dtype)
    table.items(content, [number(rng, 9)])
    if rng.random() < 0.3:
        table.documents(content, lengths, number(rng, 99), number(rng, 12))
    table.tokens(content, tokens, lengths, offsets, [number(rng, 99)], rng.choice([*range(-1, 12), 2**63 - 1]))


def misuse_orders(native, rng, folder):
    start = rng.randrange(-5, 5)
    native.shuffled_range(start, start + rng.randrange(-1, 20), rng.getrandbits(64))
    blend = native.HalvingBlend([number(rng, 20) for _ in range(rng.randrange(7))])
    blend.locate(number(rng, 99))
    blend.counts(number(rng, 99))
    shares = rng.choices([0.0, 0.3, 1.0, -1.0, float("nan"), float("inf")], k=rng.randrange(9))
    greedy = native.GreedyBlend(shares)
    greedy.locate(rng.randrange(-1, 50))
    greedy.counts(rng.randrange(-1, 50))
    native.permuted(number(rng, 9), number(rng, 99), rng.getrandbits(64))


def misuse_builder(native, rng, folder):
    with open(folder / "w.bin", "w+b") as tokens, open(folder / "w.idx", "w+b") as index:
        builder = native.DatasetBuilder(tokens.fileno(), index.fileno(), rng.random() < 0.5, number(rng, 999), 0, 0)
        builder.add([[number(rng, 9) for _ in range(rng.randrange(3))] for _ in range(2)], [0] * rng.randrange(2))
        builder.add_tokens(np.zeros(rng.randrange(2)))
        builder.add_lengths([number(rng, 2)])
        builder.finish([number(rng, 4) for _ in range(rng.randrange(3))])


if __name__ == "__main__":
    main()
