"""Trains a small model with AdamW and with Muon at three rates each, and prints when Muon reaches AdamW's loss."""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.balancing import train, write_tokenizer

_JOB = (
    "--num-layers 3 --hidden-size 96 --num-attention-heads 3 --ffn-hidden-size 256 --tie-embeddings --seq-length 128 "
    "--micro-batch-size 16 --global-batch-size 16 --lr-warmup-iters 20 --weight-decay 0.1 --adam-beta2 0.95 "
    "--device cpu --eval-interval 10 --eval-iters 8"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="JSON Lines with the key text.")
    parser.add_argument("valid", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rates", type=float, nargs="+", default=(1e-3, 3e-3, 1e-2))
    given = parser.parse_args()
    best: dict[str, dict[int, float]] = {}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        write_tokenizer(given.train, tokenizer := Path(folder, "tokenizer.json"))
        job = f"{_JOB} --train-data {given.train} --valid-data {given.valid} --tokenizer {tokenizer}"
        runs = {
            (name, rate): pool.submit(
                train,
                f"{job} --train-iters {given.steps} --optimizer {name} --lr {rate}",
                Path(folder, f"{name}{rate}"),
            )
            for name in ("adam", "muon")
            for rate in given.rates
        }
        for (name, rate), run in runs.items():
            curve = {int(row["step"]): row["valid_loss"] for row in run.result() if "valid_loss" in row}
            print(f"{name} at {rate}: valid loss {curve[given.steps]:.4f}", flush=True)
            if name not in best or curve[given.steps] < best[name][given.steps]:
                best[name] = curve
    goal = best["adam"][given.steps]
    reached = next((f"at step {step}" for step, loss in best["muon"].items() if loss <= goal), "never")
    print(f"AdamW's best run ends at {goal:.4f} after {given.steps} steps. Muon's best reaches that {reached}.")


if __name__ == "__main__":
    main()
