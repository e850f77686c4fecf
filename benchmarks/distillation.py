"""Trains one small student alone and from a teacher, on the same samples, and prints its validation cross-entropy."""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.balancing import train

_STUDENT = (
    "--num-layers 2 --hidden-size 64 --num-attention-heads 2 --ffn-hidden-size 192 --tie-embeddings --seq-length 128 "
    "--micro-batch-size 4 --global-batch-size 4 --lr 1e-2 --lr-warmup-iters 10 --lr-decay-style linear "
    "--weight-decay 0.1 --adam-beta2 0.95 --eval-iters 16"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="JSON Lines with the key text.")
    parser.add_argument("valid", type=Path)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--weights", type=float, nargs="+", default=(0.5, 1.0), help="Of the divergence.")
    given = parser.parse_args()
    job = f"{_STUDENT} --train-data {given.train} --valid-data {given.valid} --tokenizer {given.teacher}"
    students = {f"weight {each}": f"--teacher {given.teacher} --distillation-weight {each}" for each in given.weights}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = {
            name: pool.submit(train, f"{job} --train-iters {given.steps} {flags}", Path(folder, str(number)))
            for number, (name, flags) in enumerate((students | {"alone": ""}).items())
        }
        for name, run in runs.items():
            last = run.result()[-1]
            cross_entropy = last.get("valid_cross_entropy", last["valid_loss"])
            print(f"{name}: valid cross-entropy {cross_entropy:.4f}, perplexity {last['valid_ppl']:,.0f}", flush=True)


if __name__ == "__main__":
    main()
