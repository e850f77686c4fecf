"""Trains a small mixture of experts with each kind of balancing, and prints its loss and how uneven its load is."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tokenizers

KINDS = {
    "none": "--moe-aux-loss-coeff 0",
    "each sample": "--moe-router-load-balancing-type seq_aux_loss",
    "global batch": "--moe-router-load-balancing-type global_aux_loss",
    "bias": "--moe-aux-loss-coeff 0 --moe-router-score-function sigmoid --moe-router-enable-expert-bias",
}
_VOCABULARY, _LAST_STEPS = 2048, 50
_JOB = (
    "--num-layers 3 --hidden-size 96 --num-attention-heads 3 --ffn-hidden-size 96 --tie-embeddings --num-experts 16 "
    "--seq-length 128 --micro-batch-size 16 --global-batch-size 16 --lr 3e-3 --lr-warmup-iters 20 --device cpu "
    "--log-interval 1 --eval-interval 1000000 --eval-iters 40"
)


def write_tokenizer(text: Path, path: Path) -> None:
    """Trains a small vocabulary, with which the experts and not the output layer are most of the model."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    documents = (json.loads(line)["text"] for line in text.read_text().splitlines())
    tokenizer.train_from_iterator(documents, _VOCABULARY, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(path))


def train(flags: str, metrics: Path) -> list[dict[str, float]]:
    command = [sys.executable, "-m", "megatron_lite", "pretrain-llama", *flags.split(), "--metrics-file", str(metrics)]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.DEVNULL, check=True)
    return [json.loads(line) for line in metrics.read_text().splitlines()]


def summary(rows: list[dict[str, float]]) -> str:
    last = [row for row in rows if "loss" in row][-_LAST_STEPS:]
    imbalance, idle = ([row[key] for row in last] for key in ("expert_imbalance", "idle_experts"))
    return (
        f"valid loss {rows[-1]['valid_loss']:.4f}, busiest expert {statistics.mean(imbalance):.2f}x "
        f"(at most {max(imbalance):.2f}x), idle experts {statistics.mean(idle):.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="JSON Lines with the key text.")
    parser.add_argument("valid", type=Path)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=2)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        write_tokenizer(given.train, tokenizer := Path(folder, "tokenizer.json"))
        job = f"{_JOB} --train-data {given.train} --valid-data {given.valid} --tokenizer {tokenizer}"
        runs = {
            (kind, seed): pool.submit(
                train, f"{job} {flags} --train-iters {given.steps} --seed {seed}", Path(folder, f"{kind}{seed}")
            )
            for seed in range(given.seeds)
            for kind, flags in KINDS.items()
        }
        for (kind, seed), run in runs.items():
            print(f"{kind}, seed {seed}: {summary(run.result())}", flush=True)


if __name__ == "__main__":
    main()
