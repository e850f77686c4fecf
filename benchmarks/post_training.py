"""Runs one epoch of SFT or DPO with megatron_lite and with TRL's trainers in turn, and prints tokens/s and memory."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.contenders import SEED, Measurement, environment_and_flags, in_new_processes, is_ours
from benchmarks.peers.models import load_model
from benchmarks.peers.optimizers import CLIP, WEIGHT_DECAY
from benchmarks.train import report
from megatron_lite.data.tokenizers.tokenizer import load_tokenizer
from megatron_lite.distributed.device import peak_memory_mib
from megatron_lite.distributed.mesh import World
from megatron_lite.distributed.rank import Task
from megatron_lite.utils.errors import exiting_on_mistakes, require
from megatron_lite.utils.files import write_lines

_LR = 1e-5
_PEERS = ("trl", "trl:ahead", "trl:recompute")


@dataclass(frozen=True)
class Epoch:
    """The same model, examples and optimizer for every contender."""

    objective: str
    model: str
    device: str
    ranks: int
    micro_batch: int
    global_batch: int
    steps: int
    rows: list[dict[str, str]]
    lengths: list[int]  # of each example, or of both sequences of a pair


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "contenders",
        nargs="*",
        help="After --: our flags in quotes, or trl. trl:ahead computes DPO's reference ahead, as we do, and "
        "trl:recompute keeps TRL's default of gradient checkpointing.",
    )
    parser.add_argument("--objective", choices=("sft", "dpo"), required=True)
    parser.add_argument("--data", required=True, help="JSON Lines with dialogue and summary, such as DialogSum's.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    sizes = {"ranks": 2, "longest": 512, "micro_batch": 2, "global_batch": 16, "steps": 3, "rounds": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    given = vars(parser.parse_args())
    contenders, rounds = given.pop("contenders") or [f"--dp {given['ranks']}", "trl"], given.pop("rounds")
    for contender in contenders:
        require(is_ours(contender) or contender in _PEERS, f"'{contender}' is neither our flags nor one of {_PEERS}.")
    count = given["steps"] * given["global_batch"]
    rows, lengths = _examples(given.pop("data"), given["objective"], given["model"], given.pop("longest"), count)
    epoch = Epoch(**given, rows=rows, lengths=lengths)
    runs: dict[str, list[Measurement]] = {contender: [] for contender in contenders}
    for number in range(1, rounds + 1):
        for contender, measured in runs.items():
            measured.append(run := _run_ours(contender, epoch) if is_ours(contender) else _run_trl(contender, epoch))
            print(f"round {number}: {contender}: {run.rate:,.0f} tokens/s, {run.peak_memory_mib:,.0f} MiB", flush=True)
    report(runs, "tokens/s")


def _examples(data: str, objective: str, model: str, longest: int, count: int) -> tuple[list[Any], list[int]]:
    """Returns the first examples that neither side has to cut. A pair rejects the next dialogue's summary."""
    tokenizer, rows, lengths = load_tokenizer(model), [], []
    records = [json.loads(line) for line in Path(data).read_text(encoding="utf-8").splitlines()]
    for record, following in zip(records, [*records[1:], records[0]], strict=True):
        prompt, answers = record["dialogue"] + "\nSummary:", {"completion": " " + record["summary"]}
        if objective == "dpo":
            answers = {"chosen": answers["completion"], "rejected": " " + following["summary"]}
        sizes = [len(ids) + 1 for ids in tokenizer.encode_batch([prompt + answer for answer in answers.values()])]
        if max(sizes) <= longest:
            rows.append({"prompt": prompt, **answers})
            lengths.append(sum(sizes))
    require(len(rows) >= count, f"{data} has {len(rows)} examples of up to {longest} tokens, and {count} are needed.")
    return rows[:count], lengths[:count]


def _run_ours(contender: str, epoch: Epoch) -> Measurement:
    environment, own_flags = environment_and_flags(contender)
    with tempfile.TemporaryDirectory() as scratch:
        write_lines(data := Path(scratch, "data.jsonl"), epoch.rows)
        flags = (
            f"--objective {epoch.objective} --train-data {data} --metrics-file {scratch}/metrics --log-interval 1 "
            f"--max-source-length {max(epoch.lengths)} --max-target-length {max(epoch.lengths)} --seed {SEED} "
            f"--device {epoch.device} --micro-batch-size {epoch.micro_batch} --global-batch-size {epoch.global_batch} "
            f"--lr {_LR} --lr-decay-style constant --weight-decay {WEIGHT_DECAY} --clip-grad {CLIP}"
        )
        command = [sys.executable, "-m", "megatron_lite", "finetune", "--load", epoch.model, *flags.split(), *own_flags]
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
        rows = [json.loads(line) for line in Path(scratch, "metrics").read_text().splitlines()]
    reference = re.findall(r"^The reference has scored \S+ pairs in (\S+) s", output, re.MULTILINE)
    require(len(reference) == (epoch.objective == "dpo"), "The run did not say how long its reference took.")
    seconds = sum(row["step_time_s"] for row in rows) + sum(float(each.replace(",", "")) for each in reference)
    mean_loss = sum(row["loss"] for row in rows) / len(rows)
    return Measurement(sum(epoch.lengths) / seconds, rows[-1]["peak_memory_mib"], mean_loss)


