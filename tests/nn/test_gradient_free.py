"""What needs no gradient is one kernel, and a router's scores are its product's epilogue."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.nn.families import assert_agree, fused_steps
from tests.nn.test_own_models import WIDTH, Bare, assert_alike, reason, twins
from tests.support import DEVICE, kernels_of, randn, recording

pytestmark = pytest.mark.filterwarnings("ignore:convert found no layer")


class Table(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.frequencies = body, nn.Buffer(0.5 ** torch.arange(6.0))

    def forward(self, x, positions):
        return self.body(self, x, positions[..., None])


def rotary(s, x, positions):
    angles = positions.float() * s.frequencies
    angles = torch.cat((angles, angles), -1)
    return (angles.cos() * 1.5).to(x.dtype), (angles.sin() * 1.5).to(x.dtype)


def rotary_of_constants(s, x, positions):
    _unread = positions.max() + 1
    frequencies = 1.0 / 100 ** (torch.arange(0, 12, 2, dtype=torch.float, device="cpu") / 12)
    angles = positions * frequencies.to(x.device)
    return angles.cos(), angles.sin()


def repeated_and_scaled(s, x, positions):
    return (torch.cat([positions * s.frequencies] * 2, 2) * s.frequencies.repeat_interleave(2),)


def buckets(s, x, positions):
    bucket = (torch.log(positions.float() / 3) / 0.6931471805599453 * 2).long()
    return (torch.where(positions < 3, positions, bucket + 3).clamp(max=9),)


def read_between(s, x, positions):
    angles = positions * s.frequencies + 1
    return angles.cumsum(-1) + angles.cos() * 2, angles


# With the calls that stay torch's.
TABLES = {
    "rotary": (rotary, ()),
    "frequencies made of constants": (rotary_of_constants, ()),
    "a width's own factors": (repeated_and_scaled, ("repeat_interleave",)),
    "steps": (lambda s, x, p: (torch.log1p(torch.floor((p + 1.0) / 4)) * 0.1 + 1,), ()),
    "a mask": (lambda s, x, p: (~((p < 2) | (p % 3 == 0)),), ()),
    "each value rounded": (lambda s, x, p: ((p * 37).bfloat16() + 1 - (p * 37).bfloat16(),), ()),
    "a logarithm's buckets": (buckets, ("div", "log")),
    "read on the way": (read_between, ("cumsum",)),
}


def positions_of(batch, length):
    return torch.arange(1, batch * length + 1, device=DEVICE).view(batch, length)


@pytest.mark.parametrize("name", TABLES)
def test_a_table(name):
    body, unfused = TABLES[name]
    ours, theirs = twins(Table(body))
    for batch, length in ((2, 3), (2, 12), (2, 13), (1, 1)):
        args = randn(batch, length, WIDTH), positions_of(batch, length)
        torch.testing.assert_close(ours(*args), theirs(*args))
        assert reason(ours) is None
        assert set(ours._traces.latest.unfused) - {"to"} == set(unfused)


def test_both_rotary_tables_are_one_launch_and_follow_their_buffer():
    ours, theirs = twins(Table(rotary))
    args = randn(2, 3, WIDTH).bfloat16(), positions_of(2, 3)
    with recording() as plans:
        ours(*args)
    assert len(kernels_of(plans)) == 1
    for model in (ours, theirs):
        model.frequencies.mul_(3)
    torch.testing.assert_close(ours(*args), theirs(*args))


def test_positions_with_coordinates():
    def body(s, x, positions):
        cos = (positions.expand(3, -1, -1, 1) * s.frequencies).cos()
        cos[0, ..., 1::3] = cos[1, ..., 1::3]
        return cos[0]

    ours, theirs = twins(Table(body))
    for batch, length in ((2, 3), (3, 2), (1, 1)):
        args = randn(batch, length, WIDTH), positions_of(3 * batch, length).view(3, batch, length)
        torch.testing.assert_close(ours(*args), theirs(*args))
    assert (ours._traces.count, ours._traces.latest.unfused) == (1, ("setitem",))


def test_a_buffer_that_requires_a_gradient_gets_one():
    gradients = []
    for model in twins(Table(rotary)):
        cos, sin = model(randn(2, 3, WIDTH), positions_of(2, 3))
        assert not cos.requires_grad
        model.frequencies.requires_grad_()
        cos, sin = model(randn(2, 3, WIDTH), positions_of(2, 3))
        gradients.append(torch.autograd.grad((cos + sin).sum(), model.frequencies))
    assert_agree(*gradients)


def test_a_gradient_flows_through_as_tensor():
    ours, theirs = twins(Bare(lambda s, x: (x @ s.a).tanh() + torch.as_tensor((x * 2).sin(), dtype=torch.float64)))
    assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True))
    assert fused_steps(ours), reason(ours)


def test_a_constant_that_is_written_or_returned_is_made_anew():
    def body(s, x):
        counts, returned = torch.ones(WIDTH, device=x.device) * 2, torch.ones(3, device=x.device) + 1
        return (x @ s.a).tanh() * counts.add_(1), returned

    ours, theirs = twins(Bare(body))
    for _ in range(2):
        assert_agree(found := ours(x := randn(2, 3, WIDTH)), theirs(x))
        found[1].zero_()
    assert fused_steps(ours), reason(ours)


def masked_choice(s, x):
    scores = (x @ s.a).sigmoid()
    allowed = (s.bias > s.bias.median()).expand_as(scores)
    return scores.gather(-1, scores.masked_fill(~allowed, -1).topk(2).indices)


def test_what_only_chooses_needs_no_gradient():
    ours, theirs = twins(Bare(masked_choice))
    assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True))
    assert not {"matmul", "sigmoid", "masked_fill"} & set(ours._traces.latest.unfused)


@pytest.mark.parametrize("score", [lambda y: F.softmax(y, -1, dtype=torch.float), lambda y: y.float().sigmoid() * 2])
def test_a_routers_logits_round_before_its_epilogue(score):
    """The logits are 8 to 8 + 31/1024, which are all 8 in bf16."""
    ours, theirs = twins(Bare(lambda s, x: score(x @ s.a).topk(WIDTH).values).bfloat16())
    x = F.pad(torch.ones(2, 3, 2, device=DEVICE), (0, WIDTH - 2)).bfloat16()
    with torch.no_grad():
        for model in (ours, theirs):
            model.a[0], model.a[1] = 8, torch.arange(WIDTH) / 1024
        found = ours(x)
    assert ours._traces.latest.unfused == ("topk",)
    assert (found == found[..., :1]).all()
    torch.testing.assert_close(found, theirs(x))
