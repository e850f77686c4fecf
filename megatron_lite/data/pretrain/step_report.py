"""Describes a step's samples for people to read: their text, sources and documents, and the loss of each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from megatron_lite.data.indexed.inspection import render
from megatron_lite.data.pretrain.mix_history import SourceRecord
from megatron_lite.data.pretrain.mixing import listing
from megatron_lite.data.pretrain.span_corruption import SpanCorruptionDataset
from megatron_lite.data.pretrain.splits import Datasets
from megatron_lite.data.samples import IGNORED_LABEL
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.utils.console import printable

_RANKED_DOCUMENTS = 5


@dataclass(frozen=True)
class _ScoredDocument:
    sample: int
    source: SourceRecord
    document: int
    losses: np.ndarray  # of its labels in that sample


def describe_step(
    step: int, data: Datasets, indices: range, tokenizer: Tokenizer | None, losses: np.ndarray | None = None
) -> Iterator[str]:
    """Yields lines on each sample. With `losses`, [samples, labels], it ends with the documents that add the most."""
    batch = data.train.batch(indices)
    has_loss = batch["labels"] != IGNORED_LABEL
    scored: list[_ScoredDocument] = []
    for row, index in enumerate(indices):
        yield f"--- step {step}, sample {index} ---"
        of_sample = None if losses is None else losses[row, has_loss[row]]
        if data.blend:
            places = _label_places(data, index, has_loss.shape[1])[has_loss[row]]
            yield from _origin(data, index, places, of_sample, scored)
        else:
            yield f"mock data{_loss(of_sample)}"
        labels = batch["labels"][row].tolist()
        if "source" in batch:
            yield from (render(batch["source"][row].tolist(), tokenizer), "--- its target ---")
            yield render(labels, tokenizer)
        else:
            last = [label for label in labels[-1:] if label != IGNORED_LABEL]
            yield render(batch["tokens"][row].tolist() + last, tokenizer)
    if losses is not None:
        yield f"--- step {step}{_loss(losses[has_loss])} ---"
        yield from _ranking(scored, losses[has_loss])


def _label_places(data: Datasets, index: int, labels: int) -> np.ndarray:
    """Returns which of the tokens that a sample has read from its source each label is, or -1 for none."""
    if isinstance(data.train, SpanCorruptionDataset):
        return data.train.label_places(index)
    return np.arange(1, labels + 1)


def _origin(
    data: Datasets, index: int, places: np.ndarray, losses: np.ndarray | None, scored: list[_ScoredDocument]
) -> Iterator[str]:
    """Yields a line on a sample's source and one on each of its documents, and adds those with a loss to `scored`."""
    assert data.blend
    number, position = data.blend.order.locate(index)
    record, samples = data.history.sources[number], data.blend.sources[number]
    yield f"source {printable(record.name)}, epoch {position // record.per_epoch + 1}{_loss(losses)}"
    end = 0
    for document, first, count in samples.documents_at(position):
        start, end = end, end + count
        own = None if losses is None else losses[(start <= places) & (places < end)]
        length = samples.corpus.lengths[document]
        yield f"  document {document}, tokens {first} to {first + count - 1} of {length}{_loss(own)}"
        if own is not None and len(own):
            scored.append(_ScoredDocument(index, record, document, own))


def _ranking(scored: Sequence[_ScoredDocument], losses: np.ndarray) -> Iterator[str]:
    """Ranks by the loss above the step's mean, summed, as a mean would put stray single tokens first."""
    if not scored:
        return
    by_source = defaultdict(list)
    for each in scored:
        by_source[each.source.name].append(each.losses)
    means = {name: np.concatenate(parts).mean() for name, parts in by_source.items()}
    worst_first = sorted(means, key=lambda name: -np.nan_to_num(means[name], nan=np.inf))
    yield printable(f"by source: {listing([f'{name} {means[name]:.4f}' for name in worst_first])}")
    finite = losses[np.isfinite(losses)]
    mean = finite.mean() if len(finite) else 0.0
    excess = np.array([(each.losses - mean).sum() / len(losses) for each in scored])
    ranked = np.argsort(-np.nan_to_num(excess, nan=np.inf), kind="stable")
    ranked = ranked[: np.clip(np.count_nonzero(~(excess <= 0)), 1, _RANKED_DOCUMENTS)]  # a NaN counts as above
    yield "The documents that raise the step's loss the most:"
    for place in ranked:
        each = scored[place]
        yield (
            f"  {excess[place]:+.4f} source {printable(each.source.name)}, document {each.document}, in sample "
            f"{each.sample}{_loss(each.losses)}"
        )
    top = scored[ranked[0]]
    yield printable(f"--data-path {top.source.prefix} --document {top.document} shows the first one whole.")


def _loss(losses: np.ndarray | None) -> str:
    if losses is None:
        return ""
    if not len(losses):
        return ": no labels"
    return f": loss {losses.mean(dtype=np.float64):.4f} on {len(losses):,} label{'s' if len(losses) > 1 else ''}"
