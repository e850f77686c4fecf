"""Continues a run's history of mixes with those that the flags ask for, and says what changes."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from megatron_lite.config.run import BatchSizes
from megatron_lite.data.indexed.dataset import IndexedDataset
from megatron_lite.data.indexed.index_cache import IndexCache
from megatron_lite.data.pretrain.mix_history import Mix, MixHistory, SourceRecord
from megatron_lite.data.pretrain.packed_samples import PackedSamples
from megatron_lite.data.pretrain.sources import TRAIN, Source, open_loss_mask, short_names
from megatron_lite.utils.errors import require
from megatron_lite.utils.seeds import derive_seed

_LISTED_SOURCES = 12


@dataclass(frozen=True)
class RunStart:
    """Where a launch takes up its run. The defaults are those of a new run."""

    batch_sizes: BatchSizes = field(default_factory=lambda: BatchSizes(1))
    step: int = 0
    sample: int = 0
    history: MixHistory | None = None  # without one, the run has had its first mix all along

    def sample_after(self, step: int) -> int:
        return self.batch_sizes.samples_in(step - self.step, self.sample)


class SourceSamples(dict[int, PackedSamples]):
    """Each source's samples, by its number. One that the flags no longer name is opened only if it is read."""

    def __init__(
        self, records: Sequence[SourceRecord], named: Mapping[int, PackedSamples], cache: IndexCache | None
    ) -> None:
        self._records, self._cache = records, cache
        self._vocab_size = next(iter(named.values())).vocab_size
        super().__init__({number: self._shuffled(number, part.corpus, part.mask) for number, part in named.items()})

    def __missing__(self, number: int) -> PackedSamples:
        record = self._records[number]
        advice = "Add its files to --data-path, wherever they are now."
        require(os.path.exists(f"{record.prefix}.idx"), f"The source {record.name} has left {record.prefix}. {advice}")
        corpus = IndexedDataset(record.prefix, self._cache)
        require(_digest(corpus) == record.digest, f"{record.prefix} has changed since the run read it. {advice}")
        self[number] = self._shuffled(number, corpus, open_loss_mask(corpus))
        return self[number]

    def _shuffled(self, number: int, corpus: IndexedDataset, mask: IndexedDataset | None) -> PackedSamples:
        record = self._records[number]
        seed = derive_seed(record.seed, number)
        return PackedSamples(corpus, range(record.documents), record.seq_length, self._vocab_size, seed, mask)


class MixPlan(NamedTuple):
    history: MixHistory  # of the whole run
    samples: SourceSamples
    names: dict[int, list[str]]  # the run's names for the sources of each listed mix that is in the history


def plan_mixes(listed: Mapping[int, Sequence[Source]], seed: int, start: RunStart) -> MixPlan:
    """Continues the run's history with `listed`, which has the flags' mixes by the step that they follow.

    What the run has read stands. From there on the flags decide, beginning with their mix for the current step.
    """
    past = (start.history or MixHistory()).before(start.sample)
    records, mixes = list(past.sources), list(past.mixes)
    in_force = max(step for step in listed if step <= start.step)
    wanted = [] if mixes else [(0, 0, 0)]  # the entry, and the step and the sample at which it begins
    wanted.append((in_force, start.step, start.sample))
    wanted += [(step, step, start.sample_after(step)) for step in listed if step > start.step]
    found = {step: _records_of(sources, seed) for step, sources in listed.items()}
    for entry, step, sample in wanted:
        numbers = _match(found[entry], records)
        digests = {record.name: record.digest for record in records}
        for place, record in enumerate(found[entry]):
            if place not in numbers:
                numbers[place] = len(records)
                is_name_free = digests.get(record.name, record.digest) == record.digest
                records.append(record if is_name_free else replace(record, name=f"{record.name}#{len(records) + 1}"))
        mix = _mix_of(listed[entry], numbers, step, sample)
        if not mixes or mix.shares != mixes[-1].shares:  # the order of the list and the weights' scale are no change
            mixes.append(mix)
    named, names, used_shares = {}, {}, [mix.shares for mix in mixes]
    for step, sources in listed.items():
        numbers = _match(found[step], records)
        for place, number in numbers.items():
            named[number] = sources[place].splits[TRAIN]
            records[number] = replace(found[step][place], name=records[number].name)
        if len(numbers) == len(sources) and _mix_of(sources, numbers).shares in used_shares:
            names[step] = [records[numbers[place]].name for place in range(len(sources))]
    samples = SourceSamples(records, named, listed[0][0].corpus.cache)
    return MixPlan(MixHistory(tuple(records), tuple(mixes)), samples, names)


