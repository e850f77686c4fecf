"""The keys, values and recurrent states that generation keeps, for this rank's layers and heads."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from megatron_lite.distributed.device import to_device


class KVCache:
    """It starts with a row for each prompt. Rows then multiply as beams branch, and go as they finish."""

    def __init__(self, prompts: Sequence[np.ndarray], new_tokens: int, device: torch.device) -> None:
        self.prompts, self.new_tokens, self.device = prompts, new_tokens, device
        self.prompt_width = max(map(len, prompts))
        self.generated = 0
        self.last_tokens = np.zeros(0, np.int64)  # of each row
        self.of_source: dict[nn.Module, Tensor] = {}  # [2, rows, prompt width, heads, head size]
        self.states: dict[nn.Module, tuple[Tensor, ...]] = {}  # of linear attention, each [rows, ...]
        self._growing: dict[nn.Module, tuple[Tensor, int]] = {}  # the same with room, and the columns in use
        self._owners = np.arange(len(prompts))

    @property
    def prompt_lengths(self) -> np.ndarray:
        """The length of each row's prompt."""
        return np.array([len(self.prompts[owner]) for owner in self._owners.tolist()])

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Takes [rows, new columns, heads, head size], and returns all columns so far."""
        rows, new, *head_shape = key.shape
        pair, used = self._growing.get(layer) or (key.new_empty(2, rows, new + self.new_tokens, *head_shape), 0)
        pair[0, :, used : used + new], pair[1, :, used : used + new] = key, value
        self._growing[layer] = pair, used + new
        return pair[0, :, : used + new], pair[1, :, : used + new]

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        """Makes a row for each new token, which continues the row that `parents` names."""
        self.generated, self.last_tokens = self.generated + 1, np.array(tokens, np.int64)
        if list(parents) == list(range(len(self._owners))):
            return
        index, owners = to_device(np.array(parents, np.int64), self.device), self._owners[list(parents)]
        for layer, (pair, used) in self._growing.items():
            self._growing[layer] = pair.index_select(1, index), used
        for layer, states in self.states.items():
            self.states[layer] = tuple(state.index_select(0, index) for state in states)
        if not np.array_equal(owners, self._owners):  # the beams of one prompt have the same source
            for layer, pair in self.of_source.items():
                self.of_source[layer] = pair.index_select(1, index)
        self._owners = owners
