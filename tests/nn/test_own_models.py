"""Models that a researcher writes in plain torch fuse by their calls, and compute what they did."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import triton_tiles as tt
from tests.nn.families import assert_agree, fused_steps
from tests.support import DEVICE, randn

WIDTH, HEADS = 32, 2
HALF = WIDTH // HEADS // 2


def twins(model):
    return tt.nn.convert(copy.deepcopy(model.to(DEVICE))), model


def result_and_gradients(model, *args):
    torch.manual_seed(1)
    y = model(*args)
    return y, *torch.autograd.grad(y.float().square().sum(), [args[0], *model.parameters()], allow_unused=True)


def assert_alike(ours, theirs, *args, tolerance=1e-4):
    found, expected = result_and_gradients(ours, *args), result_and_gradients(theirs, *args)
    assert [x is None or x.dtype for x in found] == [x is None or x.dtype for x in expected]
    assert_agree([x for x in found if x is not None], [x for x in expected if x is not None], tolerance)


def reason(block):
    return block._traces.latest.reason


class CastedLinear(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.type_as(x), None if self.bias is None else self.bias.to(x.dtype))


def norm(x):
    return F.rms_norm(x, (x.size(-1),))


def rotated(x, cos, sin):
    first, second = x[..., :HALF], x[..., HALF:]
    return torch.cat([first * cos + second * sin, second * cos - first * sin], 3)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (CastedLinear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = CastedLinear(WIDTH, 2 * WIDTH), CastedLinear(2 * WIDTH, WIDTH)

    def forward(self, x, cos_sin):
        (batch, length, _), normed = x.size(), norm(x)
        q, k, v = (layer(normed).view(batch, length, HEADS, -1) for layer in (self.q, self.k, self.v))
        q, k = norm(rotated(q, *cos_sin)), norm(rotated(k, *cos_sin))
        y = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)), is_causal=True)
        x = x + self.out(y.transpose(1, 2).contiguous().view(batch, length, -1))
        return x + self.down(F.relu(self.up(norm(x))).square())


def tables(length, dtype=torch.float32):
    angles = randn(1, length, 1, HALF)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def test_a_gpt_with_its_own_linear_class_and_tables_of_half_a_head():
    """At first the length equals the tables' width."""
    ours, theirs = twins(Layer())
    for batch, length in ((2, HALF), (1, 3), (3, 1)):
        assert_alike(ours, theirs, randn(batch, length, WIDTH, grad=True), tables(length))
        assert fused_steps(ours) == "norm 3 | 1 | norm 1 1", reason(ours)
        assert ours._traces.latest.unfused == ("attention",)
    assert ours._traces.count == 1
    assert type(ours.q) is CastedLinear


def test_weights_that_a_layer_casts_get_gradients_in_their_own_type():
    ours, theirs = twins(Layer())
    x = randn(2, 3, WIDTH).bfloat16().requires_grad_()
    assert_alike(ours, theirs, x, tables(3, torch.bfloat16), tolerance=0.03)
    assert ours._traces.latest.unfused == ("attention",)


def test_the_report_counts_a_subclass_once_it_has_been_fused(capsys):
    ours, _ = twins(Layer())
    tt.nn.convert(ours, report=True)
    assert "6 linear layers (q, ...): it is on our kernels only where a block fuses it" in capsys.readouterr().out
    with torch.no_grad():
        ours(randn(2, 3, WIDTH), tables(3))
    tt.nn.convert(ours, report=True)
    assert "Layer: 100.0% of" in capsys.readouterr().out


class Bare(nn.Module):
    """Has matrices and no layers. Its `forward` is `body(self, x)`."""

    def __init__(self, body):
        super().__init__()
        self.a, self.b = nn.Parameter(randn(WIDTH, WIDTH) / 4), nn.Parameter(randn(WIDTH, WIDTH) / 4)
        self.stacked, self.bias = nn.Parameter(randn(2, WIDTH, WIDTH) / 4), nn.Parameter(randn(WIDTH))
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def apart(s, x):
    first = F.linear(x, s.stacked[0]).tanh()
    return first.cumsum(1) + F.linear(x, s.stacked[1] * 2).sin().cumsum(1)


