"""Every operation that an epilogue may use means what it means in torch, in value and in gradient."""

import math

import pytest
import torch
import torch.nn.functional as F

import triton_tiles as tt
from tests.epilogues.vocabulary import ACTIVATIONS, BINARY, UNARY, random_epilogue
from tests.support import DEVICE, HAS_GPU, assert_matches, launching, randn

KINKS = [0, 0.5, 1, 2.5, 3, 6, 20]
POINTS = [sign * size for size in (*KINKS, 2**-13, 0.3125, 0.8125, 1.75, 4.375, 9.125) for sign in (1, -1)]
LARGE = [sign * size for size in (50, 100, 1000, 1e6, 1e12) for sign in (1, -1)]
SPECIAL = [math.inf, -math.inf, math.nan]


def elementwise(function, *inputs, dtype=None):
    """`function` as an epilogue, on arguments. The product is zero and only gives the shape."""
    rows, columns = inputs[0].shape
    a, b = inputs[0].new_zeros(rows, 8, dtype=dtype), inputs[0].new_zeros(8, columns, dtype=dtype)
    epilogue = tt.epilogue(lambda acc, *args: function(*args))
    return tt.matmul(a, b, epilogue=epilogue, args=inputs, out_dtype=inputs[0].dtype)


def assert_same_value_and_gradient(function, *inputs):
    """At the edge of a domain, where torch's gradient is not finite, ours may be anything."""
    found, expected = elementwise(function, *inputs), function(*inputs).double()
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-14, equal_nan=True)
    if expected.requires_grad:
        gradients = (torch.autograd.grad(y.sum(), inputs, materialize_grads=True) for y in (found, expected))
        for ours, torchs in zip(*gradients, strict=True):
            defined = torchs.isfinite() & expected.isfinite()
            # torch's gradients of hardsigmoid and selu use constants that are rounded to fp32.
            torch.testing.assert_close(ours[defined], torchs[defined], rtol=1e-7, atol=1e-12)


