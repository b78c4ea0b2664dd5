"""Fusing keeps a block's meaning: its copies, types, casts, missing gradients, and order of reads and writes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import triton_tiles as tt
from tests.nn.families import branches_behind, fused_steps
from tests.support import DEVICE, quarters, randn
from triton_tiles.fusion import lowering

WIDTH = 8


class Block(nn.Module):
    """Its `forward` is `body(self, x)`. On `quarters`, its first layers round nothing, even in bf16."""

    def __init__(self, body):
        super().__init__()
        self.body, self.a, self.b = body, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.packed = nn.Linear(WIDTH, 2 * WIDTH)
        self.w, self.gain = nn.Parameter(torch.empty(WIDTH)), nn.Parameter(torch.empty(1))
        for parameter in self.parameters():
            parameter.data = quarters(*parameter.shape, device="cpu")
        self.gain.data.fill_(0.75)
        self.register_buffer("mean", torch.randn(WIDTH))
        self.register_buffer("variance", torch.ones(WIDTH))

    def mlp(self, x):
        return self.b(F.gelu(self.a(x)))

    def update(self, x):
        return F.batch_norm(x, self.mean, self.variance, training=True, momentum=0.5)

    def forward(self, x, *others):
        return self.body(self, x, *others)


def twins(body, dtype=torch.float32):
    theirs = Block(body).to(DEVICE, dtype)
    return tt.nn.convert(copy.deepcopy(theirs)), theirs


def effects(model, x, step):
    """All that one step leaves behind."""
    torch.manual_seed(1)
    model.zero_grad()
    leaf = x.clone().requires_grad_()
    y = step(model, given := leaf.clone())
    if y.requires_grad:
        y.backward(quarters(*y.shape).to(y))
    gradients = {name: parameter.grad for name, parameter in [("x", leaf), *model.named_parameters()]}
    return {"y": y, "has gradient": y.requires_grad, "input": given, **dict(model.named_buffers())}, gradients


def assert_alike(ours, theirs, x, step=lambda model, x: model(x), tolerance=1e-5, of_gradients=1e-4):
    """Twice, since a block's first call need not be the fused one."""
    for _ in range(2):
        (found, our_gradients), (expected, gradients) = (effects(model, x, step) for model in (ours, theirs))
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(our_gradients, gradients, rtol=of_gradients, atol=of_gradients)


def heads(h):
    return h.unflatten(-1, (2, -1)).transpose(1, 2)


def copied_twice(self, x):
    h = heads(self.a(x).tanh()).contiguous()
    return h.transpose(1, 2).flatten(2).mul_(2) + h.cumsum(-1).transpose(1, 2).flatten(2)


def softmax_in_double(self, x):
    weights = (self.mlp(x).tanh().double() + 200).exp()
    return (weights / weights.sum(-1, keepdim=True)).float()


def halves_of_a_detached_layer(self, x):
    gate, up = self.packed(x).detach().chunk(2, -1)
    return self.b(gate.tanh() * up).tanh()


def noise_between_layers(self, x):
    first = self.a(x).tanh().cumsum(-1) * torch.rand_like(x)
    return first + (self.b(x) + torch.rand_like(x)).cumsum(-1)


def update_between_layers(self, x):
    h = self.a(x) + self.mean
    normalised = self.update(x)
    return self.b(h.tanh()) + self.mean + normalised


IN_FP32 = {
    "a copy of the input": lambda self, x: self.mlp(x.to(torch.float32, copy=True).mul_(2)),
    "a copy of a buffer": lambda self, x: self.mlp(x) * self.mean.to(torch.float32, copy=True).mul_(2),
    "a copy of a layer's result": lambda self, x: (h := self.a(x)).to(torch.float32, copy=True).mul_(2) + h.tanh(),
    "a cast that copies": lambda self, x: (h := self.a(x)).half().mul_(2) + h.tanh(),
    "a sum in double": lambda self, x: (self.mlp(x).double() + 1e9) - 1e9,
    "a softmax in double": softmax_in_double,
    "a tensor in double": lambda self, x: (self.mlp(x) + (far := x.double() + 1e9)) - far,
    "a detached layer": lambda self, x: self.a(x).detach() * self.b(x),
    "a compared layer": lambda self, x: (self.a(x) > 0) * self.b(x),
    "a compared parameter": lambda self, x: self.mlp(x) * (self.w > 0),
    "halves of a detached layer": halves_of_a_detached_layer,
    "no gradient at all": lambda self, x: (self.mlp(x) > 0).float(),
    "noise between layers": noise_between_layers,
    "a norm that scales first": lambda self, x: self.a(self.w * x * x.square().mean(-1, keepdim=True).rsqrt()),
    "one gain after a norm": lambda self, x: F.rms_norm(self.a(x), (WIDTH,)) * self.gain,
    "one gain before a norm": lambda self, x: F.layer_norm(x + self.gain * self.mlp(x), (WIDTH,)),
}


