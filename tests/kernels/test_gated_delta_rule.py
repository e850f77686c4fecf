"""The chunked gated delta rule against its definition, token by token in fp64."""

import pytest
import torch
import torch.nn.functional as F

from megatron_lite.kernels import gated_delta_rule
from megatron_lite.kernels.gated_delta_rule import (
    DeltaInputs,
    delta_rule_backward,
    delta_rule_forward,
    delta_rule_step,
    state_map,
)

BATCH, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE = 2, 2, 4, 8, 5


@pytest.fixture(autouse=True)
def spans_of_two_chunks(monkeypatch):
    monkeypatch.setattr(gated_delta_rule, "_SPAN_ROWS", BATCH * HEADS * 2 * gated_delta_rule.CHUNK)


def recurrence(query, key, value, log_decay, beta, state):
    query, key = (each.repeat_interleave(HEADS // KEY_HEADS, dim=2) for each in (query, key))
    outputs = []
    for at in range(value.shape[1]):
        state = state * log_decay[:, at, :, None, None].exp()
        error = value[:, at] - torch.einsum("bhk,bhkv->bhv", key[:, at], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, at], key[:, at], error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", query[:, at], state))
    return torch.stack(outputs, dim=1), state


def random_case(tokens, kind):
    torch.manual_seed(0)
    query, key = torch.randn(2, BATCH, tokens, KEY_HEADS, KEY_SIZE)
    log_decay, beta, dice = torch.rand(3, BATCH, tokens, HEADS)
    log_decay = -0.02 * log_decay
    if kind == "strong decays":  # among weak ones, which must survive them
        log_decay[dice < 0.1] = -3e4
        log_decay[dice > 0.8] *= 500
    if kind == "resets":
        log_decay[dice < 0.02] = -torch.inf
        log_decay[0, 63:65] = -torch.inf
    if kind == "like keys":  # the triangular system is then at its worst
        key, beta = 1 + 0.1 * key, 1 - 0.01 * beta
    inputs = DeltaInputs(query, F.normalize(key, dim=-1), torch.randn(*beta.shape, VALUE_SIZE), log_decay, beta)
    return inputs, *torch.randn(2, BATCH, HEADS, KEY_SIZE, VALUE_SIZE), torch.randn_like(inputs.value)


def assert_near(ours, theirs):
    assert (ours - theirs).abs().max() <= 2e-5 * theirs.abs().max()


@pytest.mark.parametrize(
    ("tokens", "kind"),
    [(1, "plain"), (64, "plain"), (301, "plain"), (130, "strong decays"), (256, "resets"), (150, "like keys")],
)
def test_values_and_gradients_equal_the_recurrence(tokens, kind):
    inputs, state, last_grad, grad = random_case(tokens, kind)
    leaves = [each.double().requires_grad_() for each in (*inputs, state)]
    expected, last = recurrence(*leaves)
    *grads, first_grad = torch.autograd.grad([expected, last], leaves, [grad.double(), last_grad.double()])
    out, states = delta_rule_forward(inputs, state)
    assert_near(out, expected)
    assert_near(states[-1], last)
    for ours, theirs in zip(delta_rule_backward(inputs, states, grad, last_grad), grads, strict=True):
        assert_near(ours, theirs)
    for whole_map, start, end in ((state_map(inputs), state, last), (state_map(inputs, grad), last_grad, first_grad)):
        assert_near(whole_map[..., :KEY_SIZE] @ start + whole_map[..., KEY_SIZE:], end)


def test_a_step_equals_the_recurrence():
    inputs, state, _, _ = random_case(1, "plain")
    for ours, theirs in zip(delta_rule_step(inputs, state), recurrence(*inputs, state), strict=True):
        assert_near(ours, theirs)


def test_nothing_crosses_a_reset():
    inputs, state, last_grad, grad = random_case(200, "plain")
    inputs.log_decay[:, 70] = -torch.inf
    out, states = delta_rule_forward(inputs, state)
    inputs.value[:, :70] *= 1000
    assert delta_rule_forward(inputs, 1000 * state)[0][:, 70:].equal(out[:, 70:])
    grad[:, :70] = 0
    assert not any(each[:, :70].any() for each in delta_rule_backward(inputs, states, grad, last_grad))
