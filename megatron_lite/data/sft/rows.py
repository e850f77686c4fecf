"""The arrays of a micro-batch: a padded row for each sequence, or for a causal model one packed row for all.

Beside "tokens" and "labels", a micro-batch whose rows are not its samples has these for each token:
"sample_numbers", "positions" within its sequence, and for preference pairs "is_rejected". Its "sample_sizes" has an
entry for each sample. A packed row also has "documents" and "is_real".
"""

from collections.abc import Sequence

import numpy as np

from megatron_lite.data.samples import IGNORED_LABEL, padded_rows, up_to_last_label
from megatron_lite.data.sft.example import SftExample
from megatron_lite.data.sft.packing import row_length

Arrays = dict[str, np.ndarray]


def padded_batch(examples: Sequence[SftExample]) -> Arrays:
    """Returns a row for each sequence. The padding needs no mask, as no token sees what follows it."""
    sequences = [sequence for example in examples for sequence in example.sequences]
    tokens = padded_rows([sequence.tokens[:-1] for sequence in sequences])
    arrays = {"tokens": tokens, "labels": padded_rows([sequence.labels for sequence in sequences], IGNORED_LABEL)}
    if len(sequences) == len(examples):
        return arrays
    grid = np.indices(tokens.shape)  # each token's row and column
    return arrays | {"positions": grid[1]} | _samples_of(grid[0], len(examples), are_pairs=True)


def packed_batch(examples: Sequence[SftExample], are_pairs: bool) -> Arrays:
    """Lays the sequences end to end, as documents that cannot see each other. The padding is one more sample."""
    sequences = [sequence for example in examples for sequence in example.sequences]
    labels = [sequence.labels for sequence in sequences]
    lengths = [len(each) for each in labels]
    padding = np.zeros(row_length(sum(lengths)) - sum(lengths), np.int64)
    labels.append(padding + IGNORED_LABEL)
    parts = {
        "tokens": [*(sequence.tokens[:-1] for sequence in sequences), padding],
        "labels": labels,
        "positions": [*map(np.arange, lengths), padding],
        "documents": [np.full(len(each), number) for number, each in enumerate(labels)],
        "is_real": [up_to_last_label(each) for each in labels],
    }
    arrays = {name: np.concatenate(each)[None] for name, each in parts.items()}
    return arrays | _samples_of(arrays["documents"], len(examples) + 1, are_pairs)


def encoder_decoder_batch(examples: Sequence[SftExample]) -> Arrays:
    """Returns padded sources and targets with their lengths, for a T5."""
    return {
        "source": padded_rows([example.source for example in examples]),
        "labels": padded_rows([example.target for example in examples], IGNORED_LABEL),
        "source_lengths": np.array([len(example.source) for example in examples]),
        "target_lengths": np.array([len(example.target) for example in examples]),
    }


def _samples_of(sequence_numbers: np.ndarray, samples: int, are_pairs: bool) -> Arrays:
    numbers, is_rejected = np.divmod(sequence_numbers, 2 if are_pairs else 1)
    arrays = {"sample_numbers": numbers, "sample_sizes": np.bincount(numbers.ravel(), minlength=samples)}
    return arrays | {"is_rejected": is_rejected.astype(bool)} if are_pairs else arrays
