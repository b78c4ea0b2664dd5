"""Experts that are two batched products on every token run only on the tokens that chose them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.nn.families import assert_agree
from tests.nn.test_own_models import WIDTH, assert_alike, reason, twins
from tests.support import DEVICE, kernels_of, randn, recording

EXPERTS, HIDDEN = 4, 16


def sigmoid_of_chosen(logits, count=2, rest=-torch.inf):
    values, index = logits.topk(count, dim=1)
    return torch.full_like(logits, rest).scatter_(1, index, values).float().sigmoid().to(logits.dtype)


def softmax_before_choosing(logits):
    values, index = logits.softmax(-1).topk(2)
    return torch.zeros_like(logits).scatter(-1, index, values.to(logits.dtype))


def softmax_after_choosing(logits):
    values, index = logits.topk(2)
    return F.softmax(torch.full_like(logits, -torch.inf).scatter(-1, index, values), dim=-1)


def chosen_or_not(logits):
    return torch.zeros_like(logits, dtype=torch.bool).scatter(-1, logits.topk(2).indices, True)


def gated(y):
    gate, up = y.chunk(2, dim=-1)
    return up * F.silu(gate)


def scaling_the_input(s, x, weights, activation=gated):
    rows = x.repeat(EXPERTS, 1) * weights.transpose(0, 1).reshape(-1, 1)
    y = torch.bmm(activation(torch.bmm(rows.view(EXPERTS, -1, WIDTH), s.up)), s.down).view(-1, WIDTH)
    return y.reshape(EXPERTS, -1, WIDTH).sum(dim=0)


def scaling_the_result(s, x, weights):
    return (F.gelu(x @ s.down.mT) @ s.down * weights.t()[..., None]).sum(0)


def scaling_the_activation(s, x, weights):
    return torch.bmm(weights.T.unsqueeze(-1) * gated(x[None].expand(EXPERTS, -1, -1) @ s.up), s.down).sum(0)


def not_zero_at_zero(y):
    gate, up = y.chunk(2, dim=-1)
    return (up + 1) * gate.sigmoid()


def read_elsewhere(s, x, weights):
    y = gated(x @ s.up) @ s.down
    return (y * weights.t()[..., None]).sum(0) + y[0]


def repeated_along_columns(s, x, weights):
    return ((gated(x.repeat(1, EXPERTS).view(EXPERTS, -1, WIDTH) @ s.up) @ s.down) * weights.t()[..., None]).sum(0)


class Mixture(nn.Module):
    def __init__(self, route, experts):
        super().__init__()
        self.route, self.experts = route, experts
        self.norm, self.router = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, EXPERTS)
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 2 * HIDDEN) / 4)
        self.down = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / 4)

    def forward(self, x):
        rows = self.norm(x).reshape(-1, WIDTH)
        return x + self.experts(self, rows, self.route(self.router(rows))).view(x.shape)


SPARSE = {
    "one choice scales the input": (lambda y: sigmoid_of_chosen(y, 1), scaling_the_input),
    "two choices scale the input": (sigmoid_of_chosen, scaling_the_input),
    "they scale the result": (softmax_before_choosing, scaling_the_result),
    "they scale the activation": (softmax_after_choosing, scaling_the_activation),
}
DENSE = {
    "every expert has a weight": (lambda y: y.softmax(-1), scaling_the_result),
    "the others' weights are not zero": (lambda y: sigmoid_of_chosen(y, rest=0), scaling_the_input),
    "the weights are no floats": (chosen_or_not, scaling_the_result),
    "a row of zeros gives a result": (sigmoid_of_chosen, lambda *x: scaling_the_input(*x, not_zero_at_zero)),
    "an expert's result is read": (sigmoid_of_chosen, read_elsewhere),
    "the weights are not transposed": (lambda y: sigmoid_of_chosen(y).view(EXPERTS, -1).t(), scaling_the_result),
    "the rows are not the tokens": (sigmoid_of_chosen, repeated_along_columns),
}


@pytest.mark.parametrize("name", [*SPARSE, *DENSE])
def test_batched_experts(name):
    ours, theirs = twins(Mixture(*(SPARSE | DENSE)[name]))
    with recording() as plans:
        assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True))
    assert reason(ours) is None
    assert any("sum_rows" in kernel for kernel in kernels_of(plans)) == (name in SPARSE)
    assert {"bmm", "matmul"}.isdisjoint(ours._traces.latest.unfused) == (name in SPARSE)


def test_under_autocast():
    ours, theirs = twins(Mixture(sigmoid_of_chosen, scaling_the_input))
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True), tolerance=0.03)
    assert "bmm" not in ours._traces.latest.unfused


@pytest.mark.parametrize("name", ["two choices scale the input", "they scale the result"])
def test_a_second_derivative(name):
    results, x = [], randn(2, 3, WIDTH, grad=True)
    for model in twins(Mixture(*SPARSE[name])):
        first = torch.autograd.grad(model(x).square().sum(), [x, model.down], create_graph=True)
        penalty = sum(each.square().sum() for each in first)
        results.append([*first, *torch.autograd.grad(penalty, [x, model.down, model.router.weight])])
    assert_agree(*results)
