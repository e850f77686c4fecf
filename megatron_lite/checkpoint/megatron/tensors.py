"""From the shards of Megatron's tensors to our logical tensors, which are neither fused nor padded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from megatron_lite.checkpoint.huggingface_tensors import parts_of, shapes_of
from megatron_lite.checkpoint.megatron.names import GATE_UP, QKV, module_of, split_dimension
from megatron_lite.checkpoint.megatron.pickles import StridedTensor
from megatron_lite.checkpoint.stored_tensors import Piece, StoredTensor, StoredTensors
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.decoder import Decoder
from megatron_lite.models.tensor_map import FileTensor, Fused, TensorMap
from megatron_lite.sharding.boxes import Box
from megatron_lite.utils.errors import require


class Source(Protocol):
    def locate(self) -> StridedTensor: ...


@dataclass(frozen=True)
class Shard(Piece):
    """A piece that is read from its place in a file, as no library can open that file safely."""

    source: Source = field(kw_only=True)

    def read(self, part: Box) -> Tensor:
        starts = (span.start for span in part.within(self.box))
        box = Box((*self.stacked_at, *starts), (1,) * len(self.stacked_at) + part.shape)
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
        shapes = shapes_of(wanted)

        @cache
        def forms(qkv_groups: int, mlp_groups: int) -> dict[str, FileTensor]:
            qkv = Fused(QKV, ("q_proj", "k_proj", "v_proj"), qkv_groups)
            fused = TensorMap(fused=[qkv, Fused(GATE_UP, ("gate_proj", "up_proj"), mlp_groups)])
            return TensorMap().file_tensors(shapes) | fused.file_tensors(shapes)

        tensors: dict[str, StoredTensor] = {}
        for name, stored in self.tensors.items():
            if name == Decoder.head_name and config.tie_embeddings:
                continue
            groups = {QKV: config.num_key_value_heads, GATE_UP: 1}  # a KV head's queries, key and value lie together
            if module_of(name) in self.fused_by_rank:
                groups[module_of(name)] = len(stored.pieces)
            known, where = forms(*groups.values()), f"{stored.pieces[0].key} in {self.folder}"
            require(name in known, f"{where} has no place in the model that {origin} give.")
            form, found = known[name], list(stored.shape)
            if name in (Decoder.embedding_name, Decoder.head_name):  # further rows are padding
                stored = replace(stored, shape=(min(found[0], config.vocab_size), *found[1:]))
            require(stored.shape == form.shape, f"{where} has the shape {found}, but {origin} give {list(form.shape)}.")
            tensors.update(parts_of(name, stored, form))
        logical = StoredTensors(self.folder, tensors)
        logical.require_match(wanted)
        return logical


def joined(name: str, key: str, shards: Sequence[StridedTensor], config: DecoderConfig) -> StoredTensor:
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


def _first_row(table: StoredTensor) -> Tensor:
    piece = min(table.pieces, key=lambda piece: piece.box.starts)
    return piece.read(piece.box.narrow(0, range(1)))