def row(points):
    return torch.tensor([points], dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_at_kinks_and_far_out(name):
    assert_same_value_and_gradient(ACTIVATIONS[name], row(POINTS + LARGE))


@pytest.mark.parametrize("name", UNARY)
def test_unary(name):
    assert_same_value_and_gradient(UNARY[name], row(POINTS))


@pytest.mark.parametrize("name", BINARY)
def test_binary(name):
    x, y = (grid.clone().requires_grad_() for grid in torch.meshgrid([row(POINTS)[0].detach()] * 2, indexing="ij"))
    assert_same_value_and_gradient(BINARY[name], x, y)


@pytest.mark.parametrize("name", ACTIVATIONS | UNARY | BINARY)
def test_nan_and_inf(name):
    points = row([*SPECIAL, 0, -1.5, 2])[0].detach()
    inputs = torch.meshgrid(points, points, indexing="ij")[: 2 if name in BINARY else 1]
    function = (ACTIVATIONS | UNARY | BINARY)[name]
    torch.testing.assert_close(elementwise(function, *inputs), function(*inputs).double(), equal_nan=True)


def in_eights(table, points):
    names = [name for name in table if name != "sinc"]  # its slope near 0 cancels in fp32, in torch too
    groups = [names[start : start + 8] for start in range(0, len(names), 8)]
    return [pytest.param({name: table[name] for name in group}, points, id=group[0]) for group in groups]


@pytest.mark.triton_version
@pytest.mark.parametrize(("functions", "points"), in_eights(ACTIVATIONS, POINTS + LARGE) + in_eights(UNARY, POINTS))
def test_fp32_forms(functions, points):
    """Eight to a kernel, so that a GPU has few to compile."""
    inputs = [torch.tensor([points], device=DEVICE, requires_grad=True) for _ in functions]
    results = elementwise(lambda *xs: [f(x) for f, x in zip(functions.values(), xs, strict=True)], *inputs)
    gradients = torch.autograd.grad(results, inputs, [torch.ones_like(y) for y in results])
    for (name, function), x, *found in zip(functions.items(), inputs, results, gradients, strict=True):
        x = x.detach().cpu().double().requires_grad_()
        y = function(x).double()
        slope = torch.autograd.grad(y.sum(), x)[0] if y.requires_grad else torch.zeros_like(y)
        for ours, exact in zip(found, (y, slope), strict=True):
            defined = y.isfinite() & exact.isfinite()
            assert torch.allclose(ours.cpu().double()[defined], exact[defined], rtol=1e-5, atol=2e-6), name


def test_gelu_is_within_a_rounding_of_torch():
    x = torch.linspace(-8, 8, 4096, device=DEVICE).view(64, 64).requires_grad_()
    assert_matches(lambda x: elementwise(F.gelu, x), F.gelu, x)


def test_integer_arithmetic_is_exact():
    def integers(x, y):
        return (
            x // y,
            x % y,
            x.fmod(y),
            torch.div(x, y, rounding_mode="trunc"),
            -x * y,
            x.maximum(y),
            x**2,
            x.clamp(-3, 3),
        )

    x = torch.tensor([[-(2**40) - 1], [-7], [-6], [0], [5], [2**53 + 1]], device=DEVICE).expand(6, 4)
    y = torch.tensor([-3, -1, 2, 7], device=DEVICE)
    found = elementwise(integers, x, y, dtype=torch.float32)
    torch.testing.assert_close(found, integers(x, y), rtol=0, atol=0)


def random_inputs(seed, dtype, device, multiple=1):
    m, n, k = (
        multiple * (1 + (seed * prime + 17) % limit // multiple) for prime, limit in [(7, 37), (11, 41), (5, 19)]
    )
    shapes = [(m, k), (n, k), (m, n), (n,), (m, 1)]
    return [randn(*shape, dtype=dtype, grad=True, device=device) for shape in shapes]


@pytest.mark.parametrize("seed", range(10 if HAS_GPU else 40))
def test_random_epilogues(seed):
    epilogue = tt.epilogue(random_epilogue(seed, arguments=3))
    assert_matches(
        lambda x, weight, *args: tt.linear(x, weight, epilogue=epilogue, args=args),
        lambda x, weight, *args: epilogue(F.linear(x, weight), *args),
        *random_inputs(seed, torch.float64, "cpu"),
        roundings=10**7,  # 1.4e-7 in all, for torch's constants in fp32
    )


@pytest.mark.parametrize("seed", range(100, 104))
@pytest.mark.parametrize(("dtype", "kernel"), [(torch.float16, "hopper_gemm"), (torch.float32, "portable_gemm")])
def test_random_epilogues_on_both_kernels(seed, dtype, kernel):
    epilogue = tt.epilogue(random_epilogue(seed, arguments=3, steps=4))

    def ours(x, weight, *args):
        return tt.linear(x, weight, epilogue=epilogue, args=args, out_dtype=torch.float32)

    def reference(*inputs):
        x, weight, *args = (tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in inputs)
        return epilogue(F.linear(x, weight), *args)

    x, weight, *args = random_inputs(seed, dtype, DEVICE, multiple=8)
    # Coarse operands give every kernel the same accumulator, so that no value crosses a jump of the function.
    x, weight = ((tensor.detach() * 8).round().div(32).requires_grad_() for tensor in (x, weight))
    with launching(kernel):
        assert_matches(ours, reference, x, weight, *args, roundings=16)


LOSSES = {
    "mse": F.mse_loss,
    "huber": lambda x, target, **options: F.huber_loss(x, target, delta=2.5, **options),
    "smooth_l1": lambda x, target, **options: F.smooth_l1_loss(x, target, beta=0.5, **options),
    "logits": F.binary_cross_entropy_with_logits,
    "weighted logits": lambda x, target, **options: F.binary_cross_entropy_with_logits(
        x, target, (target + 1).detach(), pos_weight=torch.tensor(3.0), **options
    ),
}


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("name", LOSSES)
def test_losses(name, reduction):
    def loss(x, target):
        return LOSSES[name](x, target, reduction=reduction)

    points = [*POINTS, 1000, -1000]
    assert_same_value_and_gradient(loss, row(points), row([index % 3 / 2 for index in range(len(points))]))
