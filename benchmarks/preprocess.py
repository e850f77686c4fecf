"""Times preprocessing, as a whole process, against Megatron's classic loop and gigatoken, and compares the files."""

import argparse
import filecmp
import importlib.util
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

# The kernel's figure for a child's memory includes this process, which therefore loads no tokenizer itself.
_DESCRIBE = """
import sys
from megatron_lite.data.tokenizers.tokenizer import load_tokenizer
tokenizer = load_tokenizer(sys.argv[1])
print(tokenizer.files[0], tokenizer.vocab_size, tokenizer.eos_id, sep="\\n")
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mb: float
    failed: bool
    last_line: str


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="JSON Lines with the key text, none of it empty. Default: made-up words.")
    parser.add_argument("--megabytes", type=int, default=200, help="Of made-up words.")
    parser.add_argument("--tokenizer", nargs="+", default=["HuggingFaceTB/SmolLM2-135M"])
    parser.add_argument("--python", nargs="+", default=[sys.executable], help="One for each version of tokenizers.")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--scale", type=int, help="Also give the first Python the input this many times over.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = given.data or _write_words(Path(folder, "words.jsonl"), given.megabytes)
        for tokenizer in given.tokenizer:
            _race(data, tokenizer, Path(folder), given)


def _race(data: str, tokenizer: str, folder: Path, given: argparse.Namespace) -> None:
    megabytes, workers = os.path.getsize(data) / 1e6, str(given.workers)
    file, vocab_size, eod_id = _ask(sys.executable, _DESCRIBE, tokenizer).splitlines()
    print(f"{tokenizer}: {megabytes:,.0f} MB, {workers} workers", flush=True)

    def peer(name: str) -> Run:
        flags = [name, data, file, str(folder / name), vocab_size, eod_id, workers]
        return _measure([sys.executable, "-m", "benchmarks.preprocess_peers", *flags])

    def ours(python: str, copies: int) -> Run:
        flags = ["--output-prefix", str(folder / "ours"), "--tokenizer", file, "--append-eod", "--workers", workers]
        return _measure([python, "-m", "megatron_lite", "preprocess", "--input", *[data] * copies, *flags])

    def report(name: str, run: Run, prefix: str, is_peer: bool = False) -> None:
        if run.failed:
            print(f"  {name:20} failed: {run.last_line[:200]}")
            return
        pairs = [(folder / f"{prefix}.{end}", folder / f"classic.{end}") for end in ("bin", "idx")]
        filecmp.clear_cache()
        files = "same files" if all(filecmp.cmp(*pair, shallow=False) for pair in pairs) else "OTHER FILES"
        imports = f", {float(run.last_line):.1f} s after imports" if is_peer else ""
        print(
            f"  {name:20}{run.seconds:6.1f} s {megabytes / run.seconds:6.1f} MB/s "
            f"{classic.seconds / run.seconds:6.2f}x {run.peak_mb:6,.0f} MB  {files}{imports}",
            flush=True,
        )

    classic = peer("classic")
    if classic.failed:
        sys.exit(f"The classic loop failed: {classic.last_line}")
    report("classic loop", classic, "classic", is_peer=True)
    if importlib.util.find_spec("gigatoken"):
        report("gigatoken", peer("gigatoken"), "gigatoken", is_peer=True)
    runs = []
    for python in given.python:
        runs.append(ours(python, 1))
        version = _ask(python, "import tokenizers; print(tokenizers.__version__)").strip()
        report(f"tokenizers {version}", runs[-1], "ours_text_document")
    if given.scale:
        large = ours(given.python[0], given.scale)
        print(
            f"  {given.scale} times the input: {large.seconds:.1f} s ({large.seconds / runs[0].seconds:.1f} times), "
            f"peak {large.peak_mb:,.0f} MB. {large.last_line if large.failed else ''}"
        )


def _ask(python: str, program: str, *arguments: str) -> str:
    return subprocess.check_output([python, "-c", program, *arguments], text=True)


def _measure(command: list[str]) -> Run:
    """The memory is that of the largest single process."""
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, status
        output.seek(0)
        return Run(seconds, usage.ru_maxrss * 1024 / 1e6, status != 0, ["", *output.read().splitlines()][-1])


def _write_words(path: Path, megabytes: int) -> str:
    """Words with Zipf's frequencies. No document repeats, and rare words keep a tokenizer's cache honest."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(300_000)]
    frequencies = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            text = " ".join(rng.choices(words, cum_weights=frequencies, k=rng.randint(50, 1500)))
            print(json.dumps({"text": text}), file=file)
    return str(path)


if __name__ == "__main__":
    main()
