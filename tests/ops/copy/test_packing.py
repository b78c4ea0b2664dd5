"""Packed tensors hold their elements at the layouts' offsets, and `tt.matmul` reads them there."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import triton_tiles as tt
from tests.support import assert_matches, kernels_of, quarters, randn, recording
from triton_tiles.layouts import ChannelInterleaved, ColumnMajorInterleaved, RowMajor, RowMajorInterleaved

CASES = [
    (RowMajorInterleaved(4), (16, 21)),
    (RowMajorInterleaved(4), (14, 21)),
    (ColumnMajorInterleaved(32), (9, 64)),
    (ColumnMajorInterleaved(32), (9, 7)),
    (ColumnMajorInterleaved(3), (9, 7)),
    (ChannelInterleaved(8), (2, 16, 3, 5)),
    (ChannelInterleaved(8), (2, 11, 3, 5)),
    (RowMajorInterleaved(2), (0, 5)),
]


@pytest.mark.parametrize(("layout", "shape"), CASES, ids=str)
def test_offsets_padding_and_the_way_back(layout, shape, device):
    x = torch.randint(1, 128, shape[::-1], dtype=torch.int8).to(device).permute(*reversed(range(len(shape))))
    packed = tt.pack(x, layout)
    expected = x.new_zeros(layout.storage_shape(shape))
    coordinates = torch.meshgrid(*(torch.arange(size, device=device) for size in shape), indexing="ij")
    expected.view(-1)[layout.offset(coordinates, shape)] = x
    assert (packed.layout, packed.shape, packed.data.is_contiguous()) == (layout, shape, True)
    assert torch.equal(packed.data, expected)
    assert torch.equal(tt.unpack(tt.Packed(expected, layout, shape)), x)


@pytest.mark.parametrize("rows", [8, 7])
def test_gradients_and_compile(rows):
    def there_and_back(x):
        packed = tt.pack(x, RowMajorInterleaved(4))
        return tt.unpack(tt.Packed(packed.data.square(), packed.layout, packed.shape))

    x = quarters(rows, 5, grad=True)
    assert_matches(there_and_back, torch.square, x)
    assert_matches(torch.compile(there_and_back, fullgraph=True, backend="aot_eager"), torch.square, x)


def held(x, layout):
    return x if layout is None else tt.pack(x, layout)


@pytest.mark.parametrize(
    ("a_layout", "b_layout"),
    [
        (ColumnMajorInterleaved(32), RowMajorInterleaved(32)),
        (RowMajorInterleaved(4), ColumnMajorInterleaved(8)),
        (None, RowMajorInterleaved(3)),
        (RowMajorInterleaved(64), None),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(64, 96, 128), (37, 50, 71)], ids=str)
def test_matmul_reads_packed_operands_in_one_kernel(a_layout, b_layout, shape):
    m, n, k = shape
    a, b = quarters(m, k, dtype=torch.float16), quarters(k, n, dtype=torch.float16)
    operands = held(a, a_layout), held(b, b_layout)
    with recording() as plans:
        result = tt.matmul(*operands)
    assert kernels_of(plans) in (["portable_gemm"], ["hopper_gemm"])  # a single group of rows is a plain matrix
    assert torch.equal(result.double(), a.double() @ b.double())


def test_int8_interleaved_by_32_is_exact(device):
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((40, 96), (96, 50)))
    result = tt.matmul(
        tt.pack(a.to(device), ColumnMajorInterleaved(32)), tt.pack(b.to(device), RowMajorInterleaved(32))
    )
    assert torch.equal(result.cpu(), a.int() @ b.int())


def test_a_long_packed_contraction():
    a, b = quarters(16, 4100), quarters(4100, 16)
    result = tt.matmul(tt.pack(a, ColumnMajorInterleaved(8)), tt.pack(b, RowMajorInterleaved(8)))
    assert torch.equal(result.double(), a.double() @ b.double())


@pytest.mark.parametrize("rows", [1, 10])
def test_a_packed_matrix_broadcasts_over_a_batch_and_into_out(rows):
    a, b, out = quarters(rows, 20), quarters(20, 17).expand(3, 20, 17), randn(3, rows, 17)
    tt.matmul(tt.pack(a, RowMajorInterleaved(4)), b, out=out)
    assert torch.equal(out.double(), a.double() @ b.double())


@pytest.mark.parametrize("compiled", [False, True])
def test_a_packed_pair_with_an_epilogue_has_gradients(compiled):
    def ours(x, gate, up):
        pair = [tt.pack(weight, RowMajorInterleaved(8)) for weight in (gate, up)]
        return tt.matmul(x, pair, epilogue=tt.epilogues.swiglu)

    inputs = quarters(2, 9, 20, grad=True), quarters(20, 17, grad=True), quarters(20, 17, grad=True)
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    assert_matches(ours, lambda x, gate, up: F.silu(x @ gate) * (x @ up), *inputs, roundings=4)


def test_only_the_packed_operand_needs_a_gradient():
    layout = ColumnMajorInterleaved(8)
    assert_matches(
        lambda a, b: tt.matmul(tt.pack(a, layout), b), torch.matmul, quarters(9, 20, grad=True), quarters(20, 5)
    )


ROWS = RowMajorInterleaved(4)


@pytest.mark.parametrize("rows", [4, 12])
def test_groups_that_are_not_contiguous(rows):
    def ours(a, b):
        return tt.matmul(tt.Packed(a.view(-1, 4, 7).mT, ROWS, (rows, 7)), b)

    assert_matches(ours, torch.matmul, quarters(rows, 7, grad=True), quarters(7, 5, grad=True))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tt.pack(x, RowMajor()), TypeError, "layout must be"),
        (lambda x: tt.pack(x, ChannelInterleaved(4)), ValueError, r"4 dimensions, but x has shape \(8, 8\)"),
        (lambda x: tt.unpack(x), TypeError, "must be a tt.Packed"),
        (lambda x: tt.Packed(x, ROWS, (8, 8)), ValueError, r"as \(2, 8, 4\)"),
        (lambda x: tt.matmul(tt.pack(x, ROWS), x[:5]), ValueError, r"\(8, 8\) cannot be multiplied"),
        (lambda x: tt.matmul(tt.pack(x, ROWS), x[0]), ValueError, "two axes"),
        (lambda x: tt.matmul(x, (tt.pack(x, ROWS), x)), ValueError, "one layout"),
        (lambda x: tt.matmul(tt.pack(x[None, None], ChannelInterleaved(1)), x), ValueError, "not a matrix layout"),
    ],
)
def test_wrong_input(call, error, message):
    with pytest.raises(error, match=message):
        call(randn(8, 8))


def test_padding_under_function_transforms():
    layout, x = RowMajorInterleaved(4), quarters(7, 5)
    gradient = torch.func.grad(lambda x: tt.unpack(tt.pack(x, layout)).square().sum())(x)
    assert torch.equal(gradient, 2 * x)
    with pytest.raises(NotImplementedError, match=r"vmap .*interleave=4.* pad"):
        torch.vmap(lambda x: tt.pack(x, layout).data)(x[None])


def test_a_shape_may_hold_numpys_integers():
    x = quarters(6, 6)
    packed = tt.pack(x, RowMajorInterleaved(4))
    loaded = tt.Packed(packed.data, packed.layout, tuple(np.array(x.shape)))
    assert torch.equal(tt.matmul(loaded, loaded), x @ x)
