"""Megatron's torch_dist format: an index of each tensor's chunks, which lie in files that torch.save appended to."""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.megatron.names import is_weight, our_name
from megatron_lite.checkpoint.megatron.pickles import Placeholder, StridedTensor, TorchFile, load_inert, parsing
from megatron_lite.checkpoint.megatron.tensors import MegatronTensors, Shard
from megatron_lite.checkpoint.stored_model import file_in
from megatron_lite.checkpoint.stored_tensors import StoredTensor
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.sharding.boxes import Box
from megatron_lite.utils.errors import require
from megatron_lite.utils.files import read_json

FORMAT_FILE, INDEX_FILE, _COMMON_FILE = "metadata.json", ".metadata", "common.pt"
_COMMON_KEY = "common_state/shard_0_1"  # where newer releases keep what was in that file
_TRAINING_STATE = re.compile(r"(chained_\d+\.)*(optimizer|rng_state|rerun_state_machine)")
# Where a name lacks the number of its layer or expert, the tensor stacks all of them along a leading dimension.
_MISSING_NUMBER = re.compile(r"(?:(?<=decoder\.layers\.)|(?<=\.experts\.experts\.))(?!\d)")


@dataclass(frozen=True)
class _Chunk:
    """A shard whose header is parsed only when it is read, as a rank needs few of a large model's."""

    file: Path
    extent: range
    key: str
    shape: tuple[int, ...]

    def locate(self) -> StridedTensor:
        saved = TorchFile.open(self.file, self.extent)
        tensor = saved.tensor(saved.content, self.key)
        require(tensor.shape == self.shape, f"{self.key} in {self.file} has another shape than {INDEX_FILE} says.")
        return tensor


class TorchDist:
    is_legacy = False

    def __init__(self, folder: Path) -> None:
        self.folder, self._index = folder, folder / INDEX_FILE
        require(
            (folder / FORMAT_FILE).is_file(),
            f"{folder} has no {FORMAT_FILE}. Either its save did not finish, or it is in the format torch_dcp or "
            "fsdp_dtensor, which Megatron must first convert to torch_dist.",
        )
        backend = read_json(folder / FORMAT_FILE).get("sharded_backend")
        require(backend == "torch_dist", f"{folder} is in the format {backend}. Let Megatron convert it to torch_dist.")
        with parsing(self._index):
            metadata = load_inert(self._index).state
            self._entries = metadata["state_dict_metadata"]
            self._places = {
                (item.state["fqn"], _numbers(item.state.get("offset"))): place.state
                for item, place in metadata["storage_data"].items()
            }
        self.args = self._read_common().get("args")

    def tensors(self, config: DecoderConfig) -> MegatronTensors:
        shards: dict[str, list[Shard]] = defaultdict(list)
        shapes, ends = {}, defaultdict[Path, int](int)
        with parsing(self._index):
            for key, entry in self._entries.items():
                if entry.name.endswith(".BytesStorageMetadata") or _TRAINING_STATE.match(key) or not is_weight(key):
                    continue
                shape, stacked = _numbers(entry.state["size"]), len(_MISSING_NUMBER.findall(key))
                boxes = [
                    Box(_numbers(chunk.state["offsets"]), _numbers(chunk.state["sizes"]))
                    for chunk in entry.state["chunks"]
                ]
                is_whole = len(shape) > stacked and all(shape) and Box.whole(shape).is_tiled_by(boxes)
                require(is_whole, f"The chunks of {key} in {self._index} do not cover it once.")
                for box in boxes:
                    chunk = _Chunk(*self._place(key, box.starts), key, box.shape)
                    ends[chunk.file] = max(ends[chunk.file], chunk.extent.stop)
                    own = Box(box.starts[stacked:], box.shape[stacked:])
                    for at in itertools.product(*map(range, box.shape[:stacked])):
                        name = our_name(_numbered(key, box.starts, at), config)
                        shards[name].append(Shard(own, chunk.file, key, stacked_at=at, source=chunk))
                        shapes[name] = shape[stacked:]
        for file, end in ends.items():
            with parsing(file):
                require(file.stat().st_size >= end, f"{file} is truncated: {INDEX_FILE} lists data up to byte {end:,}.")
        return MegatronTensors(self.folder, {name: StoredTensor(shapes[name], (*own,)) for name, own in shards.items()})

    def _read_common(self) -> dict[str, Any]:
        file = self.folder / _COMMON_FILE
        with parsing(file):
            if _COMMON_KEY in self._entries and not file.exists():
                return dict(TorchFile.open(*self._place(_COMMON_KEY, ())).content[0])
            return dict(TorchFile.open(file).content)

    def _place(self, key: str, starts: tuple[int, ...]) -> tuple[Path, range]:
        place = self._places[key, starts]
        extent = range(place["offset"], place["offset"] + place["length"])
        return file_in(self.folder, place["relative_path"], self._index), extent


def _numbers(size: Any) -> tuple[int, ...]:
    """Returns the numbers in a torch.Size, or none for None."""
    return tuple(map(int, size.arguments[0] if isinstance(size, Placeholder) else size or ()))


def _numbered(key: str, starts: tuple[int, ...], at: tuple[int, ...]) -> str:
    """Returns the name of one layer's or expert's tensor, at that index in a chunk with those starts."""
    for start, index in zip(starts, at, strict=False):
        key = _MISSING_NUMBER.sub(f"{start + index}.", key, count=1)
    return key