@pytest.mark.parametrize("name", IN_FP32)
def test_a_fused_block_has_the_same_effects(name):
    ours, theirs = twins(IN_FP32[name])
    assert_alike(ours, theirs, quarters(5, WIDTH))
    assert fused_steps(ours)


UPDATES = {
    "a read and then an update": lambda self, x: self.mlp(x) * self.mean + self.update(x),
    "an update and then a read": lambda self, x: self.update(x) + self.mlp(x) * self.mean,
    "an update after arithmetic on a buffer": lambda self, x: self.mlp(x) * (1 + self.mean) + self.update(x),
    "an update between layers": update_between_layers,
}


@pytest.mark.parametrize("name", UPDATES)
def test_reads_keep_their_side_of_an_update(name):
    assert_alike(*twins(UPDATES[name]), quarters(5, WIDTH))


STRIDES = {
    "a reshape that copies": copied_twice,
    "view_as": lambda self, x: heads(self.a(x).tanh()).contiguous().view_as(x),
    "as_strided": lambda self, x: heads(self.a(x).tanh()).contiguous().as_strided(x.shape, (0, 0, 1)),
}


@pytest.mark.parametrize("name", STRIDES)
def test_a_call_that_depends_on_strides(name):
    assert_alike(*twins(STRIDES[name]), quarters(2, 3, WIDTH))


def test_a_write_to_what_contiguous_copies_only_for_some_inputs():
    ours, theirs = twins(lambda self, x: self.mlp((h := x * 2).contiguous().mul_(2)) + h)
    assert_alike(ours, theirs, quarters(2, 3, WIDTH), lambda model, x: model(x.transpose(0, 1)))


def test_results_keep_their_form():
    ours, _ = twins(lambda self, x: (self.mlp(x), x.contiguous(), x.shape))
    for _ in range(2):
        _, contiguous, shape = ours(randn(WIDTH, 5).t())
        assert contiguous.is_contiguous()
        assert (type(shape), shape) == (torch.Size, (5, WIDTH))
    assert fused_steps(ours) == "1 1"


@pytest.mark.parametrize(
    ("narrow", "wide", "tolerance"), [(torch.bfloat16, torch.float32, 1e-5), (torch.float32, torch.float64, 1e-12)]
)
def test_a_wider_layer_keeps_its_type(narrow, wide, tolerance):
    ours, theirs = twins(lambda self, x: self.b(self.a(x).relu().to(wide)).tanh(), narrow)
    weight = randn(WIDTH, WIDTH, dtype=wide)
    for model in (ours, theirs):
        model.b.to(wide).weight.data.copy_(weight)
    assert_alike(ours, theirs, quarters(5, WIDTH, dtype=narrow), tolerance=tolerance, of_gradients=0.03)
    assert fused_steps(ours) == "1 | 1"


def test_t5_in_fp16_does_not_overflow():
    """transformers keeps `wo` in fp32, as its results pass 65,504."""
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    theirs = t5.T5LayerFF(t5.T5Config(d_model=16, d_ff=16)).to(DEVICE, torch.float16).eval()
    theirs.DenseReluDense.wi.weight.data *= 1000
    theirs.DenseReluDense.wo.float().weight.data *= 3e5
    ours, x = tt.nn.convert(copy.deepcopy(theirs)), randn(1, 6, 16, dtype=torch.float16)
    expected = theirs(x)
    for _ in range(2):
        assert (ours(x) - expected).norm() < 2e-3 * expected.norm()
    assert fused_steps(ours) == "norm 1 | 1"


def rounding_error(h, dtype):
    return 256 * (h - h.to(dtype).to(h.dtype))


