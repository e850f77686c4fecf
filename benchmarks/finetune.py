"""Tunes one T5 with megatron_lite and with transformers in turn, on the same batches, and prints examples/s."""

import argparse
from dataclasses import dataclass

from benchmarks.contenders import SEED, Measurement, Work, measure
from benchmarks.train import report
from megatron_lite.config.commands import FINETUNE
from megatron_lite.data.samples import Samples
from megatron_lite.training.finetuning import plan_finetuning


@dataclass(frozen=True)
class Tuning(Work):
    data: str

    def command(self) -> list[str]:
        fields = ["--source-field", "dialogue", "--target-field", "summary", "--source-prefix", "summarize: "]
        return ["finetune", "--train-data", self.data, *fields, "--max-source-length", str(self.seq_length)]

    def samples(self) -> Samples:
        flags = [*self.command()[1:], "--load", self.model, "--seed", str(SEED), "--device", "cpu"]
        return plan_finetuning(FINETUNE.resolve(flags)).open_data().train

    def rate(self, seconds: list[float]) -> float:
        """Batches differ in length, so every timed step counts."""
        return self.global_batch * len(seconds) / sum(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="Records with dialogue and summary, such as DialogSum's.")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    sizes = {"ranks": 2, "seq_length": 512, "micro_batch": 4, "global_batch": 8, "warm_up": 1, "steps": 4}
    for name, default in (sizes | {"rounds": 3}).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    given = vars(parser.parse_args())
    rounds, work = given.pop("rounds"), Tuning(**given)
    runs: dict[str, list[Measurement]] = {f"--dp {work.ranks}": [], "ddp": []}
    for number in range(1, rounds + 1):
        for contender, measured in runs.items():
            measured.append(measure(contender, work))
            print(f"round {number}: {contender}: {measured[-1]}", flush=True)
    report(runs, "examples/s")


if __name__ == "__main__":
    main()
