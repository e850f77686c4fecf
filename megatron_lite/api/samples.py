"""Makes a user's data into samples, and checks them against the model."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from megatron_lite.data.samples import IGNORED_LABEL, Samples
from megatron_lite.data.shuffle import shuffled_indices
from megatron_lite.models.family import Transformer
from megatron_lite.models.model import Model
from megatron_lite.tensor_parallel.embedding import VocabParallelEmbedding
from megatron_lite.tensor_parallel.head import VocabParallelHead
from megatron_lite.utils.errors import require


@dataclass(frozen=True)
class TorchDatasetSamples:
    """A map-style torch Dataset, shuffled anew for each epoch if there is a seed."""

    dataset: Any
    seq_length: int
    seed: int | None

    @property
    def per_epoch(self) -> int:
        return len(self.dataset)

    def batch(self, positions: Sequence[int]) -> dict[str, np.ndarray]:
        items = [self._arrays(self._item_index(position)) for position in positions]
        for name in items[0]:
            shapes = {item[name].shape for item in items}
            require(len(shapes) == 1, f"The dataset's {name} differ in shape: {sorted(shapes)}. Pad them.")
        return {name: np.stack([item[name] for item in items]) for name in items[0]}

    def _item_index(self, position: int) -> int:
        epoch, index = divmod(position, self.per_epoch)
        return index if self.seed is None else int(_epoch_order(self.per_epoch, self.seed, epoch)[index])

    def _arrays(self, index: int) -> dict[str, np.ndarray]:
        item = self.dataset[index]
        require(
            isinstance(item, Mapping) and ("input_ids" in item or "labels" in item),
            f"Item {index} of the dataset must be a dict with 'input_ids', or with 'tokens' and 'labels'.",
        )
        arrays = {name: np.asarray(value) for name, value in item.items()}
        if "input_ids" in arrays:
            return self._shifted(arrays, index)
        return {name: array for name, array in arrays.items() if array.dtype.kind in "biuf"}

    def _shifted(self, item: Mapping[str, np.ndarray], index: int) -> dict[str, np.ndarray]:
        """Takes transformers' form, whose labels stand under their own tokens, and pads it on the right."""
        ids = item["input_ids"]
        labels, mask = item.get("labels", ids), item.get("attention_mask", np.ones_like(ids))
        require(
            ids.ndim == 1 and ids.shape == labels.shape == mask.shape,
            f"Item {index} must have input_ids, labels and attention_mask of one length, as for a causal model.",
        )
        require("position_ids" not in item, f"Item {index} has position_ids, which cannot be honoured. Remove them.")
        ids, labels = ids[mask != 0], labels[mask != 0]
        padding = self.seq_length - max(0, len(ids) - 1)
        require(
            padding >= 0,
            f"Item {index} has {len(ids):,} tokens, but seq_length {self.seq_length:,} allows only one more than that.",
        )
        return {
            "tokens": np.pad(ids[:-1].astype(np.int64), (0, padding)),
            "labels": np.pad(labels[1:].astype(np.int64), (0, padding), constant_values=IGNORED_LABEL),
        }


@lru_cache(maxsize=2)
def _epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.array(shuffled_indices(count, seed, "dataset", epoch))


@dataclass(frozen=True)
class CheckedSamples:
    """Refuses ids beyond a table. To a split table they look like another rank's, and would silently count as zeros."""

    samples: Samples
    limits: dict[str, int]

    @staticmethod
    def of(data: Any, model: Model, seed: int | None) -> "CheckedSamples":
        """Wraps `Samples` or a torch Dataset, with the limits of the model's tables."""
        if not hasattr(data, "per_epoch"):
            is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, str)
            require(
                is_indexed and not isinstance(data, IterableDataset),
                f"The samples are a {type(data).__name__}. Give a torch Dataset with a length and an index, as a run "
                "must find its place again after a resume, or an object with per_epoch and batch(positions).",
            )
            require(len(data), "The dataset is empty.")
            data = TorchDatasetSamples(data, model.seq_length, seed)
        modules, limits = list(model.unsplit().modules()), {}
        for name, table_class in (
            ("tokens", VocabParallelEmbedding),
            ("source", VocabParallelEmbedding),
            ("labels", VocabParallelHead),
        ):
            sizes = [len(module.ids) for module in modules if isinstance(module, table_class)]
            if sizes and (name != "source" or isinstance(model, Transformer)):
                limits[name] = max(sizes)
        return CheckedSamples(data, limits)

    @property
    def per_epoch(self) -> int | None:
        return self.samples.per_epoch

    def batch(self, positions: Sequence[int]) -> dict[str, np.ndarray]:
        arrays = {name: np.array(rows) for name, rows in self.samples.batch(positions).items()}
        require("labels" in arrays, "The samples have no 'labels'.")
        for name in self.limits.keys() & arrays.keys():
            ids = arrays[name][arrays[name] != IGNORED_LABEL] if name == "labels" else arrays[name]
            wrong = ids[(ids < 0) | (ids >= self.limits[name])]
            require(
                not wrong.size,
                f"The samples' {name} hold {wrong[:3].tolist()}, but the table has {self.limits[name]} rows. "
                f"A label without loss is {IGNORED_LABEL}.",
            )
        return arrays

    def fingerprint(self) -> str:
        first = b"".join(rows.tobytes() for rows in self.batch([0]).values())
        return f"{self.per_epoch} {hashlib.sha256(first).hexdigest()[:16]}"
