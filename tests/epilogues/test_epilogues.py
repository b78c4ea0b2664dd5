"""Arguments, results, reductions and types of epilogues, on both kernels."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F

import triton_tiles as tt
from tests.support import (
    BOTH_KERNELS,
    DEVICE,
    HAS_GPU,
    as_tuple,
    assert_accurate,
    assert_matches,
    launching,
    quarters,
    randn,
    recording,
    surrounded,
)
from triton_tiles.runtime.compiler import Variant

BRAIN = torch.bfloat16
REDUCTIONS = (torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp)


def operands(dtype=torch.float32, batch=(), m=24, n=40, k=16, grad=True):
    return quarters(*batch, m, k, dtype=dtype, grad=grad), quarters(n, k, dtype=dtype, grad=grad)


def assert_fuses(epilogue, x, weight, *args, roundings=1):
    """The contract: the function on an unrounded product, with full-size results rounded once."""

    def reference(x, weight, *args):
        wide = torch.promote_types(x.dtype, torch.float32)
        acc = F.linear(x.to(wide), weight.to(wide))
        args = [arg.to(wide) if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args]
        results = as_tuple(epilogue(acc, *args))
        return [y.to(x.dtype) if y.shape == acc.shape and y.is_floating_point() else y for y in results]

    def ours(x, weight, *args):
        return tt.linear(x, weight, epilogue=epilogue, args=args)

    assert_matches(ours, reference, x, weight, *args, roundings=roundings)


@tt.epilogue
def block(acc, residual, scale):
    y = F.gelu(acc) * scale + residual
    return y, (y * y).sum(-1)


@BOTH_KERNELS
def test_a_result_with_its_statistics(dtype, kernel):
    x, weight = operands(dtype, m=136, n=264)
    with launching(kernel):
        assert_fuses(block, x, weight, randn(136, 264, dtype=dtype, grad=True), 0.5, roundings=2)


@pytest.mark.parametrize(
    ("name", "meaning"),
    [("relu", F.relu), ("gelu", F.gelu), ("gelu_tanh", lambda y: F.gelu(y, approximate="tanh")), ("silu", F.silu)],
)
def test_ready_made_activations(name, meaning):
    inputs = (*operands(BRAIN), quarters(40, dtype=BRAIN, grad=True))
    epilogue = getattr(tt.epilogues, name)
    assert_matches(lambda *x: tt.linear(*x, epilogue=epilogue), lambda *x: meaning(F.linear(*x)), *inputs)


@BOTH_KERNELS
@pytest.mark.parametrize(
    ("name", "gate", "halves"),
    [("swiglu", F.silu, lambda w: w.chunk(2)), ("geglu", F.gelu, lambda w: (w[::2], w[1::2]))],
)
def test_gating_from_a_packed_weight(name, gate, halves, dtype, kernel):
    def ours(x, weight, bias):
        return tt.linear(x, halves(weight), halves(bias), epilogue=getattr(tt.epilogues, name))

    def reference(x, weight, bias):
        first, second = (F.linear(x, *half) for half in zip(halves(weight), halves(bias), strict=True))
        return gate(first) * second

    with launching(kernel):
        assert_matches(ours, reference, *operands(dtype, n=80), quarters(80, dtype=dtype, grad=True))


@BOTH_KERNELS
def test_arguments_of_every_shape(dtype, kernel):
    @tt.epilogue
    def affine(acc, tensor, column, row, batch, element, number):
        return (acc * tensor + column) * row + batch * element * number

    shapes = [(), (40,), (24, 1), (2, 1, 1), (2, 24, 40)]
    args = [quarters(*shape, dtype=dtype, grad=True) for shape in shapes]
    with launching(kernel):
        assert_fuses(affine, *operands(dtype, batch=(2,)), *args, quarters(grad=True, dtype=dtype, device="cpu"))


@BOTH_KERNELS
def test_arguments_of_every_type_and_stride(dtype, kernel):
    @tt.epilogue
    def mixed(acc, transposed, stepped, framed, mask, counts, small, flag, whole):
        return torch.where(mask & flag, acc * transposed + stepped, framed * counts - small + whole)

    args = (
        quarters(40, 24, dtype=torch.float16).t(),
        quarters(80, dtype=torch.float64)[::2],
        surrounded(quarters(24, 40), margin=1),
        quarters(24, 40) > 0,
        torch.arange(24, device=DEVICE)[:, None],
        (quarters(24, 40) * 4).to(torch.int8),
    )
    with launching(kernel):
        assert_fuses(mixed, *operands(dtype, grad=False), *args, True, -3)


@pytest.mark.parametrize("axes", [(-1,), (0, 1), (0, 1, 2)], ids=["last", "others", "all"])
@BOTH_KERNELS
def test_reductions_over_ragged_tiles(axes, dtype, kernel):
    # The shifts keep every value on one side of the zeros that lie beyond the edge of a tile.
    epilogue = tt.epilogue(lambda acc: [f(acc + (20 if f is torch.amin else -20), axes) for f in REDUCTIONS])
    with launching(kernel):
        # The backward pass compiles ten more kernels, and on a GPU the tests of autograd cover it.
        assert_fuses(epilogue, *operands(dtype, batch=(2,), m=68, n=264, grad=not HAS_GPU), roundings=2)


@pytest.mark.parametrize(
    "function",
    [
        lambda acc: acc.sum(-1, keepdim=True),
        lambda acc: (acc.sum(0), acc.amax(1), acc.mean((0, 2))),
        lambda acc: (acc.max(), acc.min(), acc.sum(), acc.mean()),
        lambda acc: ((acc > 0).sum(-1), (acc * 4).long().amax(-1), acc * 2),
    ],
    ids=["keepdim", "any axes", "everything", "integers"],
)
def test_spellings_of_reductions(function):
    x, weight = (operand.cpu() for operand in operands(torch.float64, batch=(3,), m=5, n=7))
    assert_fuses(tt.epilogue(function), x, weight)


@pytest.mark.parametrize(("a", "b"), [((8,), (8, 5)), ((5, 8), (8,)), ((8,), (8,)), ((8,), (2, 8, 5))], ids=str)
def test_epilogues_on_products_with_vectors(a, b):
    epilogue = tt.epilogue(lambda acc, scale: (acc * scale, (acc * scale).sum(-1), acc.amax(0, keepdim=True)))
    a, b = (quarters(*shape, grad=True, device="cpu") for shape in (a, b))
    scale = quarters(*(a @ b).shape, grad=True, device="cpu")
    assert_matches(
        lambda a, b, scale: tt.matmul(a, b, epilogue=epilogue, args=(scale,)),
        lambda a, b, scale: epilogue(a @ b, scale),
        *(a, b, scale),
    )


@BOTH_KERNELS
def test_reductions_repeat_to_the_bit(dtype, kernel):
    x, weight, residual = randn(136, 16, dtype=dtype), randn(264, 16, dtype=dtype), randn(136, 264, dtype=dtype)
    with launching(kernel):
        first, second = (tt.linear(x, weight, epilogue=block, args=(residual, 0.5))[1] for _ in range(2))
    assert torch.equal(first, second)


@BOTH_KERNELS
def test_nan_and_inf_pass_through_relu_and_reductions(dtype, kernel):
    @tt.epilogue
    def special(acc, shift):
        y = acc + shift
        return y.relu(), y.maximum(acc), *(f(y, -1) for f in REDUCTIONS)

    shift = torch.zeros(24, 40, dtype=dtype, device=DEVICE)
    shift[0, 39], shift[1, 0], shift[2, 20], shift[3], shift[4] = math.nan, math.inf, -math.inf, -math.inf, math.nan
    with launching(kernel):
        assert_fuses(special, *operands(dtype, grad=False), shift, roundings=2)


@pytest.mark.parametrize(("m", "n", "k"), [(8, 8, 0), (0, 8, 8), (8, 0, 8)])
def test_empty(m, n, k):
    epilogue = tt.epilogue(lambda acc, shift: (acc + shift, (acc + shift).sum(-1), (acc + shift).logsumexp(0)))
    assert_fuses(epilogue, *operands(torch.float64, m=m, n=n, k=k), quarters(n, dtype=torch.float64, grad=True))


@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_result_types(out_dtype):
    @tt.epilogue
    def typed(acc):
        return acc, acc.float(), acc.to(torch.float16), acc > 0, acc.int(), acc.sum(-1), acc.sum(-1).to(BRAIN)

    x, weight = operands(BRAIN, grad=False)
    default, *rest = typed(F.linear(x.float(), weight.float()))
    results = tt.linear(x, weight, epilogue=typed, out_dtype=out_dtype)
    torch.testing.assert_close(results, (default.to(out_dtype or BRAIN), *rest), rtol=0, atol=0)


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_casts_to_fp8_round_as_torch_does_but_saturate(fp8):
    if DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    x, weight = operands(BRAIN, n=48, grad=False)
    scale, largest = torch.logspace(-3, 6, 48, device=DEVICE), torch.finfo(fp8).max
    found = tt.linear(x, weight, epilogue=tt.epilogue(lambda acc, scale: (acc * scale).to(fp8)), args=(scale,))
    expected = (F.linear(x.float(), weight.float()) * scale).clamp(-largest, largest).to(fp8)
    assert found.dtype == fp8
    assert torch.equal(found.float(), expected.float())


def test_a_cast_in_the_middle_rounds_there():
    epilogue = tt.epilogue(lambda acc, shift: ((acc + shift).bfloat16() * 3).float())
    (x, weight), shift = operands(grad=False), randn(40)
    assert torch.equal(tt.linear(x, weight, epilogue=epilogue, args=(shift,)), epilogue(F.linear(x, weight), shift))


def test_numbers_never_compile_another_kernel():
    x, weight = operands(grad=False)
    epilogue = tt.epilogue(lambda acc, slope, shift: F.leaky_relu(acc, slope) + shift)
    with recording() as plans:
        for args in [(0.0, 0), (1.0, 1), (0.25, 16), (-3.0, 2**40)]:
            expected = epilogue(F.linear(x, weight).double(), *args)
            assert_accurate(tt.linear(x, weight, epilogue=epilogue, args=args), expected, expected.float())
    assert len({Variant.of(launch) for plan in plans for launch in plan.launches}) == 1


def test_a_well_known_constant_is_not_taken_for_a_number_in_args():
    """torch reads a slope and an `alpha` as Python numbers, by which the tracer has to know them again."""
    x = randn(4, 8)
    for function, number in [
        (lambda acc, slope: F.leaky_relu(acc, slope) * 0.3183098, 0.25),
        (lambda acc, alpha: acc.long().add(1, alpha=alpha) * 1_000_003, 3),
    ]:
        torch.testing.assert_close(tt.copy(x, epilogue=tt.epilogue(function), args=(number,)), function(x, number))


@pytest.mark.parametrize("grad", [False, True])
def test_a_repeated_call_reads_its_new_values(grad):
    """The second call of a kind takes a shortcut past the checks and the planning."""
    epilogue = tt.epilogue(lambda gate, up, row, number: gate.relu() * up * row + number)

    def ours(x, weight, bias, *args):
        return tt.linear(x, weight.chunk(2), bias.chunk(2), epilogue=epilogue, args=args)

    def reference(x, weight, bias, *args):
        return epilogue(*F.linear(x, weight, bias).chunk(2, -1), *args)

    for number in (0.5, -2.0):
        inputs = [quarters(*shape, grad=grad, device="cpu") for shape in [(3, 4), (8, 4), (8,), (3, 1)]]
        assert_matches(ours, reference, *inputs, number)


def test_out_may_be_an_argument():
    (x, weight), residual = operands(BRAIN, grad=False), quarters(24, 40, dtype=BRAIN)
    epilogue = tt.epilogue(lambda acc, residual: acc.relu() + residual)
    expected = epilogue(F.linear(x.float(), weight.float()), residual).to(BRAIN)
    tt.matmul(x, weight.t(), epilogue=epilogue, args=(residual,), out=residual)
    assert torch.equal(residual, expected)


def test_the_source_can_be_printed():
    source = block.source()
    assert source.startswith("@triton.jit\ndef epilogue(x0, x1, x2):")
    assert "math.gelu(x0" in source
    assert "tl.int64" in block.source(torch.ones(2, 2), torch.ones(2), 3)


def test_an_epilogue_survives_pickle_and_deepcopy():
    assert pickle.loads(pickle.dumps(tt.epilogues.gelu)) is tt.epilogues.gelu
    x, weight = operands(grad=False)
    for clone in (pickle.loads(pickle.dumps(tt.epilogue(F.relu))), copy.deepcopy(tt.epilogue(lambda y: y.relu()))):
        assert torch.equal(tt.linear(x, weight, epilogue=clone), F.linear(x, weight).relu())
