"""From the shards of Megatron's tensors to our logical tensors, which are neither fused nor padded."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from megatron_lite.checkpoint.megatron.names import GATE_UP, QKV, module_of, split_dimension
from megatron_lite.checkpoint.megatron.pickles import FileTensor
from megatron_lite.checkpoint.stored_tensors import Piece, StoredTensor, StoredTensors
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.decoder import Decoder
from megatron_lite.sharding.boxes import Box
from megatron_lite.utils.errors import require


class Source(Protocol):
    def locate(self) -> FileTensor: ...


@dataclass(frozen=True)
class Shard(Piece):
    """A piece that is read from its place in a file, as no library can open that file safely."""

    source: Source = field(kw_only=True)

    def read(self, part: Box) -> Tensor:
        row, *others = (span.start for span in part.within(self.box))
        box = Box((*self.stacked_at, self.first_row + row, *others), (1,) * len(self.stacked_at) + part.shape)
        return self.source.locate().read(box)[(0,) * len(self.stacked_at)]


@dataclass(frozen=True)
class MegatronTensors:
    """A checkpoint's tensors under our names, still fused and padded."""

    folder: Path
    tensors: Mapping[str, StoredTensor]
    fused_by_rank: tuple[str, ...] = ()  # modules of which each shard holds a part of each projection, in turn

    @property
    def embedding(self) -> StoredTensor:
        table = self.tensors.get(Decoder.embedding_name)
        require(table and len(table.shape) == 2, f"{self.folder} has no word embeddings, so it holds no whole GPT.")
        return self.tensors[Decoder.embedding_name]

    @property
    def dtype(self) -> torch.dtype:
        return _first_row(self.embedding).dtype

    @property
    def has_own_head(self) -> bool:
        """Whether there is an output layer, other than the last stage's copy of tied embeddings."""
        head = self.tensors.get(Decoder.head_name)
        return head is not None and not torch.equal(_first_row(head), _first_row(self.embedding))

    def logical(self, config: DecoderConfig, origin: str) -> StoredTensors:
        """Returns the tensors of that architecture. `origin` says in messages what gave it, as in "the flags"."""
        wanted = Decoder(config, 1).logical_tensors()
        pieces: dict[str, list[Piece]] = defaultdict(list)
        for name, stored in self.tensors.items():
            if name == Decoder.head_name and config.tie_embeddings:
                continue
            runs = list(self._runs(name, config)) or [(name, wanted[name].shape[0] if name in wanted else 0)]
            where = f"{stored.pieces[0].key} in {self.folder}"
            require(all(part in wanted for part, _ in runs), f"{where} has no place in the model that {origin} give.")
            shape = [sum(height for _, height in runs), *wanted[runs[0][0]].shape[1:]]
            found = list(stored.shape)
            if name in (Decoder.embedding_name, Decoder.head_name):  # further rows are padding
                found[0] = min(found[0], shape[0])
            require(found == shape, f"{where} has the shape {list(stored.shape)}, but {origin} give {shape}.")
            for part, piece in _cut(stored, runs):
                pieces[part].append(piece)
        tensors = {name: StoredTensor(wanted[name].shape, tuple(own)) for name, own in pieces.items()}
        logical = StoredTensors(self.folder, tensors)
        logical.require_match(wanted)
        return logical

    def _runs(self, name: str, config: DecoderConfig) -> Iterator[tuple[str, int]]:
        """Yields the runs of a fused tensor's rows in order, each as the tensor that it continues, and its height."""
        module = module_of(name)
        if module not in (QKV, GATE_UP):
            return
        shards = len(self.tensors[name].pieces) if module in self.fused_by_rank else None
        if module == GATE_UP:
            groups, width = shards or 1, config.ffn_hidden_size
            if ".experts." in name:
                width = config.expert_width
            elif ".shared_expert." in name:
                width = config.moe_shared_expert_intermediate_size
            heights = {"gate_proj": width, "up_proj": width}
        else:  # each KV head's queries, key and value lie together
            groups, queries = shards or config.num_key_value_heads, config.attention_width
            heights = {"q_proj": queries, "k_proj": config.kv_width, "v_proj": config.kv_width}
        for _ in range(groups):
            for part, height in heights.items():
                yield name.replace(module, part), height // groups


def joined(name: str, key: str, shards: Sequence[FileTensor], config: DecoderConfig) -> StoredTensor:
    """Returns the whole of a tensor that each tensor-parallel rank has saved, given in the ranks' order."""
    first, dim = shards[0], split_dimension(name)
    latent_rows = {"q_a_proj": config.q_lora_rank, "kv_a_proj_with_mqa": config.kv_lora_rank + config.rotary_size}
    if module_of(name) in latent_rows and first.shape[:1] != (latent_rows[module_of(name)],):
        dim = 0  # Transformer Engine replicates these two, and the local layers split them
    require(len(first.shape) > (dim or 0) and all(first.shape), f"{key} in {first.file} has the shape {first.shape}.")
    if dim is None:
        shards, dim = [first], 0
    pieces, end = [], 0
    for shard in shards:
        fits = len(shard.shape) == len(first.shape) and all(
            size == first.shape[axis] for axis, size in enumerate(shard.shape) if axis != dim
        )
        require(fits, f"{key} has the shape {shard.shape} in {shard.file}, and {first.shape} in {first.file}.")
        starts = tuple(end if axis == dim else 0 for axis in range(len(shard.shape)))
        pieces.append(Shard(Box(starts, shard.shape), shard.file, key, source=shard))
        end += shard.shape[dim]
    return StoredTensor(pieces[-1].box.stops, tuple(pieces))


def _cut(stored: StoredTensor, runs: Sequence[tuple[str, int]]) -> Iterator[tuple[str, Piece]]:
    """Yields the pieces of the tensors that those runs of rows make up. A run may lie in several shards."""
    whole, row, filled = Box.whole(stored.shape), 0, Counter[str]()
    for name, height in runs:
        run = whole.narrow(0, range(row, row + height))
        for piece in stored.pieces:
            if shared := piece.box.overlap(run):
                first, *others = shared.starts
                box = Box((first - row + filled[name], *others), shared.shape)
                yield name, replace(piece, box=box, first_row=first - piece.box.starts[0])
        row += height
        filled[name] += height


def _first_row(table: StoredTensor) -> Tensor:
    piece = min(table.pieces, key=lambda piece: piece.box.starts)
    return piece.read(piece.box.narrow(0, range(1)))
