"""Trains one model with megatron_lite and with its peers in turn, and prints tokens/s, memory and their ratios."""

import argparse
import importlib.util
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace

import torch

from benchmarks.contenders import Measurement, Work, check_contender, is_ours, matmul_flops, measure
from benchmarks.link import Link, enter_link
from benchmarks.peers.models import huggingface_config, model_class
from megatron_lite.config.architecture import Architecture
from megatron_lite.config.commands import VERIFY
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.training.model_source import named_model
from megatron_lite.utils.errors import UserError, exiting_on_mistakes, require

_ON_LOOPBACK = " (loopback)"
_DENSE = "dense"  # ours, on a dense model of the same active size


def main() -> None:
    given = _parse_arguments()
    contenders = given.contenders or _usual_contenders(given.ranks)
    for contender in set(contenders) - {_DENSE}:
        check_contender(contender)
    link = enter_link(given.link) if given.link else None
    model = named_model(VERIFY.resolve(["--model", *given.model.split(), "--seq-length", str(given.seq_length)]))
    flops_per_token = model.flops_per_token()
    assert flops_per_token
    entries = _entries(contenders, link)
    runs: dict[str, list[Measurement]] = {name: [] for name in entries}
    ceilings = []
    with tempfile.TemporaryDirectory() as folder:
        write_model(model.config, folder)
        if _DENSE in entries:
            write_model(_dense_form(model.config), f"{folder}/dense")
            entries[_DENSE] = (f"--dp {given.ranks} --load {folder}/dense", link)
        work = Work(folder, **{name: getattr(given, name) for name in Work.__annotations__ if name != "model"})
        for number in range(1, given.rounds + 1):
            if not link:
                ceilings.append(matmul_flops(work.device, work.ranks) / flops_per_token)
            _run_round(number, entries, work, runs)
    if runs:
        over = f" over a {link.rate} link" if link else ""
        print(f"\n{given.model} on {work.device}{over}, medians of {given.rounds} rounds")
        report(runs, "tokens/s")
        if link:
            _report_hidden_shares(runs, work, link)
        else:
            _report_ceiling(runs, statistics.median(ceilings))
    failed = [name for name in entries if name not in runs]
    require(not failed, f"These contenders failed: {', '.join(failed)}.")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "contenders",
        nargs="*",
        help="After --: a peer such as deepspeed:1, our flags in quotes, or dense for our dense model of the same "
        "active size. VAR=value words before the flags set the environment, and PYTHONPATH=FOLDER runs another "
        "checkout.",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", help="A preset and any size flags. Default: llama-56m, on GPU qwen2.5-1.5b.")
    parser.add_argument(
        "--link",
        metavar="RATE",
        help="Join CPU ranks by a link of this rate, such as 1gbit. Ours also runs on loopback, which shows how much "
        "of its transfer time is hidden.",
    )
    for name in ("ranks", "seq-length", "micro-batch", "global-batch", "warm-up", "steps", "rounds"):
        parser.add_argument(f"--{name}", type=int)
    parser.set_defaults(**_defaults(parser.parse_args().device))
    given = parser.parse_args()
    require(min(given.steps, given.rounds) >= 1, "--steps and --rounds must be at least 1.")
    if given.link:
        require(given.device == "cpu", "--link cannot slow NCCL's transfers within a machine. Add --device cpu.")
        require(given.warm_up >= 1, "--link counts bytes from the end of the warm-up, so --warm-up must be at least 1.")
    return given


def _entries(contenders: Sequence[str], link: Link | None) -> dict[str, tuple[str, Link | None]]:
    """Each run of a round by its name in the table, with its contender and its link."""
    entries: dict[str, tuple[str, Link | None]] = {}
    for contender in contenders:
        entries[contender] = (contender, link)
        if link and is_ours(contender):
            entries[contender + _ON_LOOPBACK] = (contender, None)
    return entries


def _run_round(
    number: int, entries: dict[str, tuple[str, Link | None]], work: Work, runs: dict[str, list[Measurement]]
) -> None:
    """A contender that fails leaves `runs`, so that the others still get their figures."""
    for name in list(runs):
        contender, link = entries[name]
        try:
            run = measure(contender, work, link)
        except (UserError, RuntimeError) as error:
            if "ended by SIGTERM" in str(error):  # how the launcher passes on our own Ctrl-C or kill
                raise
            print(f"round {number}: {name} failed: {error}", flush=True)
            del runs[name]
        else:
            print(f"round {number}: {name}: {run.rate:,.0f} tokens/s, {run.peak_memory_mib:,.0f} MiB", flush=True)
            runs[name].append(run)


def _report_ceiling(runs: dict[str, list[Measurement]], ceiling: float) -> None:
    speed = statistics.median(run.rate for run in next(iter(runs.values())))
    print(
        f"A large matmul's rate would give {ceiling:,.0f} tokens/s, of which the first reaches {speed / ceiling:.0%}."
    )


def _report_hidden_shares(runs: dict[str, list[Measurement]], work: Work, link: Link) -> None:
    tokens = work.global_batch * work.seq_length
    for name, each in runs.items():
        step_bytes = statistics.median(run.step_bytes or 0 for run in each)
        if not step_bytes or name + _ON_LOOPBACK not in runs:
            continue
        shares = [
            link.hidden_share(step_bytes, tokens / slow.rate, tokens / fast.rate)
            for slow, fast in zip(each, runs[name + _ON_LOOPBACK], strict=True)
        ]
        print(
            f"{name}: a step sends {step_bytes / 1e6:,.2f} MB in {step_bytes / link.bytes_per_second:.2f} s, of which "
            f"{statistics.median(shares):.0%} is hidden (rounds: {min(shares):.0%} to {max(shares):.0%})."
        )


def report(runs: dict[str, list[Measurement]], unit: str) -> None:
    """Ratios are the first contender's figure over each row's. "paired" is the median of each round's own ratio."""
    speeds = {name: [run.rate for run in each] for name, each in runs.items()}
    memories = {name: statistics.median(run.peak_memory_mib for run in each) for name, each in runs.items()}
    first, width = next(iter(runs)), max(map(len, runs)) + 2
    print(f"{'':{width}}{unit:>10}{'range':>16}{'ratio':>7}{'paired':>7}{'peak MiB':>10}{'ratio':>7}{'loss':>10}")
    for name, each in speeds.items():
        speed, spread = statistics.median(each), f"{min(each):.5g}-{max(each):.5g}"
        paired = statistics.median(ours / theirs for ours, theirs in zip(speeds[first], each, strict=True))
        print(
            f"{name:{width}}{speed:10,.2f}{spread:>16}{statistics.median(speeds[first]) / speed:7.2f}{paired:7.2f}"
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
    if ranks == 1:
        return ["--dp 1", "transformers:compiled"]
    optional = ["deepspeed:1"] if importlib.util.find_spec("deepspeed") else []
    return [f"--dp {ranks}", "ddp", "fsdp2", *optional]


def _dense_form(config: DecoderConfig) -> DecoderConfig:
    require(config.num_experts, f"The contender {_DENSE} needs a --model with experts.")
    width = config.moe_router_topk * config.expert_width + config.moe_shared_expert_intermediate_size
    return replace(config, num_experts=0, ffn_hidden_size=width, qk_norm_across_heads=False)


def write_model(config: Architecture, folder: str) -> None:
    import transformers  # slow to import, and --link starts this program twice

    torch.manual_seed(0)
    described = huggingface_config(config)
    transformers.logging.disable_progress_bar()
    model_class(described).from_config(described).save_pretrained(folder)


if __name__ == "__main__":
    with exiting_on_mistakes():
        main()