CASTS = {
    "down and up, in bf16": (torch.bfloat16, lambda h: rounding_error(h.float() * (1 + 2**-9), torch.bfloat16)),
    "of what is rounded already": (torch.bfloat16, lambda h: rounding_error((h * 1.37).float(), torch.bfloat16)),
    "down and up, in fp32": (torch.float32, lambda h: rounding_error(h * (1 + 2**-12), torch.float16)),
    "down and up, in fp64": (torch.float64, lambda h: 1e6 * rounding_error(h * (1 + 2**-30), torch.float32)),
    "up again to fp64": (torch.float64, lambda h: (h.float().double() + 1e9) - 1e9),
    "an overflow that is replaced": (torch.float16, lambda h: (h * 2**16).nan_to_num()),
    "an overflow that is looked for": (torch.float16, lambda h: torch.where((h * 2**16).isinf(), 0, h)),
}


@pytest.mark.parametrize("name", CASTS)
def test_types_round_where_the_block_relies_on_it(name):
    dtype, after = CASTS[name]
    ours, theirs = twins(lambda self, x: after(self.a(x)), dtype)
    x = quarters(5, WIDTH, dtype=dtype)
    for _ in range(2):
        torch.testing.assert_close(ours(x), theirs(x))
    assert fused_steps(ours) == "1"


def added_in_place(model, x):
    x += model(x)
    return x


def with_a_later_update(model, x):
    y = model(x)
    model.mean.add_(1)
    return y


def with_an_inference_tensor(model, x):
    with torch.inference_mode():
        x = x.clone()
    return model(x)


CHANGES = {
    "the input": (lambda self, x: self.mlp(x * 2) + x, added_in_place),
    "an added buffer": (lambda self, x: self.mlp(x) + self.mean, with_a_later_update),
    "a buffer under an activation": (lambda self, x: (2 * self.mlp(x) + self.mean).tanh(), with_a_later_update),
    "arithmetic on a buffer": (lambda self, x: self.mlp(x) * self.mean.exp(), with_a_later_update),
    "an inference tensor": (lambda self, x: self.mlp(x * 2) + x, with_an_inference_tensor),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_torch_does_not_save_may_change_before_the_backward_pass(name):
    body, step = CHANGES[name]
    ours, theirs = twins(body)
    assert_alike(ours, theirs, quarters(5, WIDTH), step)
    assert fused_steps(ours) == "1 1"


def calls_traced(monkeypatch):
    """Counts the calls of blocks that are run to make epilogues of them, which is where the time goes."""
    counts, trace = [], lowering._checked_trace
    monkeypatch.setattr(
        lowering, "_checked_trace", lambda function, *rest: counts.append(len(function.calls)) or trace(function, *rest)
    )
    return counts


@pytest.mark.parametrize(
    ("length", "operation"), [(400, lambda h, i: h * (1 + 1e-6 * i)), (1500, lambda h, _: h.neg())]
)
def test_a_long_chain_after_a_layer(length, operation, monkeypatch):
    indices = tuple(range(length))

    def body(self, x):
        h = self.a(x)
        for index in indices:
            h = operation(h, index)
        return h

    (ours, theirs), x, counts = twins(body), quarters(5, WIDTH), calls_traced(monkeypatch)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(ours(x), theirs(x), rtol=1e-4, atol=1e-4)
    assert fused_steps(ours).partition(" | ")[0] == "1"
    assert 0 < sum(counts) <= 2 * length


def test_a_call_that_no_epilogue_has_early_in_a_long_chain(monkeypatch):
    def body(self, x):
        h = self.a(x).tanh().i0()
        for _ in (None,) * 40:
            h = h.neg()
        return h

    (ours, theirs), x, counts = twins(body), quarters(5, WIDTH), calls_traced(monkeypatch)
    assert_alike(ours, theirs, x)
    assert fused_steps(ours) == "1 | norm"
    assert 0 < sum(counts) - 40 <= 3 * 40  # the 40 after it are traced as a kernel of their own


def test_hundreds_of_residual_layers():
    def body(self, x):
        for _ in (None,) * 320:
            x = x + self.a(x) * 2**-8
        return x

    ours, x = twins(body)[0].to("meta"), torch.empty(5, WIDTH, device="meta")  # the interpreter would take 15 s
    for _ in range(2):
        y = ours(x)
    assert branches_behind(y) == 320
    assert fused_steps(ours) == " | ".join(["1"] * 320)
