"""Attention that is written by hand scales its queries, in their epilogue, in place of its scores."""

import pytest
import torch
from torch import nn

from tests.nn.test_own_models import HEADS, WIDTH, Bare, assert_alike, reason, twins
from tests.support import DEVICE, randn


class Attention(nn.Module):
    def __init__(self, scores):
        super().__init__()
        self.qkv, self.out, self.scores = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), scores
        self.slopes = nn.Parameter(torch.rand(HEADS, 1, 1))

    def forward(self, x, mask):
        q, k, v = (y.unflatten(-1, (HEADS, -1)).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        return self.out((self.scores(self, q, k, mask).softmax(-1).to(v.dtype) @ v).transpose(1, 2).flatten(2)).tanh()


def read_twice(s, q, k, mask):
    return (scores := q @ k.mT) / 4 + scores.sum(-1, keepdim=True) * mask.exp()


# With whether the scale is then torch's.
SCORES = {
    "divided": (lambda s, q, k, mask: torch.matmul(q, k.mT) / 4 + mask, False),
    "multiplied, and filled in place": (lambda s, q, k, mask: (0.25 * (q @ k.mT)).masked_fill_(mask < 0, -1e4), False),
    "scaled up": (lambda s, q, k, mask: q @ k.mT * 1.5 + mask, True),
    "with a trained scale": (lambda s, q, k, mask: q @ k.mT * s.slopes + mask, True),
    "read twice": (read_twice, True),
}


@pytest.mark.parametrize("name", SCORES)
def test_scores_at_any_length(name):
    scores, is_scaled_by_torch = SCORES[name]
    ours, theirs = twins(Attention(scores))
    for length in (5, 3):
        mask = torch.full((2, 1, length, length), -torch.inf, device=DEVICE).triu(1)
        assert_alike(ours, theirs, randn(2, length, WIDTH, grad=True), mask)
    left = set(ours._traces.latest.unfused)
    assert "softmax" in left, reason(ours)
    assert bool(left & {"mul", "rmul", "div", "truediv"}) == is_scaled_by_torch


def test_arithmetic_that_nothing_reads_is_dropped_unless_it_is_random():
    def body(s, x):
        _ = -s.bias.exp(), torch.rand_like(x) * 2, x.clone().bernoulli_()
        return (x @ s.a).tanh() + torch.rand_like(x)

    ours, theirs = twins(Bare(body))
    assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True))
    assert ours._traces.latest.unfused == ("rand_like", "clone", "bernoulli")
