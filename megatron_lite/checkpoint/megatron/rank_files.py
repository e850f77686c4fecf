"""Megatron's torch format: a file for each tensor-parallel, pipeline and expert-parallel rank."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from megatron_lite.checkpoint.megatron.args import Args
from megatron_lite.checkpoint.megatron.names import FINAL_NORM, GATE_UP, QKV, is_weight, our_name
from megatron_lite.checkpoint.megatron.pickles import StridedTensor, TorchFile, parsing
from megatron_lite.checkpoint.megatron.tensors import MegatronTensors, joined
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.decoder import Decoder
from megatron_lite.utils.errors import require

RANK_FOLDER = re.compile(r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?")
_FILE, _OLDER_FILE = "model_optim_rng.pt", "model_rng.pt"
_LAYER, _EXPERT = re.compile(r"(?<=^model\.layers\.)\d+"), re.compile(r"(?<=\.experts\.)\d+")

Chunk = dict[str, StridedTensor]  # the tensors of a rank's virtual stage, by Megatron's names


class _Rank(NamedTuple):
    tp: int
    pp: int
    ep: int


class RankFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._chunks: dict[tuple[int, ...], list[Chunk]] = {}  # by the numbers in a rank's folder's name
        for match in filter(None, (RANK_FOLDER.fullmatch(path.name) for path in sorted(folder.iterdir()))):
            own = folder / match[0]
            saved = TorchFile.open(own / (_OLDER_FILE if (own / _OLDER_FILE).exists() else _FILE))
            chunks = _model_chunks(saved)
            if not self._chunks:
                self.args, self._version = saved.content.get("args"), saved.content.get("checkpoint_version", 0)
                self._iteration = saved.content.get("iteration")
                self.is_legacy = any(re.match(r"language_model\.(encoder|transformer)\.", key) for key in chunks[0])
            require(saved.content.get("iteration") == self._iteration, f"{saved.file} is of another iteration.")
            self._chunks[tuple(int(number) for number in match.groups() if number)] = chunks
        require(
            not (self.is_legacy and self._version == 1),
            f"{folder} has checkpoint_version 1.0, whose order of queries, keys and values is not read. Let "
            "Megatron load it and save it again.",
        )

    def tensors(self, config: DecoderConfig) -> MegatronTensors:
        ranks = self._ranks(config)
        size = self._sizes(ranks)
        expert_tp = Args(self.args).number("expert_tensor_parallel_size", size.tp) if self.args else size.tp
        local_experts = config.num_experts // size.ep
        shards: dict[str, dict[int, StridedTensor]] = defaultdict(dict)  # by tensor-parallel rank
        keys, first_layer = {}, 0
        for stage in _stages(ranks, size.pp):
            layers = set()
            for rank, chunk in stage.items():
                for key, name, tensor in _named(chunk, config, local_experts):
                    layers.update(_LAYER.findall(name))
                    name = _counted_from(_LAYER, first_layer, _counted_from(_EXPERT, rank.ep * local_experts, name))
                    # Of replicas, such as other expert-parallel ranks' attention, the first is taken.
                    shards[name].setdefault(rank.tp % expert_tp if _EXPERT.search(name) else rank.tp, tensor)
                    keys[name] = key
            first_layer += len(layers)
        tensors = {
            name: joined(name, keys[name], [own[tp] for tp in sorted(own)], config) for name, own in shards.items()
        }
        return MegatronTensors(
            self.folder, tensors, (GATE_UP, QKV) if self.is_legacy and not self._version else (GATE_UP,)
        )

    def _ranks(self, config: DecoderConfig) -> dict[_Rank, list[Chunk]]:
        """Tells what the folders' numbers mean. A second one counts stages, unless a rank has the whole depth."""
        ranks = {}
        # With layers for multi-token prediction, the last stage has an embedding too.
        has_stages = bool(self.args) and Args(self.args).number("pipeline_model_parallel_size", 1) > 1
        for (tp, *others), chunks in self._chunks.items():
            names = {our_name(key, config) for chunk in chunks for key in chunk}
            is_whole = not has_stages and {Decoder.embedding_name, FINAL_NORM} <= names
            if len(others) == 1 and config.num_experts and is_whole:
                others = [0, *others]
            pp, ep = [*others, 0, 0][:2]
            ranks[_Rank(tp, pp, ep)] = chunks
        return ranks

    def _sizes(self, ranks: Mapping[_Rank, object]) -> _Rank:
        """Returns how many ranks saved along each axis, and fails if one's file is missing."""
        size = _Rank(*(1 + max(numbers) for numbers in zip(*ranks, strict=True)))
        if self.args:
            args, axes = Args(self.args), ("tensor", "pipeline", "expert")
            recorded = (args.number(f"{axis}_model_parallel_size", 1) for axis in axes)
            size = _Rank(*map(max, size, recorded))
        saved_at = f"{self.folder} was saved at TP {size.tp}, PP {size.pp} and EP {size.ep}"
        # Experts may have a tensor parallelism of their own, and then not every pair of those two ranks exists.
        for axis, title in (("tp", "tensor"), ("ep", "expert")):
            found = {(rank.pp, getattr(rank, axis)) for rank in ranks}
            for pp in range(size.pp):
                for number in range(getattr(size, axis)):
                    require(
                        (pp, number) in found,
                        f"{saved_at}, but has no mp_rank folder for {title}-parallel rank {number} of stage {pp}.",
                    )
        return size


