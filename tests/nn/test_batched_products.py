"""Attention that is written by hand runs its products on our kernel, with its scale and its mask as an epilogue."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.nn.families import assert_agree
from tests.nn.test_own_models import HEADS, WIDTH, assert_alike, reason, twins
from tests.support import DEVICE, randn, recording


class Attention(nn.Module):
    def __init__(self, scores):
        super().__init__()
        self.qkv, self.out, self.scores = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), scores
        self.slopes = nn.Parameter(torch.rand(HEADS, 1, 1))

    def forward(self, x, mask):
        q, k, v = (y.unflatten(-1, (HEADS, -1)).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        return self.out((self.scores(self, q, k, mask).softmax(-1).to(v.dtype) @ v).transpose(1, 2).flatten(2)).tanh()


def in_a_flat_batch(s, q, k, mask):
    batch, _, length, _ = q.shape
    return torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(batch, HEADS, length, length) + mask


def read_twice(s, q, k, mask):
    return (scores := q @ k.mT / 4) + scores.sum(-1, keepdim=True) * mask.exp()


# With the calls that are left to torch.
SCORES = {
    "scaled and masked": (lambda s, q, k, mask: torch.matmul(q, k.mT) / 4 + mask, {"softmax"}),
    "capped": (lambda s, q, k, mask: (q @ k.mT / 2).tanh() * 2 + mask, {"softmax"}),
    "filled in place": (lambda s, q, k, mask: (q @ k.mT).masked_fill_(mask < 0, -torch.inf), {"lt", "softmax"}),
    "with a trained scale": (lambda s, q, k, mask: (q @ k.mT * s.slopes + mask).float(), {"softmax"}),
    "in a flat batch": (in_a_flat_batch, {"flatten", "softmax"}),
    "read twice": (read_twice, {"sum", "exp", "mul", "add", "softmax"}),
}


def inputs(length, dtype=torch.float32):
    mask = torch.full((2, 1, length, length), -torch.inf, device=DEVICE, dtype=dtype).triu(1)
    return randn(2, length, WIDTH).to(dtype).requires_grad_(), mask


@pytest.mark.parametrize("name", SCORES)
def test_only_the_first_shape_runs_on_our_kernel_and_all_are_right(name):
    scores, left = SCORES[name]
    ours, theirs = twins(Attention(scores))
    counts = []
    for length in (5, 3, 5):
        with recording() as plans:
            assert_alike(ours, theirs, *inputs(length))
        counts.append(len(plans))
        assert set(ours._traces.latest.unfused) - {"qkv"} == left, reason(ours)
    assert counts[0] == counts[2] >= counts[1] + 6


@pytest.mark.parametrize("length", [4, 3], ids=["the first shape", "another"])
def test_a_cast_in_16_bits_under_a_checkpoint(length):
    ours, theirs = twins(Attention(SCORES["with a trained scale"][0]).bfloat16())
    ours(*inputs(4, torch.bfloat16))
    x, mask = inputs(length, torch.bfloat16)
    results = checkpoint(ours, x, mask, use_reentrant=False), theirs(x, mask)
    assert_agree(*((y, *torch.autograd.grad(y.sum(), x)) for y in results), tolerance=0.03)
