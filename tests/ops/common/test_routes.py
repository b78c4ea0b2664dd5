"""Every way of making a call computes the same bits, in its results and in its gradients."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import triton_tiles as tt
from tests.support import DEVICE, as_tuple, quarters, randn, recording, without_launch_cache
from triton_tiles.layouts import RowMajorInterleaved
from triton_tiles.tuning.tuner import forget_plans

gated = tt.epilogue(lambda acc, residual, scale: acc.relu() * scale + residual)
summed = tt.epilogue(lambda acc, scale: (acc * acc * scale).sum(-1))
in_groups = tt.epilogue(lambda acc, gain: (acc.unflatten(-1, (-1, 4)).softmax(-1) * gain).flatten(-2))

# Each takes `tuple` or `list`, with which it spells its sequences, and then tensors of these shapes.
CALLS = {
    "linear": (lambda s, x, w, b, r: tt.linear(x, w, b, epilogue=gated, args=s((r, 0.3))), "2,3,8 8,8 8 2,3,8"),
    "pair": (lambda s, x, w, v: tt.linear(x, s((w, v)), epilogue=tt.epilogues.swiglu), "6,8 8,8 8,8"),
    "vector": (lambda s, a, b, r: tt.matmul(a, b, epilogue=gated, args=s((r, 2))), "8 8,8 8"),
    "reduction": (lambda s, a, b, r: tt.matmul(a, b, epilogue=summed, args=s((r,))), "6,8 8,8 8"),
    "groups": (lambda s, x, w, g: tt.linear(x, w, epilogue=in_groups, args=s((g,))), "6,8 8,8 4"),
    "packed": (lambda s, a, b: tt.matmul(a, tt.pack(b, RowMajorInterleaved(4))), "6,8 8,8"),
    "addmm": (lambda s, c, a, b: tt.addmm(c, a, b, beta=0.3), "6,8 6,8 8,8"),
    "copy": (lambda s, x, r: tt.copy(x.t(), epilogue=gated, args=s((r, 0.3))), "8,6 8"),
    "conv2d": (lambda s, x, w, b: tt.depthwise_conv2d(x, w, b, s((1, 1))), "1,2,4,4 2,1,2,2 2"),
    "conv1d": (lambda s, x, w, r: tt.depthwise_conv1d(x, w, epilogue=gated, args=s((r, 0.3))), "2,6 2,1,2 2,1"),
}
COMPILED = ("linear", "reduction", "conv1d")
ON_DEVICE = ("linear", "conv2d")  # the routes part above the kernels, and on a GPU each kernel is a compile


@contextlib.contextmanager
def watched():
    """Under a mode, calls go through the dispatcher."""
    with FlopCounterMode(display=False):
        yield


def outcome(function, inputs, autocast, forward=contextlib.nullcontext, backward=contextlib.nullcontext):
    """The results and the gradients. The same inputs always get the same gradients of the results."""
    with forward(), torch.autocast(inputs[0].device.type, torch.bfloat16, autocast):
        results = as_tuple(function(*inputs))
    torch.manual_seed(1)
    seeds = [randn(*y.shape).to(y) for y in results]
    with backward():
        return *results, *torch.autograd.grad(results, inputs, seeds)


def routes(name):
    function, as_lists = partial(CALLS[name][0], tuple), partial(CALLS[name][0], list)
    recomputed = partial(checkpoint, function, use_reentrant=False)
    yield "repeated", function, {}
    yield "lists", as_lists, {}
    yield "no cache", function, {"forward": without_launch_cache, "backward": without_launch_cache}
    yield "dispatcher", function, {"forward": watched, "backward": watched}
    yield "checkpoint", recomputed, {"forward": watched}
    if name in COMPILED:
        torch.compiler.reset()
        yield "compiled", partial(torch.compile(CALLS[name][0], backend="aot_eager", fullgraph=True), tuple), {}


def assert_same_bits(found, expected, route):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=lambda message: f"{route}: {message}")


def inputs_of(name):
    device = DEVICE if name in ON_DEVICE else "cpu"
    return [randn(*map(int, shape.split(",")), grad=True, device=device) for shape in CALLS[name][1].split()]


@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_gives_the_bits_of_the_first(name):
    function, inputs = partial(CALLS[name][0], tuple), inputs_of(name)
    forget_plans()
    first, repeated = (outcome(function, inputs, autocast=False) for _ in range(2))
    assert_same_bits(repeated, first, "repeated")
    with torch.no_grad():
        for _ in range(2):
            assert_same_bits(function(*inputs), first[0], "no gradients")


@pytest.mark.parametrize("name", CALLS)
def test_every_route_gives_the_same_bits_under_autocast(name):
    inputs = inputs_of(name)
    forget_plans()
    first = outcome(partial(CALLS[name][0], tuple), inputs, autocast=True)
    for route, function, contexts in routes(name):
        assert_same_bits(outcome(function, inputs, True, **contexts), first, route)


@pytest.mark.parametrize("name", CALLS)
def test_under_autocast_a_weights_gradient_is_not_rounded(name):
    gradient = outcome(partial(CALLS[name][0], tuple), inputs_of(name), autocast=True)[3 if name == "addmm" else 2]
    assert gradient.dtype == torch.float32
    assert not torch.equal(gradient, gradient.bfloat16().float())


def test_torch_func_gives_the_same_bits_under_autocast():
    def loss(w):
        with torch.autocast(DEVICE, torch.bfloat16):
            return tt.linear(x, w).mul(seed).sum()

    x, w, seed = randn(6, 8), randn(8, 8, grad=True), randn(6, 8)
    assert_same_bits(torch.func.grad(loss)(w), torch.autograd.grad(loss(w), w)[0], "torch.func")


def test_inference_mode_and_vmap_give_the_same_bits_under_autocast():
    x, w = randn(2, 3, 8), randn(8, 8)
    with torch.autocast(DEVICE, torch.bfloat16):
        expected = tt.linear(x, w)
        assert_same_bits(torch.vmap(tt.linear, (0, None))(x, w), expected, "vmap")
        with torch.inference_mode(), watched():
            assert_same_bits(tt.linear(x.clone(), w.clone()), expected, "inference mode")


def test_the_planned_backward_pass_launches_what_the_rule_does():
    def launches(backward):
        y = tt.linear(*inputs, epilogue=tt.epilogues.relu)
        with recording() as plans, backward:
            found = torch.autograd.grad(y, inputs, seed)
        return [[(each.kernel, each.arguments) for each in plan.launches] for plan in plans], found

    inputs, seed = [quarters(*shape, grad=True) for shape in ((2, 3, 8), (8, 8), (8,))], quarters(2, 3, 8)
    (planned, found), (direct, _) = launches(contextlib.nullcontext()), launches(watched())
    assert len(planned) == 3
    assert planned == direct
    assert_same_bits(found, torch.autograd.grad(F.linear(*inputs).relu(), inputs, seed), "torch")


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_route_of_the_loss_gives_the_same_bits(reduction, autocast):
    def loss(x, weight, bias):
        return tt.linear_cross_entropy(x, weight, target, linear_bias=bias, reduction=reduction)

    inputs = [randn(*shape, grad=True) for shape in ((4, 8), (9, 8), (9,))]
    target = torch.tensor([8, -100, 0, 3], device=DEVICE)
    forget_plans()
    first = outcome(loss, inputs, autocast)
    for route, context in (("repeated", contextlib.nullcontext), ("no cache", without_launch_cache), ("mode", watched)):
        assert_same_bits(outcome(loss, inputs, autocast, context, context), first, route)
