"""What no branch can hold is a step between branches: routing, experts, a log, a write to a new tensor."""

import logging
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import triton_tiles as tt
from tests.nn.families import assert_train_alike, fused_steps, twins
from tests.nn.test_own_models import WIDTH, Bare, assert_alike, norm, reason
from tests.nn.test_own_models import twins as converted_and_not
from tests.support import randn

logger = logging.getLogger(__name__)


def hidden(s, x):
    return (x @ s.a).tanh()


def divided_in_place(s, x):
    values, indices = (y := hidden(s, x)).topk(4)
    values /= values.sum(-1, keepdim=True) + 9
    return (y.scatter(-1, indices, values).sin() @ s.b).tanh()


def read_and_then_changed(s, x):
    y = hidden(s, x) * 2
    earlier = y + 1
    y.mul_(3)
    return (earlier @ s.b).sin() * y


def changed_under_a_view(s, x):
    y = hidden(s, x) * 2
    view = y.unsqueeze(0)
    y.mul_(3)
    return view


def filled(s, x):
    whole = x.new_zeros(*x.shape[:-1], 2 * WIDTH)
    first, second = hidden(s, x), (x @ s.b).sin()
    whole[..., :WIDTH].copy_(first)
    whole[..., WIDTH:].add_(second)
    return whole.cos()


def filled_under_a_view(s, x):
    whole = x.new_zeros(x.shape)
    view = whole[..., :8]
    whole[..., :4].copy_(hidden(s, x)[..., :4])
    return view


def slice_read_after_filling(s, x):
    whole = x.new_zeros(x.shape)
    part = whole[..., :8].copy_(hidden(s, x)[..., :8])
    whole[..., :4].mul_(2)
    return part


def items_set(s, x):
    y = torch.stack([hidden(s, x), (x @ s.b).sin()])
    first = y[0]
    first[..., 1::3] = y[1, ..., 1::3]
    y[1, ..., 0] = 2
    return (first @ s.b).tanh() + y[1]


def read_and_then_added_to(s, x):
    y = (hidden(s, x).repeat(2, 1, 1, 1) * 2).contiguous()
    earlier = ((y[1] + 1) @ s.b).sin()
    y[1:] += earlier
    return y.permute(1, 2, 0, 3) * (x @ s.b + y[1]).unsqueeze(2)


def set_before_an_epilogue_reads(s, x):
    y, product = hidden(s, x) * 2, x @ s.b
    earlier = product + y
    y[..., :4] = 0
    return (earlier * y).tanh()


def set_under_a_reshape(s, x):
    y = (x + s.bias).sin() * 2
    rows = y.reshape(-1, WIDTH)
    y[..., :4] = 0
    return (rows @ s.b).tanh()


def set_in_a_possible_copy(s, x):
    y = x * 2
    y.contiguous()[..., :4] = 0
    return (y @ s.b).tanh()


def in_a_context(s, x):
    with nullcontext():
        return nn.SiLU()(x @ s.a)


# With whether each fuses.
STEPS = {
    "topk by its fields": (lambda s, x: (torch.topk(hidden(s, x), 2).values @ s.b[:2]).sin(), 1),
    "max by its fields": (lambda s, x: (y := hidden(s, x)) / y.max(-1, keepdim=True).values, 1),
    "the largest of all tokens": (lambda s, x: hidden(s, x).max(1).values, 0),
    "a division in place": (divided_in_place, 1),
    "read and then changed": (read_and_then_changed, 1),
    "changed under a view": (changed_under_a_view, 1),
    "filled slice by slice": (filled, 1),
    "filled under a view": (filled_under_a_view, 1),
    "a slice read after filling": (slice_read_after_filling, 1),
    "items set through views": (items_set, 1),
    "read and then added to": (read_and_then_added_to, 1),
    "set before an epilogue reads": (set_before_an_epilogue_reads, 1),
    "set under what may be a view": (set_under_a_reshape, 0),
    "set in what may be a copy": (set_in_a_possible_copy, 0),
    "the largest of all elements": (lambda s, x: (y := hidden(s, x)) / y.max(), 1),
    "a scaled residual": (lambda s, x: norm(hidden(s, x)) * (w := s.bias.sigmoid()) + (1 - w).sqrt() * x, 1),
    "an activation made in a context": (in_a_context, 1),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step(name):
    body, fuses = STEPS[name]
    ours, theirs = converted_and_not(Bare(body))
    assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True))
    assert bool(fused_steps(ours)) == fuses, reason(ours)


def test_several_residual_streams():
    def body(s, x):
        mixes = (x.flatten(2) @ s.stacked.flatten(0, 1))[..., :2].sigmoid()
        return x + hidden(s, norm((mixes[..., None] * x).sum(2)))[:, :, None]

    ours, theirs = converted_and_not(Bare(body))
    for batch, length in ((2, 3), (3, 2)):
        assert_alike(ours, theirs, randn(batch, length, 2, WIDTH, grad=True))
    assert fused_steps(ours), reason(ours)
    assert ours._traces.count == 1


