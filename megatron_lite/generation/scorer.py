"""Generates for a split's examples, scores the text, and writes predictions and results."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.data.samples import Samples
from megatron_lite.data.sft.dataset import SftDataset
from megatron_lite.data.sft.example import SftExample
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.generation.generator import Generator, ShardedModel
from megatron_lite.generation.metrics import SCORE_NAMES, count, summarize
from megatron_lite.utils.files import write_lines


@dataclass(frozen=True)
class Scorer:
    metrics: tuple[str, ...]
    generator: Generator
    tokenizer: Tokenizer
    folder: Path | None
    examples: str  # a fingerprint of those to evaluate on

    @property
    def names(self) -> list[str]:
        return [name for metric in self.metrics for name in SCORE_NAMES[metric]]

    def describe(self) -> str:
        return f"{self.metrics} of {self.examples} by {self.generator.config}"

    def score(
        self, runner: ShardedModel, samples: Samples, positions: range, batch_size: int, label: str
    ) -> dict[str, float]:
        """Returns the scores of these samples. Every rank calls this, and each replica scores what it has generated."""
        if not self.metrics:
            return {}
        assert isinstance(samples, SftDataset)
        examples = [samples.at(position) for position in positions]
        prompts = {number: example.source for number, example in enumerate(examples)}
        local = {}
        for number, tokens in self.generator.generate(runner, prompts, batch_size).items():
            text = answer_text(tokens, self.generator, self.tokenizer).strip()
            local[number] = text, count(self.metrics, text, examples[number].target_text, examples[number].task)
        gathered = runner.mesh.dp_cp.merge_entries(local)
        scored = [(example, *gathered[number]) for number, example in enumerate(examples)]
        if self.folder and runner.mesh.world.rank == 0:
            rows = (self._prediction_row(example, text) for example, text, _ in scored)
            write_lines(self.folder / f"predictions-{label}.jsonl", rows)
        return summarize([(example.task, example.dataset, counts) for example, _, counts in scored])

    def write_results(self, step: int, scores: Mapping[str, float]) -> None:
        if self.folder:
            write_lines(self.folder / f"results-step-{step}.json", [{"step": step, **scores}])

    def _prediction_row(self, example: SftExample, prediction: str) -> dict[str, str]:
        row = {"task": example.task, "dataset": example.dataset} if example.task else {}
        source = self.tokenizer.decode(example.source.tolist())
        return row | {"source": source, "reference": example.target_text, "prediction": prediction}


def answer_text(tokens: list[int], generator: Generator, tokenizer: Tokenizer) -> str:
    return tokenizer.decode([token for token in tokens if token not in generator.stop_ids])
