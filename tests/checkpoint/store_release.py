"""Stores what a release writes, so that later releases can be held to it: python -m tests.checkpoint.store_release

Run it once for each release, which gets a folder in formats/. `test_releases.py` resumes the runs in all of those.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import tokenizers
from packaging.version import Version

from tests.commands import ROOT
from tests.tuning import pairs, records, with_tokenizer, write

FORMATS = Path(__file__).parent / "formats"
STORED_STEP = 2

_MODEL = (
    "--num-layers 1 --hidden-size 4 --num-attention-heads 2 --num-key-value-heads 1 --ffn-hidden-size 4 "
    "--tie-embeddings --init-method-std 0.2"
)
_TRAINING = "--device cpu --train-iters 5 --lr 0.05 --adam-eps 0.01 --log-interval 1"
_PRETRAINING = f"pretrain-llama {_TRAINING} --seq-length 8 --split 1 --eval-iters 0 --global-batch-size 4"
_FINETUNING = f"finetune {_TRAINING} --load base --finetune --global-batch-size 2"
CORPORA = (
    "preprocess --input first.jsonl --json-keys source --tokenizer tokenizer --append-eod --output-prefix corpus",
    "preprocess --input second.jsonl --fields [source],target --tokenizer tokenizer --output-prefix corpus",
)
# By the release that could first make them. Together they store every kind of tensor, file and state.
RUNS = {
    "0.1.0": {
        "corpora": f"{_PRETRAINING} --load base --finetune "
        "--data-path 2 corpus_source_document 1 corpus_fields_document",
        "lora": f"{_FINETUNING} --train-data first.jsonl --lora-rank 1",
    },
    "0.2.0": {
        "experts": f"{_PRETRAINING} {_MODEL} --vocab-size 97 --data-path corpus_source_document --num-experts 3 "
        "--moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.1 "
        "--moe-router-load-balancing-type global_aux_loss --optimizer muon --step-batch-size-schedule '0:2 16:4' "
        "--lr-decay-style WSD --lr-wsd-decay-iters 2 --skip-outlier-sigmas 6 --ep 2",
        "new-tokens": f"{_FINETUNING} --train-data 3 first.jsonl 1 second.jsonl --lora-rank 1 --tokenizer larger",
        "dpo": f"{_FINETUNING} --train-data pairs.jsonl --objective dpo --optimizer sgd",
        "distillation": f"{_PRETRAINING} {_MODEL} --tokenizer tokenizer --teacher base --seed 1 --optimizer adam8bit "
        "--data-path corpus_source_document",
        "t5": f"pretrain-t5 {_TRAINING} --num-layers 1 --hidden-size 2 --num-attention-heads 1 --head-size 2 "
        "--ffn-hidden-size 4 --vocab-size 200 --tie-embeddings --attention-dropout 0 --seq-length 16 --split 1 "
        "--eval-iters 0 --global-batch-size 2 --data-path corpus_source_document",
    },
}


def store_release(checkout):
    version = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["version"]
    with tempfile.TemporaryDirectory() as scratch:  # checkpoints record paths, which then exist on no machine
        _write_files(checkout, version, Path(scratch))
        shutil.copytree(scratch, FORMATS / f"release-{version}", ignore=shutil.ignore_patterns(".lock"))


def _write_files(checkout, version, folder):
    def run(command):
        arguments = [sys.executable, "-m", "megatron_lite", *shlex.split(command)]
        subprocess.run(arguments, cwd=folder, env=os.environ | {"PYTHONPATH": str(checkout)}, check=True)

    _write_inputs(folder)
    for command in CORPORA:
        run(command)
    run(f"{_PRETRAINING} {_MODEL} --tokenizer tokenizer --mock-data --train-iters 0 --no-save-optim --save base")
    groups = [lines for since, lines in RUNS.items() if Version(since) <= Version(version)]
    runs = {name: line for lines in groups for name, line in lines.items()}
    (folder / "commands.json").write_text(json.dumps(runs, indent=1) + "\n")
    for name, command in runs.items():
        run(f"{command} --save runs/{name} --exit-interval {STORED_STEP}")
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copytree(folder / "runs" / name, f"{scratch}/run")
            run(f"{command} --save {copy} --metrics-file runs/{name}.jsonl")


def _write_inputs(folder):
    with tempfile.TemporaryDirectory() as empty:
        with_tokenizer(empty, folder / "tokenizer")
        with_tokenizer(empty, folder / "larger")
    larger = tokenizers.Tokenizer.from_file(str(folder / "larger/tokenizer.json"))
    larger.add_tokens(["<tool>"])
    larger.save(str(folder / "larger/tokenizer.json"))
    write(folder / "first.jsonl", records(12))
    write(folder / "second.jsonl", [row | {"target": f"{row['target']} <tool>"} for row in records(6, seed=1)])
    write(folder / "pairs.jsonl", pairs(6))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", nargs="?", type=Path, default=ROOT, help="that of the release, if it is another")
    store_release(parser.parse_args().checkout.resolve())
