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
    "changed under a view": (changed_under_a_view, 0),
    "filled slice by slice": (filled, 1),
    "filled under a view": (filled_under_a_view, 0),
    "a slice read after filling": (slice_read_after_filling, 0),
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
