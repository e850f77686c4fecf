"""From the flags of fine-tuning to its training, validation and test samples."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from megatron_lite.config.sft import InstructionConfig, SftDataConfig
from megatron_lite.data.pretrain.sources import short_names
from megatron_lite.data.pretrain.splits import Datasets
from megatron_lite.data.sft.chat.template import Chat
from megatron_lite.data.sft.dataset import SftDataset
from megatron_lite.data.sft.encoder import SftEncoder
from megatron_lite.data.sft.example import SftExample
from megatron_lite.data.sft.examples import ExampleReader, TextExample
from megatron_lite.data.sft.instructions import InstructionTasks
from megatron_lite.data.sft.mix import ExampleMix
from megatron_lite.data.sft.preferences import PreferenceReader
from megatron_lite.data.sft.summary import cut_notices, describe_examples, describe_mix
from megatron_lite.data.shuffle import shuffled_indices
from megatron_lite.utils.errors import require

SPLITS = ("train", "valid", "test")

Example = TypeVar("Example")


def open_sft_splits(
    config: SftDataConfig,
    tasks: InstructionConfig,
    reader: ExampleReader,
    encoder: SftEncoder,
    seed: int,
    notices: list[str],
) -> dict[str, SftDataset]:
    """Returns the splits that have examples."""
    names_files = config.train_data or config.valid_data or config.test_data
    require(not (names_files and tasks.data_dir), "--data-dir and files of records both name the data. Give one.")
    folders = InstructionTasks(tasks, config, notices) if tasks.data_dir else None
    opener = _SplitOpener(config, reader, encoder, seed, notices)
    splits = {}
    for split in SPLITS:
        samples = opener.from_tasks(split, folders) if folders else opener.from_files(split)
        if samples.examples:
            splits[split] = samples
            notices += cut_notices(samples, split)
    require(splits, "There are no examples. Give --train-data FILE, --valid-data FILE to only evaluate, or --data-dir.")
    return splits


def as_datasets(splits: Mapping[str, SftDataset]) -> Datasets:
    train, valid = splits.get("train") or SftDataset((), has_encoder=False), splits.get("valid")
    summary = []
    for split, samples in splits.items():
        summary += [f"{split}: {describe_examples(samples)}", *describe_mix(samples)]
    data = Datasets(train, valid, splits.get("test"), None, fingerprint=train.fingerprint(), summary=summary)
    if not (valid and valid.sources):
        return data
    by_name = {
        name: replace(valid, examples=valid.examples[numbers.start : numbers.stop], sources={})
        for name, numbers in valid.sources.items()
    }
    starts = [numbers.start for numbers in valid.sources.values()]
    return replace(data, valid_sources=dict(by_name), locate_valid=partial(_locate, starts))


def _locate(starts: Sequence[int], position: int) -> tuple[int, int]:
    source = bisect.bisect_right(starts, position) - 1
    return source, position - starts[source]


@dataclass(frozen=True)
class _SplitOpener:
    config: SftDataConfig
    reader: ExampleReader
    encoder: SftEncoder
    seed: int
    notices: list[str]

    def from_tasks(self, split: str, folders: InstructionTasks) -> SftDataset:
        # Evaluation has the same examples under every seed, so that runs can be compared.
        examples = folders.examples("dev" if split == "valid" else split, self.seed if split == "train" else 0)
        # The first so many would all be of the first dataset.
        kept = sorted(shuffled_indices(len(examples), "limit")[: self._limit(split)])
        return self._dataset(split, self._encoded(split, [examples[index] for index in kept]))

    def from_files(self, split: str) -> SftDataset:
        sources, flag, limit = self.config.sources(split), f"--{split}-data", self._limit(split)
        names, weights = [name for _, name in sources], tuple(weight for weight, _ in sources if weight)
        if len(names) < 2 or not (weights or split == "valid"):
            examples = self._read(split, names, flag, limit) if names else []
            require(examples or not names, f"{flag} {' '.join(names)} holds no examples.")
            return self._dataset(split, examples)
        parts = {}
        for name, short_name in zip(names, short_names(names), strict=True):
            examples = self._read(split, [name], flag, limit, f"{flag} {name}")
            require(examples or not weights, f"{flag} {name} holds no examples.")
            if examples:
                parts[short_name] = examples
            elif limit == 0:
                self.notices.append(f"--max-eval-examples is used up before {flag} {name}, which is left out.")
            if limit and not weights:
                limit -= len(examples)
        require(parts, f"{flag} {' '.join(names)} holds no examples.")
        edges = itertools.pairwise([0, *itertools.accumulate(map(len, parts.values()))])
        ranges = dict(zip(parts, itertools.starmap(range, edges), strict=True))
        whole = replace(self._dataset(split, list(itertools.chain(*parts.values()))), sources=ranges)
        if not weights:
            return whole
        digests = [self._dataset(split, part).fingerprint() for part in parts.values()]
        require(len(set(digests)) == len(digests), f"{flag} names the same examples twice. Add up their weights.")
        return replace(whole, mix=ExampleMix(digests, weights))

    def _read(
        self, split: str, names: Sequence[str], flag: str, limit: int | None, label: str = ""
    ) -> list[SftExample]:
        """`label` begins each notice on these files, which by default the flag does."""

        def notify(notice: str) -> None:
            self.notices.append(f"{label or flag}: {notice}")

        if isinstance(self.reader, PreferenceReader):
            return self._fraction(split, self.reader.read_pairs(names, flag, limit, notify))
        config = self.config
        target = config.target_field if split == "train" else config.eval_target_field or config.target_field
        return self._encoded(split, self.reader.read(names, flag, target, limit, notify))

    def _encoded(self, split: str, examples: Sequence[TextExample | Chat]) -> list[SftExample]:
        examples = self._fraction(split, examples)
        if empty := sum(example.is_answer_empty for example in examples):
            self.notices.append(f"{empty:,} of the {len(examples):,} {split} examples have an empty target.")
        return self.encoder.encode(examples)

    def _fraction(self, split: str, examples: Sequence[Example]) -> list[Example]:
        count = self.config.n_dataset_fractions
        if not (split == "train" and examples and count):
            return list(examples)
        require(count <= len(examples), f"--n-dataset-fractions {count} is more than the {len(examples)} examples.")
        chosen = shuffled_indices(len(examples), self.seed, "fractions")[self.config.train_fraction_number :: count]
        return [examples[index] for index in sorted(chosen)]

    def _limit(self, split: str) -> int | None:
        return self.config.max_train_examples if split == "train" else self.config.max_eval_examples

    def _dataset(self, split: str, examples: Sequence[SftExample]) -> SftDataset:
        return SftDataset(examples, self.encoder.has_encoder, self.seed if split == "train" else None)
