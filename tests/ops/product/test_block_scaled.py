"""The products of a layer in block fp8, each against the product of its dequantised operands in fp64."""

import math

import pytest
import torch

from tests.ops.grouped.reference import grouped_mm, offsets
from tests.support import DEVICE, quarters, randn
from triton_tiles.epilogues.ir.program import Output, Program
from triton_tiles.ops.product.op import call_of, gemm
from triton_tiles.plans.product.spec import FORMATS, GemmSpec, Groups, Operand, Storage, Term

HALF, BRAIN, SINGLE, FP8 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn


def in_a_frame(x, margin):
    """The same values as a slice of a larger buffer, which holds NaN. Its pitch suits TMA."""
    *batch, rows, columns = x.shape
    frame = torch.full((*batch, rows + 2 * margin, math.ceil(columns / 16) * 16 + 2 * margin), math.nan).to(x)
    return frame[..., margin : margin + rows, margin : margin + columns].copy_(x)


def scaled(*shape, block=(1, 128), values=quarters):
    """An operand with K along its rows and scales that differ from block to block, and its value."""
    *batch, rows, columns = shape
    data = in_a_frame(values(*shape).to(FP8), 16)
    scales = 2.0 ** torch.randint(-2, 2, (*batch, math.ceil(rows / block[0]), math.ceil(columns / block[1])))
    scales = in_a_frame(scales.to(DEVICE).mT, 1).mT
    spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    return Operand(data, Storage(FORMATS["fp8"], *block, columns, 0), (scales,)), data.double() * spread


def product(*terms, groups=None, dtype=SINGLE):
    count = len(terms[0].bs)
    program = Program((SINGLE,) * count, (), tuple(Output(index, dtype) for index in range(count)))
    return gemm.op(*call_of(GemmSpec(terms, groups), [], program).serialized())


@pytest.mark.parametrize(
    ("mnk", "a_block", "b_block", "dtype"),
    [
        ((150, 392, 400), (1, 128), (128, 128), BRAIN),
        ((1, 136, 128), (1, 128), (128, 128), HALF),
        ((150, 392, 400), (1, 256), (256, 256), SINGLE),
        ((136, 264, 301), (1, 128), (1, 128), SINGLE),
        ((136, 264, 1), (1, 128), (1, 128), BRAIN),
        ((136, 264, 301), (1, 256), (1, 256), SINGLE),
    ],
    ids=str,
)
def test_one_term(mnk, a_block, b_block, dtype):
    m, n, k = mnk
    (a, left), (b, right) = scaled(m, k, block=a_block), scaled(n, k, block=b_block)
    (found,) = product(Term(a, (b.mT,)), dtype=dtype)
    assert torch.equal(found, (left @ right.mT).to(dtype))


@pytest.mark.parametrize("dtype", [BRAIN, HALF], ids=str)
def test_a_pair_with_an_adapter_on_its_second_weight(dtype):
    x, exact = scaled(140, 256)
    (gate, exact_gate), (up, exact_up) = (scaled(256, 256, block=(128, 128)) for _ in range(2))
    narrow, adapter = quarters(140, 24, dtype=dtype), quarters(256, 24, dtype=dtype).mT
    found = product(Term(x, (gate.mT, up.mT)), Term(Operand(narrow), (None, Operand(adapter))))
    assert torch.equal(found[0].double(), exact @ exact_gate.mT)
    assert torch.equal(found[1].double(), exact @ exact_up.mT + narrow.double() @ adapter.double())


def test_an_inputs_gradient_with_two_adapters():
    (dy, left), (w, right) = scaled(140, 384), scaled(264, 384, block=(128, 128))
    adapters = [(quarters(140, rank, dtype=BRAIN), quarters(rank, 264, dtype=BRAIN)) for rank in (72, 4)]
    (found,) = product(Term(dy, (w.mT,)), *(Term(Operand(a), (Operand(b),)) for a, b in adapters))
    assert torch.equal(found.double(), left @ right.mT + sum(a.double() @ b.double() for a, b in adapters))


def test_a_batch_whose_matrices_lie_apart():
    (x, left), (w, right) = scaled(2, 70, 256), scaled(136, 256, block=(128, 128))
    (found,) = product(Term(x, (w.mT,)))
    assert torch.equal(found.double(), left @ right.mT)


def test_a_sum_of_two_terms():
    sides = [(scaled(40, k), scaled(136, k, block=(128, 128))) for k in (256, 128)]
    (found,) = product(*(Term(a, (b.mT,)) for (a, _), (b, _) in sides))
    assert torch.equal(found.double(), sum(left @ right.mT for (_, left), (_, right) in sides))


def test_groups_of_rows():
    (x, left), (w, right), offs = scaled(200, 256), scaled(3, 264, 256, block=(128, 128)), offsets(3, 3, 150)
    (found,) = product(Term(x, (w.mT,)), groups=Groups(offs))
    assert torch.equal(found.double(), grouped_mm(left, right.mT, offs))


@pytest.mark.parametrize(("first", "multiple_of"), [(128, 128), (77, 1)])
def test_groups_of_tokens_along_k(first, multiple_of):
    """One is empty, and what lies past the last holds NaN."""
    (dy, left), (x, right), offs = scaled(136, 512), scaled(264, 512), offsets(first, first, 384, 384)
    for operand in (dy, x):
        operand.data[:, 384:], operand.scales[0][:, 3:] = math.nan, math.nan
    (found,) = product(Term(dy, (x.mT,)), groups=Groups(offs, multiple_of=multiple_of))
    assert torch.equal(found.double(), grouped_mm(left, right.mT, offs))


def test_sums_of_16384_positive_products_are_accurate():
    """The tensor cores' own fp8 accumulator truncates to 14 bits, and would lose several percent of these."""
    (a, left), (b, right) = (scaled(16, 16384, values=lambda *shape: randn(*shape).abs()) for _ in range(2))
    (found,) = product(Term(a, (b.mT,)))
    torch.testing.assert_close(found.double(), left @ right.mT, rtol=2**-9, atol=0)


def test_nan_and_extreme_scales_reach_only_their_own_row_and_column():
    (a, left), (b, right) = scaled(20, 256), scaled(24, 256)
    a.data[3, 200], left[3, 200] = math.nan, math.nan
    b.scales[0][5, 0], right[5, :128] = math.nan, math.nan
    for operand, value in ((a, left), (b, right)):
        for row, factor in ((7, 2.0**-58), (8, 2.0**50)):
            operand.scales[0][row] *= factor
            value[row] *= factor
    (found,) = product(Term(a, (b.mT,)))
    torch.testing.assert_close(found.double(), left @ right.mT, rtol=0, atol=0, equal_nan=True)
