"""From the flags of fine-tuning to its training, validation and test samples."""

from collections.abc import Mapping, Sequence

from megatron_lite.config.sft import InstructionConfig, SftDataConfig
from megatron_lite.data.pretrain.splits import Datasets
from megatron_lite.data.sft.chat.template import Chat
from megatron_lite.data.sft.dataset import SftDataset
from megatron_lite.data.sft.encoder import SftEncoder
from megatron_lite.data.sft.examples import ExampleReader, TextExample
from megatron_lite.data.sft.instructions import InstructionTasks
from megatron_lite.data.shuffle import shuffled_indices
from megatron_lite.utils.errors import require

SPLITS = ("train", "valid", "test")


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
    splits = {}
    for split in SPLITS:
        is_train, names = split == "train", getattr(config, f"{split}_data")
        limit = config.max_train_examples if is_train else config.max_eval_examples
        examples: Sequence[TextExample | Chat] = []
        if folders:
            # Evaluation has the same examples under every seed, so that runs can be compared.
            examples = folders.examples("dev" if split == "valid" else split, seed if is_train else 0)
            # The first so many would all be of the first dataset.
            examples = [examples[index] for index in sorted(shuffled_indices(len(examples), "limit")[:limit])]
        elif names:
            target = config.target_field if is_train else config.eval_target_field or config.target_field
            examples = reader.read(names, f"--{split}-data", target, limit, notices)
            require(examples, f"--{split}-data {' '.join(names)} holds no examples.")
        if is_train and examples and (count := config.n_dataset_fractions):
            require(count <= len(examples), f"--n-dataset-fractions {count} is more than the {len(examples)} examples.")
            chosen = shuffled_indices(len(examples), seed, "fractions")[config.train_fraction_number :: count]
            examples = [examples[index] for index in sorted(chosen)]
        if empty := sum(map(_is_empty, examples)):
            notices.append(f"{empty:,} of the {len(examples):,} {split} examples have an empty target.")
        if examples:
            splits[split] = SftDataset(encoder.encode(examples), encoder.has_encoder, seed if is_train else None)
            notices += splits[split].cut_notices(split)
    require(splits, "There are no examples. Give --train-data FILE, --valid-data FILE to only evaluate, or --data-dir.")
    return splits


def _is_empty(example: TextExample | Chat) -> bool:
    return example.is_answer_empty if isinstance(example, Chat) else not example.target.strip()


def as_datasets(splits: Mapping[str, SftDataset]) -> Datasets:
    train = splits.get("train") or SftDataset((), has_encoder=False)
    return Datasets(
        train,
        splits.get("valid"),
        splits.get("test"),
        why_no_valid=None,
        fingerprint=train.fingerprint(),
        summary=[f"{split}: {samples.describe()}" for split, samples in splits.items()],
    )
