"""Plain products against torch, forward and backward."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import triton_tiles as tt
from tests.support import (
    DEVICE,
    HAS_GPU,
    assert_accurate,
    assert_matches,
    configured,
    laid_out,
    launching,
    quarters,
    randn,
    surrounded,
)
from triton_tiles.plans.product.portable.config import PortableConfig

HALF, BRAIN, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
BOTH_KERNELS = pytest.mark.parametrize(("dtype", "kernel"), [(BRAIN, "hopper_gemm"), (SINGLE, "portable_gemm")])


@pytest.mark.parametrize("dtype", [HALF, BRAIN, SINGLE, DOUBLE], ids=str)
def test_linear_is_as_accurate_as_torch(dtype):
    x, weight, bias = (randn(*shape, dtype=dtype, grad=True) for shape in [(3, 24, 40), (56, 40), (56,)])
    with launching("hopper_gemm" if dtype.itemsize == 2 else "portable_gemm"):
        assert_matches(tt.linear, F.linear, x, weight, bias, roundings=2 if dtype == SINGLE else 1)


@BOTH_KERNELS
@pytest.mark.parametrize("layouts", ["nn", "nt", "tn", "tt"])
def test_every_layout(layouts, dtype, kernel):
    a, b = laid_out(layouts[0], quarters(72, 40, dtype=dtype)), laid_out(layouts[1], quarters(40, 56, dtype=dtype))
    with launching(kernel):
        assert_matches(tt.matmul, torch.matmul, a.requires_grad_(), b.requires_grad_())


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((8,), (8,)),
        ((8,), (8, 24)),
        ((24, 8), (8,)),
        ((8,), (2, 8, 24)),
        ((2, 24, 8), (8,)),
        ((2, 24, 8), (2, 8, 24)),
        ((24, 8), (2, 8, 24)),
        ((2, 1, 24, 8), (3, 8, 24)),
        ((1, 1, 24, 8), (8, 24)),
        ((1, 8), (8, 1)),
        ((24, 1), (1, 24)),
    ],
    ids=str,
)
def test_vectors_batches_and_broadcasts(a, b):
    assert_matches(tt.matmul, torch.matmul, quarters(*a, dtype=HALF, grad=True), quarters(*b, dtype=HALF, grad=True))


@pytest.mark.parametrize(("x", "weight", "bias"), [((8,), (5, 8), (5,)), ((3, 8), (8,), ()), ((3, 8), (5, 8), (3, 5))])
def test_linear_takes_the_shapes_that_torch_takes(x, weight, bias):
    inputs = [quarters(*shape, grad=True) for shape in (x, weight, bias)]
    assert_matches(tt.linear, lambda x, weight, bias: F.linear(x, weight) + bias, *inputs)


VIEWS = {
    "stepped": lambda x: x.view(128, 128)[::2, ::2],
    "expanded rows": lambda x: x[:64].expand(64, 64),
    "expanded columns": lambda x: x[:64, None].expand(64, 64),
    "odd offset": lambda x: x[1 : 1 + 64 * 64].view(64, 64),
    "pitch 65": lambda x: x[: 64 * 65].view(64, 65)[:, :64],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_as_operands(view):
    a, b = (quarters(128 * 128, dtype=HALF, grad=True) for _ in range(2))
    with launching("portable_gemm"):
        assert_matches(lambda a, b: tt.matmul(view(a), view(b)), lambda a, b: view(a) @ view(b), a, b)


@pytest.mark.parametrize("then", [lambda y: torch.cat([y, y[:, :1]], 1), torch.sum, torch.t], ids=["cat", "sum", "t"])
def test_views_as_gradients(then):
    inputs = [quarters(*shape, dtype=BRAIN, grad=True) for shape in [(24, 40), (56, 40), (56,)]]
    assert_matches(lambda *x: then(tt.linear(*x)) * 2, lambda *x: then(F.linear(*x)) * 2, *inputs)


def test_lazily_negated_operand():
    a, b = torch.randn(5, 4, dtype=torch.complex128, device=DEVICE).conj().imag, randn(4, 3, dtype=DOUBLE)
    assert_matches(tt.matmul, torch.matmul, a, b)


@pytest.mark.parametrize("shape", [(1000, 999, 1001), (24, 40, 511), (24, 40, 512), (24, 40, 513)], ids=str)
def test_nan_around_the_operands_is_never_read(shape):
    m, n, k = shape
    a, b = (surrounded(quarters(*size, dtype=BRAIN)).requires_grad_(m < 1000 or HAS_GPU) for size in [(m, k), (k, n)])
    assert_matches(tt.matmul, torch.matmul, a, b)


@pytest.mark.parametrize("columns", [466, 464])
@pytest.mark.parametrize("dtype", [torch.int8, BRAIN], ids=str)
def test_out_leaves_its_neighbours_alone(dtype, columns):
    a, weight = quarters(70, 16, dtype=BRAIN) * 4, quarters(columns, 16, dtype=BRAIN)
    frame = torch.full((72, 512), 99, dtype=dtype, device=DEVICE)
    expected, out = frame.clone(), frame[1:71, :columns]
    expected[1:71, :columns] = a.double() @ weight.double().t()
    with launching("hopper_gemm"):
        assert tt.matmul(a, weight.t(), out_dtype=dtype, out=out) is out
    assert torch.equal(frame, expected)


def test_out_may_be_an_operand_or_lie_beside_one():
    a, b = quarters(48, 48), quarters(48, 48)
    expected = a @ b
    both = torch.cat([a, b], 1)
    assert torch.equal(tt.matmul(both[:, :48], b, out=both[:, 48:]), expected)
    assert torch.equal(tt.matmul(a, b, out=a), expected)


def test_out_for_vectors():
    matrix, vector, out = quarters(8, 8), quarters(8), quarters(8)
    assert torch.equal(tt.matmul(matrix, vector, out=out), matrix @ vector)
    assert torch.equal(tt.matmul(vector, matrix, out=out), vector @ matrix)
    assert torch.equal(tt.matmul(vector, vector, out=out[0]), vector @ vector)


@pytest.mark.parametrize(("batch", "m", "n", "k"), [(0, 8, 8, 8), (2, 0, 8, 8), (2, 8, 0, 8), (2, 8, 8, 0)])
def test_empty(batch, m, n, k):
    x, weight, bias = (quarters(*shape, dtype=BRAIN, grad=True) for shape in [(batch, m, k), (n, k), (n,)])
    assert_matches(tt.linear, F.linear, x, weight, bias)
    assert_matches(tt.matmul, torch.matmul, x, quarters(batch, k, n, dtype=BRAIN, grad=True))


@BOTH_KERNELS
def test_nan_and_inf_land_where_torch_puts_them(dtype, kernel):
    a, b = quarters(72, 40, dtype=dtype), quarters(40, 56, dtype=dtype)
    a[3, 39], a[70, 0], b[5, 55] = math.nan, math.inf, -math.inf
    with launching(kernel):
        assert_matches(tt.matmul, torch.matmul, a.requires_grad_(), b.requires_grad_())


@pytest.mark.parametrize(
    ("shape", "beta", "alpha"), [((24, 56), 1, 1), ((56,), 0.5, -2), ((24, 1), 2, 1), ((), 1, 0.5)]
)
def test_addmm(shape, beta, alpha):
    inputs = [quarters(*size, dtype=BRAIN, grad=True) for size in [shape, (24, 40), (40, 56)]]
    factors = {"beta": beta, "alpha": alpha}
    assert_matches(lambda *x: tt.addmm(*x, **factors), lambda *x: torch.addmm(*x, **factors), *inputs)


def test_addmm_with_beta_0_ignores_nan():
    c = torch.full((24, 56), math.nan, device=DEVICE, requires_grad=True)
    a, b = quarters(24, 40, grad=True), quarters(40, 56, grad=True)
    assert_matches(lambda *x: tt.addmm(*x, beta=0), lambda *x: torch.addmm(*x, beta=0), c, a, b)


def test_addmm_with_alpha_0_ignores_nan():
    c, a, b = quarters(24, 56, grad=True), torch.full((24, 40), math.nan, device=DEVICE), quarters(40, 56)
    assert_matches(lambda c: tt.addmm(c, a, b, beta=2, alpha=0), lambda c: 2 * c, c)


def test_addmm_accumulates_half_products_into_fp32_in_place():
    c, a, b = randn(24, 56), quarters(24, 40, dtype=BRAIN), quarters(40, 56, dtype=BRAIN)
    expected = c.double() + a.double() @ b.double()
    with launching("hopper_gemm"):
        assert_accurate(tt.addmm(c, a, b), expected, expected.float())
        assert tt.addmm(c, a, b, out=c) is c
    assert_accurate(c, expected, expected.float())


def test_out_dtype_keeps_the_accumulators_precision():
    a, b = torch.full((8, 8), 255.0, dtype=BRAIN, device=DEVICE), torch.full((8, 8), 129.0, dtype=BRAIN, device=DEVICE)
    assert tt.matmul(a, b, out_dtype=SINGLE).unique().tolist() == [8 * 255 * 129]


def test_fp32_keeps_every_bit_by_default():
    a = randn(64, 64)
    assert torch.equal(tt.matmul(a, torch.eye(64, device=DEVICE)), a)


@pytest.mark.parametrize("config", [PortableConfig((16, 32, 16)), PortableConfig((32, 16, 16), splits=3)], ids=str)
def test_portable_configurations_write_everything_and_repeat(config):
    a, b = randn(2, 35, 100, dtype=HALF), randn(2, 100, 37, dtype=HALF)
    with configured(config):
        first, second = tt.matmul(a, b), tt.matmul(a, b)
    assert_accurate(first, a.double() @ b.double(), a @ b)
    assert torch.equal(first, second)


def test_no_work_is_handed_to_aten():
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.name())
            return func(*args, **(kwargs or {}))

    x, weight, bias = (quarters(*shape, grad=True) for shape in [(24, 40), (56, 40), (56,)])
    # The profiler also sees what runs inside our own ops, where a dispatch mode is switched off.
    with torch.autograd.profiler.profile() as profile, Watch():
        (tt.linear(x, weight, bias) + tt.addmm(bias, x, weight.t()) + tt.matmul(x, weight.t())).sum().backward()
    assert "triton_tiles::gemm" in seen
    seen.update(event.name for event in profile.function_events)
    assert not seen & {f"aten::{name}" for name in ("mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "mv", "dot")}


@st.composite
def strided(draw, shape, dtype):
    """A tensor of this shape whose axes are permuted, stepped, padded or expanded, amid NaN."""
    order = draw(st.permutations(range(len(shape))))
    strides, reach = [0] * len(shape), 1
    for axis in order:
        strides[axis] = reach * draw(st.sampled_from([1, 1, 1, 2])) + draw(st.sampled_from([0, 0, 0, 1, 8]))
        reach = strides[axis] * max(shape[axis], 1)
    offset = draw(st.sampled_from([0, 0, 1, 8]))
    storage = torch.full((offset + reach,), math.nan, dtype=dtype, device=DEVICE)
    tensor = storage.as_strided(shape, strides, offset).copy_(quarters(*shape))
    if shape and draw(st.integers(0, 4)) == 4:
        tensor = tensor[:1].expand(shape)
    return tensor.requires_grad_()


@settings(max_examples=6 if HAS_GPU else 60)  # on a GPU, each example compiles three kernels
@given(st.data())
def test_any_shape_strides_and_type(data):
    dtype = data.draw(st.sampled_from([BRAIN, HALF, SINGLE, DOUBLE]))
    m, n, k = (data.draw(st.sampled_from([17, 1, 2, 8, 16, 33, 40, 0])) for _ in range(3))
    batch = data.draw(st.lists(st.sampled_from([2, 1, 3]), max_size=2))

    def operand(*matrix):
        own = [data.draw(st.sampled_from([size, 1])) for size in batch][data.draw(st.integers(0, len(batch))) :]
        return data.draw(strided((*own, *matrix), dtype))

    assert_matches(tt.matmul, torch.matmul, operand(m, k), operand(k, n))
