"""Opens the weights that Megatron-DeepSpeed's Llama fork saves: a pickle for each layer and tensor-parallel rank."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel
from megatron_lite.checkpoint.stored_tensors import Piece, StoredTensor, StoredTensors, load_pickled
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.distributed.device import DTYPES
from megatron_lite.models.decoder import Decoder
from megatron_lite.sharding.boxes import Box
from megatron_lite.sharding.parameters import WEIGHT, LogicalTensor
from megatron_lite.utils.errors import require

_FILE = re.compile(r"layer_(\d+)-model_(\d+)-model_states\.pt")
_QKV = "attention.query_key_value.weight"
# A layer's key there, its name here, and the dimension along which ranks split it.
_LAYER_KEYS = {
    "input_layernorm.weight": ("input_layernorm.weight", None),
    "attention.dense.weight": ("self_attn.o_proj.weight", 1),
    "post_attention_layernorm.weight": ("post_attention_layernorm.weight", None),
    "mlp.gate_proj.weight": ("mlp.gate_proj.weight", 0),
    "mlp.up_proj.weight": ("mlp.up_proj.weight", 0),
    "mlp.down_proj.weight": ("mlp.down_proj.weight", 1),
}

Shapes = Mapping[Path, Mapping[str, tuple[int, ...]]]  # of one layer's files, in the order of their ranks


def find_megatron_step(folder: Path) -> Path | None:
    """Returns the folder that has the layers' files: this one, or the global_step that it calls the latest."""
    if any(folder.glob("layer_*-model_*-model_states.pt")):
        return folder
    steps = sorted(folder.glob("global_step*/"), key=lambda step: (len(step.name), step.name))
    for marker in (folder / "latest", folder / "latest_checkpointed_iteration.txt"):
        if steps and marker.is_file():
            name = "global_step" + marker.read_text(errors="replace").strip().removeprefix("global_step")
            require(name in (step.name for step in steps), f"{marker} names {name}, which is not in {folder}.")
            return folder / name
    return steps[-1] if steps else None


def open_megatron(folder: Path, config: DecoderConfig) -> StoredModel:
    """Opens a step's weights. The files record neither the architecture nor which embedding rows are padding."""
    layers, dtype = _list_files(folder)
    count = config.num_layers
    wanted = Decoder(config, 1).logical_tensors()
    expected = {1, *range(3, count + 3), count + 4, count + 5}
    found = {number for number, shapes in layers.items() if any(shapes.values())}
    require(
        found == expected,
        f"{folder} has weights for the layer numbers {sorted(found)}, but --num-layers {count} needs 1, 3 to "
        f"{count + 2}, {count + 4} and {count + 5}.",
    )
    require(not config.tie_embeddings, f"{folder} has an output layer of its own. Drop --tie-embeddings.")
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for number, key, name, dim in (
        (1, "word_embeddings.weight", Decoder.embedding_name, 0),
        (count + 4, "weight", "model.norm.weight", None),
        (count + 5, "lm_head.weight", Decoder.head_name, 0),
    ):
        pieces[name] += _joined(layers[number], key, wanted[name], dim, is_padded=dim == 0)
    for index in range(count):
        prefix, shapes = f"model.layers.{index}.", layers[index + 3]
        unknown = {key for keys in shapes.values() for key in keys} - {_QKV, *_LAYER_KEYS}
        require(not unknown, f"{next(iter(shapes))} holds {sorted(unknown)}, which a Llama has no place for.")
        for key, (name, dim) in _LAYER_KEYS.items():
            pieces[prefix + name] += _joined(shapes, key, wanted[prefix + name], dim)
        for name, piece in _unfused(shapes, config):
            pieces[f"{prefix}self_attn.{name}.weight"].append(piece)
    tensors = {name: StoredTensor(wanted[name].shape, tuple(tensor_pieces)) for name, tensor_pieces in pieces.items()}
    return StoredModel(
        folder, ModelRecord("llama", asdict(config), dtype), {WEIGHT: StoredTensors(folder, tensors)}, {}
    )


def _list_files(folder: Path) -> tuple[dict[int, Shapes], str]:
    """Returns the tensors' shapes in each layer's files, by layer number, and the name of their precision."""
    matches = (match for file in folder.iterdir() if (match := _FILE.fullmatch(file.name)))
    layer_files = sorted((int(match[1]), int(match[2]), folder / match[0]) for match in matches)
    require(layer_files, f"{folder} holds no layer_NN-model_NN-model_states.pt files.")
    layers: dict[int, dict[Path, dict[str, tuple[int, ...]]]] = defaultdict(dict)
    precisions = {value: name for name, value in DTYPES.items()}
    dtype = "fp32"
    for number, _, file in layer_files:
        content = load_pickled(file)
        require(isinstance(content, dict), f"{file} is not a dictionary of tensors.")
        tensors = {key: value for key, value in content.items() if hasattr(value, "shape") and "inv_freq" not in key}
        layers[number][file] = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
        if tensors:
            first = next(iter(tensors.values()))
            dtype = precisions.get(first.dtype, "fp32")
    ranks = 1 + max(rank for _, rank, _ in layer_files)
    for number, files in layers.items():
        require(
            len(files) == ranks, f"{folder} has {len(files)} files for layer_{number:02}, but was saved at TP {ranks}."
        )
    return dict(layers), dtype


def _joined(shapes: Shapes, key: str, tensor: LogicalTensor, dim: int | None, is_padded: bool = False) -> list[Piece]:
    """Returns the pieces of a tensor that the ranks split along `dim`, or that all replicate if that is None."""
    pieces: list[Piece] = []
    end = [0] * len(tensor.shape)
    for file, keys in shapes.items():
        require(len(keys.get(key, ())) == len(tensor.shape), f"{file} has no tensor {key} of the right kind.")
        box = Box(tuple(end[axis] if axis == dim else 0 for axis in range(len(end))), keys[key])
        end = list(box.stops)
        kept = box.overlap(tensor.whole().box)
        is_replica = dim is None and bool(pieces)
        if kept and not is_replica:
            pieces.append(Piece(kept, file, key))
    fits = [min(end[0], tensor.shape[0]) if is_padded else end[0], *end[1:]] == list(tensor.shape)
    require(fits, f"{key} in {file} and its peers has the shape {end}, but the flags give {list(tensor.shape)}.")
    return pieces


def _unfused(shapes: Shapes, config: DecoderConfig) -> Iterator[tuple[str, Piece]]:
    """Yields the pieces of q, k and v. For each KV head in turn, the fused rows hold its queries, key and value."""
    size, groups = config.head_size, config.num_key_value_heads
    heights = {"q_proj": size * config.num_attention_heads // groups, "k_proj": size, "v_proj": size}
    group_rows = sum(heights.values())
    for stored in _joined(shapes, _QKV, LogicalTensor(_QKV, (groups * group_rows, config.hidden_size)), 0):
        require(stored.box.shape[0] % group_rows == 0, f"{stored.file} does not hold whole groups of heads.")
        for row in range(0, stored.box.shape[0], group_rows):
            group, first_row = (stored.box.starts[0] + row) // group_rows, row
            for name, height in heights.items():
                yield name, Piece(Box((group * height, 0), (height, config.hidden_size)), stored.file, _QKV, first_row)
                first_row += height
