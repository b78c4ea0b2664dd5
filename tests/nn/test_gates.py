"""In bf16, a gated activation's derivative comes from its gate and its result."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import triton_tiles as tt
from tests.nn.families import branches_behind
from tests.nn.twins import assert_alike, trained
from tests.support import DEVICE, randn, recording

WIDTH, HIDDEN, BRAIN = 16, 40, torch.bfloat16


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation, self.norm = activation, nn.RMSNorm(WIDTH)
        self.a, self.b, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        x = self.norm(x)
        return self.down(self.activation(self.a(x), self.b(x)))


def swiglu(a, b):
    return F.silu(a) * b


def twins(activation=swiglu, dtype=BRAIN, change=None):
    theirs = Block(activation).to(DEVICE, dtype)
    if change:
        with torch.no_grad():
            change(theirs)
    return tt.nn.convert(copy.deepcopy(theirs)), theirs, randn(2, 9, WIDTH).to(dtype).requires_grad_()


def hidden_results(model, x):
    """How many matrices of the hidden width the forward pass allocates."""
    with recording() as plans:
        assert branches_behind(model(x))
    return sum(result.shape[-1] == HIDDEN for plan in plans for result in plan.results)


@pytest.mark.parametrize(
    ("activation", "dtype", "stored"),
    [
        (swiglu, BRAIN, 2),
        (lambda a, b: a * F.gelu(b, approximate="tanh"), BRAIN, 2),
        (lambda a, b: b * torch.sigmoid(1.702 * a) * a, BRAIN, 2),
        (swiglu, torch.float16, 3),
        (lambda a, b: a * b * torch.sigmoid(a + b), BRAIN, 3),
        (lambda a, b: torch.sigmoid(a) * b, BRAIN, 3),
    ],
)
def test_forms(activation, dtype, stored):
    ours, theirs, x = twins(activation, dtype)
    assert hidden_results(ours, x) == stored
    assert_alike(ours, theirs, x)


def scale(name, factor, model):
    for parameter in getattr(model, name).parameters():
        parameter.mul_(factor)


@pytest.mark.parametrize(("name", "factor"), [("a", 1e-12), ("a", 100), ("b", 0), ("b", 1e-12), ("b", 1e12)])
def test_any_scale(name, factor):
    assert_alike(*twins(change=partial(scale, name, factor)))


def test_a_gate_of_zeros_gets_its_gradient():
    def of_the_gate(model, x):
        return torch.autograd.grad(model(x).sum(), [x, *model.a.parameters()])

    ours, theirs, x = twins(change=partial(scale, "a", 0))
    assert_alike(ours, theirs, x, lambda model, x: of_the_gate(model, x)[1:])
    assert of_the_gate(ours, x)[0].abs().max() < 1e-18


@pytest.mark.parametrize("frozen", [["a"], ["down"], ["a", "norm"], ["b", "norm", "down"]])
def test_frozen_layers(frozen):
    ours, theirs, x = twins(change=lambda model: [getattr(model, name).requires_grad_(False) for name in frozen])
    assert_alike(ours, theirs, x.detach())


@pytest.mark.parametrize("frozen", [[], ["a", "b"]])
def test_second_derivatives(frozen):
    def of_a_penalty(model, x):
        (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [x, *trained(model)])

    change = lambda model: [getattr(model, name).requires_grad_(False) for name in frozen]  # noqa: E731
    assert_alike(*twins(change=change), of_a_penalty)
