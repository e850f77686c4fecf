"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024) in chunks, in fp32 and outside autograd.

Each head has a state S of [key size, value size]. A token decays it, corrects what it holds for its key, and reads it:

    S = exp(log_decay) S;    delta = beta (value - key S);    S += key^T delta;    out = query S

The deltas of a chunk solve one triangular system, so a whole chunk maps S to `transition @ S + addition`. Only that
matmul runs once for each chunk. All else runs on a span of many chunks at once, and backward computes it again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64
_SPAN_ROWS = 2**16  # samples x tokens x heads. It bounds the working memory, and gives each of a GPU's launches work.


class DeltaInputs(NamedTuple):
    query: Tensor  # [batch, tokens, key heads, key size]; each head serves a run of value heads
    key: Tensor  # the same, and no longer than 1
    value: Tensor  # [batch, tokens, heads, value size]
    log_decay: Tensor  # [batch, tokens, heads]; -inf clears the state
    beta: Tensor  # [batch, tokens, heads]

    def zero_state(self) -> Tensor:
        batch, _, heads, value_size = self.value.shape
        return self.value.new_zeros(batch, heads, self.key.shape[3], value_size, dtype=torch.float32)


def span_length(batch: int, heads: int) -> int:
    return max(1, _SPAN_ROWS // (batch * heads * CHUNK)) * CHUNK


def delta_rule_forward(inputs: DeltaInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the output, shaped like the values, and the states before each span and after the last."""
    out, states = inputs.value.new_empty(inputs.value.shape), [state]
    for span in _spans(inputs):
        chunks = _Chunks(inputs, span)
        chunk_states = scan(chunks.transitions, chunks.additions(), states[-1])
        _unchunk_into(out[:, span], chunks.output(chunk_states[:-1]))
        states.append(chunk_states[-1].clone())
    return out, torch.stack(states)


def delta_rule_backward(inputs: DeltaInputs, states: Tensor, grad: Tensor, state_grad: Tensor) -> list[Tensor]:
    """Returns the inputs' gradients. `states` are the forward pass's, and `state_grad` is that of the last one."""
    grads = [each.new_empty(each.shape) for each in inputs]
    for number, span in reversed(list(enumerate(_spans(inputs)))):
        chunks, out_grad = _Chunks(inputs, span), _chunked(grad[:, span])
        chunk_states = scan(chunks.transitions, chunks.additions(), states[number])
        state_grads = scan(chunks.transitions, chunks.state_grads(out_grad), state_grad, backward=True)
        for whole, part in zip(grads, chunks.gradients(out_grad, chunk_states[:-1], state_grads[1:]), strict=True):
            _unchunk_into(whole[:, span], part)
        state_grad = state_grads[0].clone()
    return grads


def delta_rule_step(inputs: DeltaInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    """Takes a single token, and returns its output and the next state."""
    query, key, value, log_decay, beta = (each[:, 0, :, None].float() for each in inputs)
    query, key = (_for_value_heads(each, value.shape[1], dim=1) for each in (query, key))
    state = state * log_decay.exp()[..., None]
    state = state + key.mT * (beta[..., None] * (value - key @ state))
    return (query @ state).transpose(1, 2).to(inputs.value.dtype), state


def state_map(inputs: DeltaInputs, grad: Tensor | None = None) -> Tensor:
    """Returns the transition and the addition of all the tokens together, side by side.

    Given the output's gradient, it is instead the map from the last state's gradient to the first one's.
    """
    zeros, backward = inputs.zero_state(), grad is not None
    key_size = zeros.shape[2]
    total = torch.cat([torch.eye(key_size, device=zeros.device).expand(*zeros.shape[:2], -1, -1), zeros], dim=-1)
    for span in _spans(inputs)[:: -1 if backward else 1]:
        chunks = _Chunks(inputs, span)
        additions = chunks.additions() if grad is None else chunks.state_grads(_chunked(grad[:, span]))
        total = scan(chunks.transitions, F.pad(additions, (key_size, 0)), total, backward)[0 if backward else -1]
    return total


def scan(transitions: Tensor, additions: Tensor, start: Tensor, backward: bool = False) -> Tensor:
    """Takes [steps, batch, heads, rows, columns], and returns the states between the steps and at both ends.

    Going `backward` it starts at the end, and multiplies by the transposed transitions.
    """
    steps = len(transitions)
    states = start.new_empty(steps + 1, *start.shape)
    states[steps if backward else 0] = start
    matrices, terms, slots = (each.flatten(1, 2).unbind() for each in (transitions, additions, states))
    if backward:
        matrices, terms, slots = tuple(each.mT for each in matrices[::-1]), terms[::-1], slots[::-1]
    for step in range(steps):
        torch.baddbmm(terms[step], matrices[step], slots[step], out=slots[step + 1])
    return states


class _Chunks:
    """What a span's chunks compute without knowing their states. Tensors are [chunks, batch, heads, CHUNK, ...]."""

    def __init__(self, inputs: DeltaInputs, span: slice) -> None:
        query, key, self.value, log_decay, self.beta = (_chunked(each[:, span]) for each in inputs)
        self.key_heads, heads = key.shape[2], self.value.shape[2]
        self.query, self.key = (_for_value_heads(each, heads, dim=2) for each in (query, key))
        # Each pair has a sum of its own. A difference of running sums would lose weak decays that follow a strong one.
        self.decays = log_decay.expand(*log_decay.shape[:-1], CHUNK).tril(-1).cumsum(-2).exp_().tril_()  # [to, from]
        self.from_start, self.to_end = log_decay.cumsum(-2).exp_(), self.decays[..., -1, :, None]
        self.overlaps = (self.key @ self.key.mT).mul_(self.decays).tril_(-1)
        identity = torch.eye(CHUNK, device=key.device)
        self.inverse = torch.linalg.solve_triangular(
            self.beta * self.overlaps, identity, upper=False, unitriangular=True
        )
        # The deltas are `written - erased @ state`.
        weights = self.inverse * self.beta.mT
        self.written, self.erased = weights @ self.value, (weights * self.from_start.mT) @ self.key
        self.end_key = self.to_end * self.key
        self.transitions = (self.end_key.mT @ self.erased).neg_()
        self.transitions.diagonal(dim1=-2, dim2=-1).add_(self.from_start[..., -1, :])

    def additions(self) -> Tensor:
        return self.end_key.mT @ self.written

    def output(self, states: Tensor) -> Tensor:
        """Returns the chunks' outputs, given the state before each."""
        return (self._scores() @ self._deltas(states)).addcmul_(self.from_start, self.query @ states)

    def state_grads(self, grad: Tensor) -> Tensor:
        """Returns what each chunk's own output adds to the gradient of the state before it."""
        return (self.from_start * self.query - self._scores() @ self.erased).mT @ grad

    def gradients(self, grad: Tensor, states: Tensor, next_grads: Tensor) -> Sequence[Tensor]:
        """Returns the inputs' gradients. `next_grads` are the gradients of the states after each chunk."""
        scores, deltas = self._scores(), self._deltas(states)
        # The system is (1 + beta overlaps) deltas = beta (value - from_start key state).
        right_grad = self.inverse.mT @ (scores.mT @ grad).add_(self.end_key @ next_grads)
        left_grad = (right_grad @ deltas.mT).neg_().tril_(-1)
        scores_grad, end_key_grad = grad @ deltas.mT, deltas @ next_grads.mT
        # What reaches queries and keys through the state before the chunk; the latter apart from -beta.
        via_query, via_key = (grad @ states.mT).mul_(self.from_start), (right_grad @ states.mT).mul_(self.from_start)
        recalled, left_terms = _dot(via_key, self.key), left_grad * self.overlaps
        beta_grad = _dot(right_grad, self.value) - recalled + left_terms.sum(-1, keepdim=True)

        # The gradients of the logarithms of `decays` and `from_start`. A token's decay is in all pairs that span it.
        pair_grads = (scores_grad * scores).addcmul_(self.beta, left_terms)
        pair_grads[..., -1:, :].add_(_dot(end_key_grad, self.end_key).mT)
        start_grads = _dot(via_query, self.query) - self.beta * recalled
        start_grads[..., -1, :].add_(self.from_start[..., -1, :] * _dot(states, next_grads).sum(-2))
        decay_grad = _sum_of_later(pair_grads).tril_(-1).sum(-1, keepdim=True) + _sum_of_later(start_grads)

        scores_grad.mul_(self.decays)
        left_grad.mul_(self.decays).mul_(self.beta)
        query_grad = via_query.add_(scores_grad @ self.key)
        key_grad = (scores_grad.mT @ self.query).add_((left_grad + left_grad.mT) @ self.key)
        key_grad.addcmul_(self.to_end, end_key_grad).addcmul_(self.beta, via_key, value=-1)
        query_grad, key_grad = (each.unflatten(2, (self.key_heads, -1)).sum(3) for each in (query_grad, key_grad))
        return query_grad, key_grad, right_grad.mul_(self.beta), decay_grad, beta_grad

    def _scores(self) -> Tensor:
        return (self.query @ self.key.mT).mul_(self.decays)

    def _deltas(self, states: Tensor) -> Tensor:
        return self.written - self.erased @ states


def _spans(inputs: DeltaInputs) -> list[slice]:
    batch, tokens, heads, _ = inputs.value.shape
    length = span_length(batch, heads)
    return [slice(start, start + length) for start in range(0, tokens, length)]


def _chunked(tokens: Tensor) -> Tensor:
    """[batch, tokens, heads, size or nothing] -> [chunks, batch, heads, CHUNK, size or 1]. Zeros change no state."""
    tokens = tokens if tokens.ndim == 4 else tokens[..., None]
    if missing := -tokens.shape[1] % CHUNK:
        tokens = F.pad(tokens, (0, 0, 0, 0, 0, missing))
    chunks = tokens.unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4)
    return chunks.new_empty(chunks.shape, dtype=torch.float32).copy_(chunks)


def _unchunk_into(tokens: Tensor, chunks: Tensor) -> None:
    tokens.copy_(chunks.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : tokens.shape[1]].view_as(tokens))


def _for_value_heads(tensor: Tensor, heads: int, dim: int) -> Tensor:
    return tensor if tensor.shape[dim] == heads else tensor.repeat_interleave(heads // tensor.shape[dim], dim)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def _sum_of_later(rows: Tensor) -> Tensor:
    """Adds to each row all that follow it."""
    return rows.flip(-2).cumsum(-2).flip(-2)
