"""Generation on a sharded model. Each token is a forward pass of the executor that also trains it.

All ranks of a replica get the same candidates and run the same search, so they agree without further messages.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.config.decoding import DecodingConfig
from megatron_lite.config.layout import LayoutConfig
from megatron_lite.data.samples import shard_batch
from megatron_lite.distributed.collectives import all_gather_stack, all_reduce
from megatron_lite.distributed.device import to_device
from megatron_lite.distributed.mesh import Group, Mesh
from megatron_lite.generation.search import Search, sample, top_k
from megatron_lite.generation.stop_texts import StopTexts
from megatron_lite.layers.kv_cache import KVCache
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.models.model import Model
from megatron_lite.utils.ranges import aligned_split_range
from megatron_lite.utils.seeds import derive_seed

_BATCHES_PER_ROUND = 16  # on each rank of a pipeline. A round is grouped by length.


class ShardedModel(Protocol):
    model: Model
    layout: LayoutConfig
    mesh: Mesh

    def forward(self, batches: Sequence[MicroBatch]) -> list[tuple[Tensor, ...]]: ...


class _Batch:
    """The searches of one micro-batch, with their KV cache.

    Once they have ended it goes on with one idle row, for as long as others need it to keep in step.
    """

    def __init__(self, searches: dict[int, Search], cache: KVCache) -> None:
        self.searches, self.cache = searches, cache

    @property
    def is_live(self) -> bool:
        return any(search.live for search in self.searches.values())

    def row_owners(self) -> list[int]:
        """Returns the number of the prompt that each row belongs to, or -1 for the idle row."""
        return [number for number, search in self.searches.items() for _ in search.live] or [-1]

    def advance(self, candidates: np.ndarray) -> None:
        parents, tokens, row = [], [], 0
        for search in self.searches.values():
            if count := len(search.live):
                parents += [row + parent for parent in search.advance(candidates[row : row + count])]
                tokens += [beam[-1] for _, beam in search.live]
                row += count
        self.cache.advance(parents or [0], tokens or [0])


@dataclass(frozen=True)
class Generator:
    config: DecodingConfig
    vocab_size: int
    stop_ids: frozenset[int]
    seed: int = 0
    stop_texts: StopTexts | None = None

    def in_rounds(
        self, runner: ShardedModel, prompts: Mapping[int, np.ndarray], batch_size: int
    ) -> Iterator[dict[int, list[int]]]:
        """Yields all replicas' new tokens for some of the prompts at a time, in their order. Every rank calls this."""
        replicas, numbers = runner.mesh.dp_cp, list(prompts)
        per_round = _BATCHES_PER_ROUND * batch_size * replicas.size * runner.mesh.pp.size
        for first in range(0, len(numbers), per_round):
            some = {number: prompts[number] for number in numbers[first : first + per_round]}
            yield replicas.merge_entries(self.generate(runner, some, batch_size))

    def generate(
        self, runner: ShardedModel, prompts: Mapping[int, np.ndarray], batch_size: int
    ) -> dict[int, list[int]]:
        """Returns the new tokens for this replica's part of the prompts, by their number. Every rank calls this."""
        mesh = runner.mesh
        replicas = mesh.dp_cp  # ranks of a ring work apart
        lengths = [len(prompt) for prompt in prompts.values()]
        results: dict[int, list[int]] = {}
        stages = mesh.world.join_group(mesh.pp.ranks, "pp")
        ends = self.stop_texts.ends if self.stop_texts else None
        idle_prompt = next(iter(prompts.values()))[-1:]
        micro_batches = shard_batch(list(prompts), lengths, batch_size, replicas.rank, replicas.size)
        for first in range(0, len(micro_batches), mesh.pp.size):  # as many at a time as keep the pipeline's ranks busy
            batches = []
            for numbers in micro_batches[first : first + mesh.pp.size]:
                searches = {number: Search(self.config, self.stop_ids, ends) for number in numbers}
                rows = [prompts[number] for number in numbers] or [idle_prompt]
                batches.append(_Batch(searches, KVCache(rows, self.config.max_target_length, mesh.device)))
            while _any_replica_is_live(runner, any(batch.is_live for batch in batches)):
                self._step(runner, batches, stages)
            results |= {number: search.best for batch in batches for number, search in batch.searches.items()}
        return results

    def _step(self, runner: ShardedModel, batches: Sequence[_Batch], stages: Group) -> None:
        mesh = runner.mesh
        rows = [len(batch.row_owners()) for batch in batches]
        count = min(Search.candidates_needed(self.config, self.stop_ids), self.vocab_size)
        candidates = torch.zeros(sum(rows), count, 2, device=mesh.device)
        if results := runner.forward([runner.model.generation_batch(batch.cache) for batch in batches]):
            logits = self._gather_logits(torch.cat([result[0] for result in results]), mesh.tp)
            if mesh.tp.rank == 0:  # one rank decides, and a sum with the others' zeros tells them
                is_sampled = self.config.samples
                candidates = sample(logits, self.config, self._draws(batches)) if is_sampled else top_k(logits, count)
            all_reduce(candidates, mesh.tp).wait()
        all_reduce(candidates, stages).wait()
        for batch, batch_candidates in zip(batches, candidates.cpu().split(rows), strict=True):
            batch.advance(batch_candidates.numpy())

    def _gather_logits(self, logits: Tensor, group: Group) -> Tensor:
        """Gathers [rows, this rank's vocabulary] into [rows, vocabulary], in fp32."""
        widths = [len(aligned_split_range(self.vocab_size, group.size, index)) for index in range(group.size)]
        shards = all_gather_stack(F.pad(logits, (0, max(widths) - logits.shape[1])), group)
        return torch.cat([shard[:, :width] for shard, width in zip(shards, widths, strict=True)], dim=1).float()

    def _draws(self, batches: Sequence[_Batch]) -> Tensor:
        """Returns a uniform number for each row.

        It follows from the seed, the prompt and the token's index, so neither the layout nor the batch size changes a
        sample.
        """
        seeds = [
            derive_seed(self.seed, "sample", number, batch.cache.generated)
            for batch in batches
            for number in batch.row_owners()
        ]
        return to_device(np.array([(seed >> 11) / 2**53 for seed in seeds]), batches[0].cache.device)


def _any_replica_is_live(runner: ShardedModel, is_live: bool) -> bool:
    """Returns whether this replica must run another pass.

    Under ZeRO-3 or EP every pass needs all replicas, so none may leave before the last has finished.
    """
    if runner.layout.zero_stage < 3 and runner.layout.ep == 1:
        return is_live
    live_replicas = to_device(np.array([float(is_live)], np.float32), runner.mesh.device)
    all_reduce(live_replicas, runner.mesh.dp_cp).wait()
    return bool(live_replicas.item())