def change_notices(history: MixHistory, start: RunStart) -> list[str]:
    """Says how the mix and its loss masks differ from those that the run had until it stopped."""
    earlier = (start.history or MixHistory()).before(start.sample).sources
    masked = [now.name for before, now in zip(earlier, history.sources, strict=False) if before.mask != now.mask]
    on_masks = [f"The loss mask is not the one that the run had so far, for {listing(masked)}."] if masked else []
    return [*_share_notices(history, start), *on_masks]


def _share_notices(history: MixHistory, start: RunStart) -> list[str]:
    past, now = history.before(start.sample), history.before(start.sample + 1)
    if not past.mixes or len(now.mixes) == len(past.mixes):
        return []
    before, after, positions = past.mixes[-1].shares, now.mixes[-1].shares, history.counts(start.sample)
    changes = []
    for number, record in enumerate(now.sources):
        old, new = (percent(float(shares.get(number, 0))) for shares in (before, after))
        if number >= len(past.sources):
            changes.append(f"{record.name} is added at {new}")
        elif number in before and number not in after:
            changes.append(f"{record.name} is dropped")
        elif number in after and number not in before:
            changes.append(f"{record.name} is back at {new}, after {positions[number] / record.per_epoch:,.2f} epochs")
        elif before.get(number) != after.get(number):
            changes.append(f"{record.name} goes from {old} to {new}")
    restarts = list(_restart_notices(now.sources[len(past.sources) :], past.sources))
    ending = "Each source goes on where it stood." if after.keys() & range(len(past.sources)) else "All start anew."
    return [f"The mix changes after step {start.step:,}: {listing(changes)}. {ending}", *restarts[:_LISTED_SOURCES]]


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def listing(items: Sequence[str]) -> str:
    more = len(items) - _LISTED_SOURCES
    return "; ".join(items[:_LISTED_SOURCES]) + (f"; and {more:,} more" if more > 0 else "")


def _mix_of(sources: Sequence[Source], numbers: Mapping[int, int], step: int = 0, sample: int = 0) -> Mix:
    weights = [source.weight_in(TRAIN) for source in sources]
    return Mix(step, sample, [numbers[place] for place in range(len(sources))], weights)


def _records_of(sources: Sequence[Source], seed: int) -> list[SourceRecord]:
    parts = [source.splits[TRAIN] for source in sources]
    prefixes = [os.path.abspath(part.corpus.prefix) for part in parts]
    records = []
    for name, prefix, part in zip(short_names(prefixes), prefixes, parts, strict=True):
        digest, mask = _digest(part.corpus), None if part.mask is None else _digest(part.mask)
        records.append(
            SourceRecord(name, prefix, digest, len(part.documents), part.token_count, part.seq_length, seed, mask)
        )
    return records


def _digest(corpus: IndexedDataset) -> str:
    """Hashes every document's length, which is all that the order depends on, and the tokens at both ends."""
    return hashlib.sha256(corpus.lengths_digest + corpus.fingerprint(windows=2).encode()).hexdigest()[:16]


def _match(found: Sequence[SourceRecord], records: Sequence[SourceRecord]) -> dict[int, int]:
    """Returns the number among `records` of each found source that has one, by its place in `found`.

    The content decides. Among copies of one corpus, each takes the record of its own name, or else the first free one.
    """
    free = defaultdict(list)
    for number, record in enumerate(records):
        free[record].append(number)
    numbers: dict[int, int] = {}
    for needs_name in (True, False):
        for place, record in enumerate(found):
            fitting = [number for number in free[record] if records[number].name == record.name or not needs_name]
            if fitting and place not in numbers:
                numbers[place] = fitting[0]
                free[record].remove(fitting[0])
    return numbers


def _restart_notices(added: Sequence[SourceRecord], earlier: Sequence[SourceRecord]) -> Iterator[str]:
    """Explains the new sources that the user may take for ones that the run has read."""
    records, digests, names = set(earlier), {each.digest for each in earlier}, {each.name for each in earlier}
    for record in added:
        if record.digest in digests:
            cause = "is listed once more" if record in records else "has another split, sequence length or seed"
            yield f"{record.name} {cause}, so it starts a new epoch, and can repeat text that the run has read."
        elif (name := record.name.rpartition("#")[0]) in names:
            yield (
                f"{record.prefix} has other content than the {name} that the run has read, so it is a new source, "
                f"named {record.name}."
            )