class Biased(nn.Module):
    """Attention with ALiBi, as a table that is longer than the keys, or with rows for each sample."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, bias):
        batch, length, _ = x.shape
        q, k, v = (y.view(batch, length, 2, -1).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        if self.is_by_sample:
            bias = bias.view(batch, 2, 1, length)
        else:
            bias = bias[:, max(0, bias.size(1) - length) :, max(0, bias.size(2) - length) :]
        return (q @ k.mT / 4 + bias).softmax(-1) @ v


@pytest.mark.parametrize("is_by_sample", [False, True])
def test_one_trace_serves_the_biases_of_all_lengths(is_by_sample):
    block = Biased()
    block.is_by_sample = is_by_sample
    ours, theirs = converted_and_not(block)
    for batch, length in ((2, 5), (3, 4), (1, 8), (2, 9)):
        bias = randn(2 * batch, 1, length) if is_by_sample else randn(2, 1, 9)
        assert_alike(ours, theirs, randn(batch, length, WIDTH, grad=True), bias)
        assert reason(ours) is None
        assert ours._traces.count == (2 if length == 9 and not is_by_sample else 1)


def test_residual_streams_that_come_first():
    ours, theirs = converted_and_not(Bare(lambda s, x: x + hidden(s, norm(x[0]))))
    for batch, length in ((2, 3), (3, 2)):
        assert_alike(ours, theirs, randn(2, batch, length, WIDTH, grad=True))
    assert fused_steps(ours), reason(ours)
    assert ours._traces.count == 1


def test_a_layer_that_is_called_without_gradients():
    def body(s, x):
        with torch.no_grad():
            gate = s.layer(x).sigmoid()
        return hidden(s, x) * gate

    block = Bare(body)
    block.layer = nn.Linear(WIDTH, WIDTH)
    ours, theirs = converted_and_not(block)
    assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True))
    assert not {"layer", "sigmoid"} & set(ours._traces.latest.unfused)


def test_each_call_logs_once(caplog):
    ours, _ = converted_and_not(Bare(lambda s, x: logger.warning("slow: %s", "yes") or hidden(s, x)))
    for count in (1, 2):
        ours(randn(2, 3, WIDTH))
        assert caplog.messages == ["slow: yes"] * count
    assert fused_steps(ours), reason(ours)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 4), tt.nn.Experts(4, WIDTH, 16)
        self.shared, self.share = tt.nn.GatedMLP(WIDTH, 16), nn.Linear(WIDTH, 1)

    def forward(self, x):
        weights, index = self.router(x).sigmoid().topk(2)
        return self.experts(x, index, top_k_weights=weights) + self.shared(x) * self.share(x).sigmoid()


def test_topk_and_experts_are_steps_and_a_shared_expert_stays_gated():
    ours, theirs = converted_and_not(Routed())
    assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True))
    assert "gated 1" in fused_steps(ours)
    assert ours._traces.latest.unfused == ("topk", "experts", "share")


def test_a_layer_with_latent_attention_and_experts_is_one_block_until_other_experts_are_chosen():
    ours, theirs = twins("deepseek_v3")
    assert_train_alike(ours, theirs, use_cache=False)
    (layer,) = ours.model.layers
    assert fused_steps(layer), reason(layer)
    ours.set_experts_implementation("eager")
    with torch.no_grad():
        ours(torch.tensor([[3, 4]], device=ours.device), use_cache=False)
    assert not fused_steps(layer)


class Modulated(nn.Module):
    """A diffusion transformer's MLP, with adaLN."""

    def __init__(self):
        super().__init__()
        self.modulation, self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)

    def forward(self, x, condition):
        shift, scale, gate = self.modulation(F.silu(condition)).chunk(3, dim=1)
        y = F.layer_norm(x, (WIDTH,)) * (1 + scale[:, None]) + shift[:, None]
        return x + gate.unsqueeze(1) * self.down(F.gelu(self.up(y), approximate="tanh"))


@pytest.mark.parametrize(("batch", "length"), [(1, 3), (2, 2)])
def test_a_norm_takes_a_modulation_for_each_sample(batch, length):
    ours, theirs = converted_and_not(Modulated())
    assert_alike(ours, theirs, randn(batch, length, WIDTH, grad=True), randn(batch, WIDTH))
    assert fused_steps(ours).endswith("norm 1 1")
    assert not {"layer_norm", "mul"} & set(ours._traces.latest.unfused)


def test_a_norm_takes_a_gate():
    ours, theirs = converted_and_not(Bare(lambda s, x: (norm(x.cumsum(1)) * F.silu((x @ s.a).cumsum(1))) @ s.b))
    assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True))
    assert fused_steps(ours) == "norm 1"
