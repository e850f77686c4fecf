"""Choosing tokens: each row's candidates on the device, then the search among them on the host."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from megatron_lite.config.decoding import DecodingConfig

Beam = tuple[np.float32, tuple[int, ...]]  # its score and its tokens


def top_k(logits: Tensor, count: int) -> Tensor:
    """Returns [rows, count, 2]: the log-probability and the id of each row's likeliest tokens.

    `logits` is [rows, vocabulary]. The ids are fp32 too, which holds them up to 16 million.
    """
    tokens = logits.argmax(1, keepdim=True) if count == 1 else logits.topk(count).indices  # the first wins a tie
    return torch.stack([logits.log_softmax(1).gather(1, tokens), tokens.float()], dim=2)


def sample(logits: Tensor, config: DecodingConfig, draws: Tensor) -> Tensor:
    """Returns [rows, 1, 2]: a score of 0 and the id of a sampled token. `draws` is [rows], uniform in [0, 1)."""
    probabilities = (logits / (config.temperature or 1)).softmax(1)
    if config.top_k or config.top_p:
        best = probabilities.topk(min(config.top_k or logits.shape[1], logits.shape[1])).values
        is_kept = best.cumsum(1) - best < (config.top_p or 2) * best.sum(1, keepdim=True)
        probabilities = probabilities * (probabilities >= best.masked_fill(~is_kept, 1).amin(1, keepdim=True))
    # In the vocabulary's order, where rounding can move a draw only across one edge, and not reorder the tokens.
    edges = probabilities.double().cumsum(1)
    tokens = torch.searchsorted(edges, draws[:, None] * edges[:, -1:], right=True).clamp(max=logits.shape[1] - 1)
    return torch.stack([torch.zeros_like(tokens), tokens], dim=2).float()


class Search:
    """One prompt's beams, by transformers' rules. Greedy and sampled decoding are one beam with one candidate."""

    def __init__(
        self, config: DecodingConfig, stop_ids: frozenset[int], ends: Callable[[tuple[int, ...]], bool] | None = None
    ) -> None:
        """`ends` may end a beam by its tokens, besides the `stop_ids`."""
        self._config, self._stop_ids, self._ends = config, stop_ids, ends
        self.live: list[Beam] = [(np.float32(0), ())]
        self._finished: list[Beam] = []

    @staticmethod
    def candidates_needed(config: DecodingConfig, stop_ids: frozenset[int]) -> int:
        """Returns how many candidates let every beam go on, even if all that could stop do."""
        return 1 if config.num_beams == 1 else max(2, 1 + len(stop_ids)) * config.num_beams

    @property
    def best(self) -> list[int]:
        return list(self._finished[0][1])

    def advance(self, candidates: np.ndarray) -> list[int]:
        """Takes [live beams, count, 2]. Returns the beam that each of the new live ones continues."""
        width = self._config.num_beams
        length = len(self.live[0][1]) + 1
        count = candidates.shape[1]
        divisor = np.float32(length**self._config.length_penalty)
        totals = candidates[:, :, 0] + np.array([score for score, _ in self.live], np.float32)[:, None]
        live: list[Beam] = []
        parents = []
        for rank, flat in enumerate(np.argsort(-totals, axis=None, kind="stable")[:count].tolist()):
            parent, column = divmod(flat, count)
            tokens = (*self.live[parent][1], int(candidates[parent, column, 1]))
            has_stopped = tokens[-1] in self._stop_ids or (self._ends and self._ends(tokens))
            if has_stopped or length == self._config.max_target_length:
                if rank < width:
                    self._finished.append((totals[parent, column] / divisor, tokens))
            elif len(live) < width:
                live.append((totals[parent, column], tokens))
                parents.append(parent)
        self._finished = sorted(self._finished, key=lambda beam: -beam[0])[:width]
        if live and len(self._finished) == width and live[0][0] / divisor <= self._finished[-1][0]:
            live, parents = [], []
        self.live = live
        return parents
