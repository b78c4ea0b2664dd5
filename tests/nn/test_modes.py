"""A `forward` may turn gradients or autocast off for some of its calls."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.nn.families import assert_agree, fused_steps
from tests.nn.test_own_models import WIDTH, Bare, assert_alike, norm, reason, twins
from tests.support import DEVICE, randn

LENGTH = 3  # which no stand-in for a size is


@torch.no_grad()
def constant(function, *args):
    return function(*args)


def hidden(s, x):
    return (x @ s.a).tanh()


def written_to(s, x):
    y = hidden(s, x) * 2
    with torch.no_grad():
        y.mul_(3)
    return y


def left_off(s, x):
    y = hidden(s, x)
    torch.no_grad().__enter__()
    return y


# With whether each fuses.
WITHOUT_GRADIENTS = {
    "a factor": (lambda s, x: (y := hidden(s, x)) * constant(lambda: y.exp() + s.bias), 1),
    "a product": (lambda s, x: hidden(s, x) * constant(lambda: (norm(x) @ s.b).sin()), 1),
    "a view": (lambda s, x: (hidden(s, x) * constant(lambda: s.bias[None])).sin(), 1),
    "a weight": (lambda s, x: (x @ constant(lambda: s.a.T)).tanh(), 1),
    "a cast that gives its tensor back": (lambda s, x: constant(hidden(s, x).float) * x, 1),
    "a copy that gives its input back": (lambda s, x: hidden(s, constant(x.contiguous)), 0),
    "a write": (written_to, 0),
}


@pytest.mark.parametrize("name", WITHOUT_GRADIENTS)
def test_no_grad(name):
    body, fuses = WITHOUT_GRADIENTS[name]
    ours, theirs = twins(Bare(body))
    assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True))
    assert bool(fused_steps(ours)) == fuses, reason(ours)


class Layers(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.second, self.body = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), body

    def forward(self, x):
        return self.body(self, x)


@pytest.mark.parametrize("after", [torch.sin, lambda y: y.cumsum(1)], ids=["in a branch", "alone"])
def test_a_layer_under_no_grad_gets_no_gradient(after):
    ours, theirs = twins(Layers(lambda s, x: s.first(x).tanh() * constant(lambda: after(s.second(x.flip(1))))))
    assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True))
    assert fused_steps(ours), reason(ours)


def in_fp32(s, x):
    y = s.first(x).tanh()
    with torch.autocast(DEVICE, enabled=False):
        return y, s.second(x.flip(1)), x @ x.mT, F.linear(x.flip(0), s.first.weight).sin()


def test_autocast_is_off_where_the_forward_turns_it_off():
    ours, theirs = twins(Layers(in_fp32))
    x = randn(2, 3, WIDTH)
    with torch.autocast(DEVICE, torch.bfloat16):
        found, expected = ours(x), theirs(x)
    assert [y.dtype for y in found] == [torch.bfloat16, *[torch.float32] * 3]
    assert_agree(found[1:], expected[1:])
    assert fused_steps(ours) == "1 | 1", reason(ours)


def test_a_mode_that_is_left_on_is_the_real_calls_doing():
    ours, _ = twins(Bare(left_off))
    with torch.enable_grad():
        assert ours(randn(2, 3, WIDTH)).requires_grad
        assert not torch.is_grad_enabled()
    assert "leaves it so" in reason(ours)


def test_a_real_forward_in_another_mode_is_noticed():
    def body(s, x):
        return constant(hidden, s, x) if x.size(1) is LENGTH else hidden(s, x)

    block, _ = twins(Bare(body))
    assert not block(randn(2, LENGTH, WIDTH)).requires_grad
    assert "in another mode" in reason(block)