def _run_trl(contender: str, epoch: Epoch) -> Measurement:
    task = Task(partial(_train_with_trl, contender.partition(":")[2], epoch), epoch.ranks, epoch.device)
    rates, memories, losses = zip(*in_new_processes(task), strict=True)
    return Measurement(min(rates), max(memories), losses[0])


def _train_with_trl(option: str, epoch: Epoch, world: World) -> tuple[float, float, float]:
    """Returns tokens/s over the steps and a reference that is computed ahead, the peak memory and the mean loss."""
    os.environ.update(RANK=str(world.rank), LOCAL_RANK=str(world.rank), WORLD_SIZE=str(epoch.ranks))
    os.environ.update(LOCAL_WORLD_SIZE=str(epoch.ranks), MASTER_ADDR="127.0.0.1")
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    import datasets
    import transformers
    import trl

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    spans: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_epoch_begin(self, *arguments: Any, **keywords: Any) -> None:
            spans.append(-time.perf_counter())

        def on_epoch_end(self, *arguments: Any, **keywords: Any) -> None:
            world.group.barrier()
            spans.append(time.perf_counter())

    def timed_reference(*arguments: Any, compute: Any = trl.DPOTrainer._precompute_ref_logps) -> Any:
        started = time.perf_counter()
        dataset = compute(*arguments)
        spans.append(time.perf_counter() - started)
        return dataset

    scratch = tempfile.TemporaryDirectory()
    with scratch, mock.patch.object(trl.DPOTrainer, "_precompute_ref_logps", timed_reference):
        trainer = _trl_trainer(option, epoch, str(world.group.first_value(scratch.name)), world)
        trainer.add_callback(Clock())
        trainer.remove_callback(transformers.PrinterCallback)
        loss = trainer.train().training_loss
        world.group.barrier()
    require(trainer.accelerator.num_processes == epoch.ranks, "TRL did not train on all ranks.")
    # Its own count has the rows that it repeats to fill its last step.
    return trainer._total_train_tokens / sum(spans), peak_memory_mib(world.device), loss


def _trl_trainer(option: str, epoch: Epoch, folder: str, world: World) -> Any:
    import datasets
    import transformers
    import trl

    load = partial(load_model, "trl", "", epoch.model, world.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(epoch.model)
    if world.rank == 0:  # on disk, where TRL's ranks share what they compute ahead
        datasets.Dataset.from_list(epoch.rows).save_to_disk(f"{folder}/data")
    world.group.barrier()
    data = {"train_dataset": datasets.load_from_disk(f"{folder}/data"), "processing_class": tokenizer}
    shared = {
        **{"output_dir": folder, "use_cpu": epoch.device == "cpu", "bf16": epoch.device == "cuda", "seed": SEED},
        **{"learning_rate": _LR, "lr_scheduler_type": "constant", "weight_decay": WEIGHT_DECAY},
        **{"max_grad_norm": CLIP, "optim": "adamw_torch_fused", "num_train_epochs": 1, "save_strategy": "no"},
        **{"report_to": "none", "disable_tqdm": True, "ddp_find_unused_parameters": False},
        "activation_checkpointing": option == "recompute",
    }
    if epoch.objective == "dpo":
        config = trl.DPOConfig(
            **shared,
            per_device_train_batch_size=epoch.micro_batch,
            gradient_accumulation_steps=epoch.global_batch // (epoch.micro_batch * epoch.ranks),
            precompute_ref_log_probs=option == "ahead",
        )
        return trl.DPOTrainer(load(), None if option == "ahead" else load(), config, **data)
    # Its rows have the room of ours, and its steps about as many tokens.
    room = epoch.micro_batch * max(epoch.lengths)
    rounds = -(-sum(epoch.lengths) // (room * epoch.ranks * epoch.steps))
    config = trl.SFTConfig(
        **shared, packing=True, max_length=room, per_device_train_batch_size=1, gradient_accumulation_steps=rounds
    )
    return trl.SFTTrainer(load(), config, **data)


if __name__ == "__main__":
    with exiting_on_mistakes():
        main()
