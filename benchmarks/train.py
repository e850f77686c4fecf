"""Trains one model with megatron_lite and with its peers in turn, and prints tokens/s, memory and their ratios."""

import argparse
import statistics
import tempfile
from collections.abc import Sequence

import torch
import transformers

from benchmarks.contenders import Measurement, Work, matmul_flops, measure
from benchmarks.peers import model_class
from megatron_lite.cli.model_flags import MODEL_GROUPS, ModelFlags
from megatron_lite.config.architecture import Architecture
from megatron_lite.config.flags import parse_flags
from megatron_lite.models.families import FAMILIES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", help="After --: our flags in quotes, or a peer such as deepspeed:1.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", help="A preset and any size flags. Default: llama-56m, on GPU qwen2.5-1.5b.")
    for name in ("ranks", "seq-length", "micro-batch", "global-batch", "warm-up", "steps", "rounds"):
        parser.add_argument(f"--{name}", type=int)
    parser.set_defaults(**_defaults(parser.parse_args().device))
    given = parser.parse_args()
    shape = parse_flags(["--model", *given.model.split()], MODEL_GROUPS, "", "")
    model = ModelFlags(shape | {"seq_length": given.seq_length}).named_model()
    contenders = given.contenders or _usual_contenders(given.ranks)
    runs: dict[str, list[Measurement]] = {contender: [] for contender in contenders}
    ceilings = []
    with tempfile.TemporaryDirectory() as folder:
        write_model(model.config, folder)
        work = Work(folder, **{name: getattr(given, name) for name in Work.__annotations__ if name != "model"})
        for number in range(1, given.rounds + 1):
            ceilings.append(matmul_flops(work.device, work.ranks) / model.flops_per_token())
            for contender in contenders:
                runs[contender].append(measure(contender, work))
                print(f"round {number}: {contender}: {runs[contender][-1]}", flush=True)
    print(f"\n{given.model} on {work.device}, medians of {given.rounds} rounds")
    report(runs, "tokens/s")
    ceiling, speed = statistics.median(ceilings), statistics.median(run.rate for run in runs[contenders[0]])
    print(
        f"A large matmul's rate would give {ceiling:,.0f} tokens/s, of which the first reaches {speed / ceiling:.0%}."
    )


def report(runs: dict[str, list[Measurement]], unit: str) -> None:
    """Ratios are the first contender's figure over each row's. "paired" is the median of each round's own ratio."""
    speeds = {name: [run.rate for run in each] for name, each in runs.items()}
    memories = {name: statistics.median(run.peak_memory_mib for run in each) for name, each in runs.items()}
    first = next(iter(runs))
    print(f"{'':44}{unit:>10}{'range':>14}{'ratio':>7}{'paired':>7}{'peak MiB':>10}{'ratio':>7}{'loss':>10}")
    for name, each in speeds.items():
        speed, spread = statistics.median(each), f"{min(each):.4g}-{max(each):.4g}"
        paired = statistics.median(ours / theirs for ours, theirs in zip(speeds[first], each, strict=True))
        print(
            f"{name:44}{speed:10,.2f}{spread:>14}{statistics.median(speeds[first]) / speed:7.2f}{paired:7.2f}"
            f"{memories[name]:10,.0f}{memories[first] / memories[name]:7.2f}"
            f"{runs[name][-1].last_loss:10.5f}"
        )


def _defaults(device: str) -> dict[str, object]:
    if device == "cuda":
        sizes = {"seq_length": 1024, "micro_batch": 8, "global_batch": 128, "warm_up": 3, "steps": 5}
        return {"model": "qwen2.5-1.5b", "ranks": torch.cuda.device_count(), "rounds": 5} | sizes
    sizes = {"seq_length": 512, "micro_batch": 1, "global_batch": 8, "warm_up": 1, "steps": 2}
    return {"model": "llama-56m", "ranks": 2, "rounds": 5} | sizes


def _usual_contenders(ranks: int) -> Sequence[str]:
    return ["--dp 1", "transformers:compiled"] if ranks == 1 else [f"--dp {ranks}", "ddp", "fsdp2", "deepspeed:1"]


def write_model(config: Architecture, folder: str) -> None:
    stored = FAMILIES[config.family].export_config(config, None)
    torch.manual_seed(0)
    described = transformers.AutoConfig.for_model(stored.pop("model_type"), **stored)
    transformers.logging.disable_progress_bar()
    model_class(described).from_config(described).save_pretrained(folder)


if __name__ == "__main__":
    main()
