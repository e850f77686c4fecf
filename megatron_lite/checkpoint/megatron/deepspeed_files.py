"""Megatron-DeepSpeed's format: a file for each layer of the pipeline and each tensor-parallel rank."""

import re
from collections import defaultdict
from pathlib import Path

from megatron_lite.checkpoint.megatron.names import GATE_UP, is_weight, our_name
from megatron_lite.checkpoint.megatron.pickles import Placeholder, StridedTensor, TorchFile
from megatron_lite.checkpoint.megatron.tensors import MegatronTensors, joined
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.utils.errors import require

LAYER_FILES = "layer_*-model_*-model_states.pt"
_FILE = re.compile(r"layer_(\d+)-model_(\d+)-model_states\.pt")
# A key that tells a layer which is no transformer layer, and what Megatron-LM has before that layer's keys.
_OTHER_LAYERS = {"word_embeddings.weight": "embedding.", "weight": "encoder.final_norm.", "lm_head.weight": ""}


class DeepSpeedFiles:
    args = None
    is_legacy = True

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        matches = (match for file in folder.iterdir() if (match := _FILE.fullmatch(file.name)))
        files = sorted((int(match[1]), int(match[2]), folder / match[0]) for match in matches)
        require(files, f"{folder} holds no layer_NN-model_NN-model_states.pt files.")
        self._layers: dict[int, list[dict[str, StridedTensor]]] = defaultdict(list)  # by number and rank
        for number, _, file in files:
            self._layers[number].append(_tensors_in(file))
        ranks = 1 + max(rank for _, rank, _ in files)
        for number, own in self._layers.items():
            require(
                len(own) == ranks, f"{folder} has {len(own)} files for layer_{number:02}, but was saved at TP {ranks}."
            )
            require(
                all(each.keys() == own[0].keys() for each in own),
                f"The files of layer_{number:02} in {folder} do not all hold the same tensors.",
            )

    def tensors(self, config: DecoderConfig) -> MegatronTensors:
        tensors, numbers = {}, list[int]()
        for number, ranks in self._layers.items():
            prefix = next((prefix for key, prefix in _OTHER_LAYERS.items() if key in ranks[0]), None)
            if prefix is None and ranks[0]:
                prefix = f"encoder.layers.{len(numbers)}."
                numbers.append(number)
            for key in ranks[0]:
                name = our_name(f"{prefix}{key}", config)
                tensors[name] = joined(name, f"{key} of layer_{number:02}", [own[key] for own in ranks], config)
        count = config.num_layers
        require(
            len(numbers) == count == 1 + numbers[-1] - numbers[0],
            f"{self.folder} has transformer layers with the numbers {numbers}, but --num-layers {count} needs "
            f"{count} in a row.",
        )
        return MegatronTensors(self.folder, tensors, (GATE_UP,))


def _tensors_in(file: Path) -> dict[str, StridedTensor]:
    saved = TorchFile.open(file)
    require(isinstance(saved.content, dict), f"{file} is not a dictionary of tensors.")
    objects = {str(key): value for key, value in saved.content.items() if isinstance(value, Placeholder)}
    return {key: saved.tensor(value, key) for key, value in objects.items() if is_weight(key)}