def _model_chunks(saved: TorchFile) -> list[Chunk]:
    with parsing(saved.file):
        virtual = sorted((key for key in saved.content if re.fullmatch(r"model\d+", key)), key=lambda key: int(key[5:]))
        require(virtual or "model" in saved.content, f"{saved.file} holds no model.")
        return [
            {key: saved.tensor(value, key) for key, value in _flattened(saved.content[name]) if is_weight(key)}
            for name in virtual or ["model"]
        ]


def _flattened(state: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def _stages(ranks: Mapping[_Rank, list[Chunk]], pp_size: int) -> Iterator[dict[_Rank, Chunk]]:
    """Yields each virtual stage's ranks, in the order of their layers. Each stage numbers its layers from 0."""
    for virtual in range(max(map(len, ranks.values()))):
        for pp in range(pp_size):
            yield {rank: chunks[virtual] for rank, chunks in ranks.items() if rank.pp == pp and virtual < len(chunks)}


def _counted_from(number: re.Pattern[str], first: int, name: str) -> str:
    return number.sub(lambda match: str(first + int(match[0])), name)


def _named(chunk: Chunk, config: DecoderConfig, local_experts: int) -> Iterator[tuple[str, str, StridedTensor]]:
    """Yields tensors with Megatron's names and ours. GroupedMLP's two matrices are cut into their experts."""
    for key, tensor in chunk.items():
        name, hidden = our_name(key, config), config.hidden_size
        if not (name.endswith((".experts.weight1", ".experts.weight2")) and local_experts):
            yield key, name, tensor
            continue
        is_whole = len(tensor.shape) == 2 and hidden in tensor.shape and tensor.strides == (tensor.shape[1], 1)
        require(is_whole, f"{key} in {tensor.file} does not fit a hidden size of {hidden}.")
        # Whatever its shape says, its memory is [experts, in, out].
        elements = tensor.shape[0] * tensor.shape[1] // local_experts
        width = elements // hidden
        module, shape = (GATE_UP, (width, hidden)) if name.endswith("1") else ("down_proj", (hidden, width))
        for expert in range(local_experts):
            offset = tensor.offset + expert * elements * tensor.dtype.itemsize
            own = replace(tensor, offset=offset, shape=shape, strides=(1, shape[0]))
            yield key, f"{name.rpartition('.')[0]}.{expert}.{module}.weight", own
