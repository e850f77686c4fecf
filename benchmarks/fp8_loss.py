"""Trains a small Llama in bf16 and in FP8 from the same weights and batches, and compares the final losses."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.balancing import train, write_tokenizer

_LAST_STEPS = 50
_JOB = (
    "--num-layers 4 --hidden-size 128 --num-attention-heads 4 --ffn-hidden-size 384 --tie-embeddings --seq-length 128 "
    "--micro-batch-size 8 --global-batch-size 8 --lr 2e-3 --lr-warmup-iters 20 --bf16 --log-interval 1 "
    "--eval-interval 1000000 --eval-iters 40"
)


def final_losses(flags: str, metrics: Path) -> tuple[float, float]:
    """Returns the mean training loss of the last steps, and the validation loss."""
    rows = train(flags, metrics)
    return statistics.mean([row["loss"] for row in rows if "loss" in row][-_LAST_STEPS:]), rows[-1]["valid_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="JSON Lines with the key text.")
    parser.add_argument("valid", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("recipes", nargs="*", default=["--fp8-format hybrid"], help="After --: FP8 flags, in quotes.")
    given = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(given.train, tokenizer := Path(folder, "tokenizer.json"))
        job = f"{_JOB} --train-iters {given.steps} --tokenizer {tokenizer} --data-cache-path {folder}"
        job += f" --train-data {given.train} --valid-data {given.valid}"
        baseline = final_losses(job, Path(folder, "bf16.jsonl"))
        print(f"bf16: training loss {baseline[0]:.4f}, validation loss {baseline[1]:.4f}", flush=True)
        for number, recipe in enumerate(given.recipes):
            losses = final_losses(f"{job} {recipe}", Path(folder, f"{number}.jsonl"))
            trained, valid = (
                f"{ours:.4f} ({ours / bf16 - 1:+.2%})" for ours, bf16 in zip(losses, baseline, strict=True)
            )
            print(f"{recipe}: training loss {trained}, validation loss {valid}", flush=True)


if __name__ == "__main__":
    main()