def changed_between(s, x):
    weight = s.a * 1
    return (x @ weight.mul_(2)).tanh() @ s.b


# With the branches that each comes to.
PRODUCTS = {
    "matmul": (lambda s, x: F.gelu(x @ s.a + s.bias) @ s.b, "1 1"),
    "transposed": (lambda s, x: torch.matmul(F.gelu(x @ s.a.T), s.b.t()), "1 1"),
    "transposed twice, or not at all": (lambda s, x: (x @ s.a.mT.T).tanh() @ s.b.permute(0, 1), "1 1"),
    "linear of a transpose": (lambda s, x: F.linear(F.linear(x, s.a.T, bias=s.bias).tanh(), s.b), "1 1"),
    "one matrix twice": (lambda s, x: (F.silu(x @ s.a) * (x @ s.a.T)) @ s.a, "gated 1"),
    "a stack as one matrix": (lambda s, x: F.glu(F.linear(x, s.stacked.flatten(0, 1)).tanh()), "1"),
    "a weight computed after an earlier result": (apart, "2"),
    "three that read one another": (lambda s, x: (y := norm(x)) @ s.a * (y @ s.b + y @ s.a.T), "norm 3 | norm"),
    "a pair among three": (lambda s, x: x @ s.a * (x @ s.b + x @ s.a.T), "gated | 1"),
    "detached": (lambda s, x: (x @ s.a.detach().T).tanh() @ s.b.data, "1 1"),
    "rounded on purpose": (lambda s, x: (x @ s.a.bfloat16().float()).tanh(), "1"),
    "flattened rows": (lambda s, x: x + (norm(x.view(-1, WIDTH)).mm(s.a).tanh() @ s.b).view(x.shape), "norm 1 1"),
    "squeezed": (lambda s, x: (x @ s.stacked[:1].squeeze(0)).tanh(), "1"),
    "a random weight": (lambda s, x: (x @ F.dropout(s.a, 0.5)).tanh(), None),
    "a weight changed in place": (changed_between, "1 1"),
    "a vector": (lambda s, x: (x @ s.bias).tanh(), None),
    "a bias that broadcasts": (lambda s, x: F.linear(x, s.a, s.bias[:1]).tanh(), None),
    "a matrix on the left": (lambda s, x: (s.a @ x.mT).tanh(), None),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_known_by_its_call(name):
    body, steps = PRODUCTS[name]
    ours, theirs = twins(Bare(body))
    assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True))
    assert fused_steps(ours) == steps, reason(ours)


@pytest.mark.parametrize("squeeze", [torch.squeeze, lambda x: x.squeeze(1)], ids=["every axis", "the tokens"])
def test_a_length_of_one_is_squeezed(squeeze):
    ours, theirs = twins(Bare(lambda s, x: squeeze((x @ s.a).tanh())))
    for length in (3, 1):
        assert_alike(ours, theirs, randn(2, length, WIDTH, grad=True))


def counting(s, x):
    s.calls = 1
    return x @ s.a


def branching(s, x):
    y = x if x.sum() > 0 else -x
    return y @ s.a


def overwriting(s, x):
    x[..., 0].zero_()
    return x @ s.a


def with_a_fixed_length(s, x):
    y = x.view(2, 3, WIDTH)
    return y @ s.a


@pytest.mark.parametrize(
    ("body", "advice"),
    [(counting, "Return the value"), (branching, "Keep"), (overwriting, "Make a new"), (with_a_fixed_length, "Move")],
)
def test_a_reason_gives_the_users_line_and_what_to_change(body, advice):
    ours, _ = twins(Bare(body))
    ours(randn(2, 3, WIDTH))
    assert f", at {__file__}:{inspect.getsourcelines(body)[1] + 1}. {advice}" in reason(ours)
