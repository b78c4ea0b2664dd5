"""`with_fp8_results`, in the pointwise kernel and after products."""

import math

import pytest
import torch
import torch.nn.functional as F

import triton_tiles as tt
from tests.epilogues.blocks.reference import BLOCKS, assert_cast, assert_casts, block_shape, spread
from tests.support import DEVICE, configured, kernels_of, quarters, randn, recording, surrounded
from triton_tiles.epilogues.ir.composition import identity, with_default_dtype
from triton_tiles.epilogues.ir.fp8 import with_fp8_input, with_fp8_results
from triton_tiles.epilogues.ir.program import Output
from triton_tiles.epilogues.ir.serialization import parse, serialize
from triton_tiles.epilogues.ir.staged import first_program, parse_epilogue
from triton_tiles.ops.common.arguments import lower_epilogue
from triton_tiles.ops.common.op import Call
from triton_tiles.ops.common.pointwise import pointwise
from triton_tiles.ops.product.op import call_of, gemm
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.plans.product.spec import GemmSpec, Groups, Operand, Term

BOTH = ("rows", "columns")
COPY = identity(torch.float32, torch.bfloat16)


def cast(x, orientations, size=128):
    return pointwise(Call([x], [], with_fp8_results(COPY, 0, orientations, size)))


def traced(function, shape, *args):
    epilogue, _ = lower_epilogue(
        tt.epilogue(function), args, shape, args[0].device if args else torch.device("cpu"), torch.float32
    )
    return with_default_dtype(first_program(parse_epilogue(epilogue)), torch.bfloat16)


def wide_ranging(*shape):
    """Rows and columns differ in size, so that a scale from the wrong block shows."""
    sizes = [torch.exp2(torch.randint(-9, 9, size, device=DEVICE).float()) for size in ((shape[-2], 1), shape[-1:])]
    return (randn(*shape) * sizes[0] * sizes[1]).bfloat16()


@pytest.mark.parametrize("shape", [(256, 256), (130, 200), (1, 129), (129, 1), (2, 70, 130)])
def test_every_orientation(shape):
    x = surrounded(wide_ranging(*shape))
    for orientations in (BOTH, ("columns",), ("rows",), ("blocks", "transposed_blocks")):
        assert_casts(cast(x, orientations), x, orientations)


def test_another_block_size():
    x = wide_ranging(70, 40)
    assert_casts(cast(x, tuple(BLOCKS), 32), x, BLOCKS, 32)


def test_zero_tiny_and_outlying_values():
    x = torch.zeros(128, 128, device=DEVICE)
    edge = torch.tensor(448.0)
    x[range(8), range(8)] = torch.tensor([1e-44, 1e-38, -1e-20, 448, edge.nextafter(2 * edge), 3e38, -449, 1]).to(
        DEVICE
    )
    x[5, 6] = 1e-30
    results = cast(x, BOTH)
    assert_casts(results, x, BOTH)
    assert results[1][:5, 0].tolist() == [2.0**-60, 2.0**-60, 2.0**-60, 1, 2]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_its_own_block(bad):
    x = randn(130, 130)
    x[129, 3] = bad
    results = cast(x, tuple(BLOCKS))
    for data, scales, orientation in zip(results[::2], results[1::2], BLOCKS, strict=True):
        rows, columns = block = block_shape(orientation)
        spoiled = torch.zeros_like(x, dtype=torch.bool)
        spoiled[129 // rows * rows :, 3 // columns * columns :][:, :columns] = True
        assert torch.equal((data.float() * spread(scales, block, x.shape)).isnan(), spoiled)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_one_cast_that_is_used_in_several_ways(dtype):
    function = tt.epilogue(lambda x: (y := x.to(dtype), y.mT, x - y.float()))
    x = randn(256, 256)
    for found, expected in zip(tt.copy(x, epilogue=function), function(x), strict=True):
        assert torch.equal(found.float(), expected.float())


def test_rows_past_the_end_do_not_count():
    """The epilogue makes 1000 of what lies outside, which the kernel loads as zero."""
    x = 1000 + quarters(130, 130)
    program = with_fp8_results(traced(lambda x: 1000 - x, x.shape), 0, BOTH)
    assert_casts(pointwise(Call([x], [], program)), 1000 - x, BOTH)


@pytest.mark.parametrize(("width", "orientations"), [(256, BOTH), (200, BOTH), (640, BOTH), (640, ("rows",))])
def test_a_norm(width, orientations):
    x, gain = wide_ranging(130, width), randn(width)
    norm = traced(lambda x, gain: F.rms_norm(x, (width,), gain, 1e-6), x.shape, gain)
    with recording() as plans:
        results = pointwise(Call([x[:, None]], [gain[None]], with_fp8_results(norm, 0, orientations)))
    assert_casts(results, F.rms_norm(x.double(), (width,), gain.double(), 1e-6), orientations, error=1e-5)
    assert [buffer.nbytes for buffer in plans[0].workspaces] == [130 * 4]


@pytest.mark.parametrize("head", [64, 96])
def test_heads(head):
    x = wide_ranging(130, 3 * head)
    flip = traced(lambda x: x.unflatten(-1, (-1, head)).flip(-1).flatten(-2), x.shape)
    results = pointwise(Call([x.view(130, 3, head)], [], with_fp8_results(flip, 0, BOTH)))
    assert_casts(results, x.view(130, 3, head).flip(-1).flatten(-2), BOTH)


def two_gradients(acc, gate, up):
    return acc * up, acc * gate, gate * up, (acc * up).sum(-2)


def product(a, bs, args, program, config=None):
    """Its results, and the kernels that ran."""
    with configured(config), recording() as plans:
        results = gemm(call_of(GemmSpec((Term(Operand(a), tuple(map(Operand, bs))),)), args, program))
    return results, kernels_of(plans)


def derivative_after_a_product(m, n, config=None):
    """One of the saved values is in fp8."""
    a, b, gate = (quarters(*shape, dtype=torch.bfloat16) for shape in ((m, 32), (n, 32), (m, n)))
    saved = quarters(m, n).to(torch.float8_e4m3fn), torch.exp2(4 * quarters(-(-n // 128), m)).mT
    program = with_fp8_input(traced(two_gradients, (m, n), gate, gate), 2)
    for output, orientations in ((2, ("columns",)), (1, BOTH), (0, BOTH)):
        program = with_fp8_results(program, output, orientations)
    results, kernels = product(a, [b.mT], [gate, *saved], program, config)
    up = saved[0].double() * spread(saved[1], (1, 128), (m, n))
    exact = two_gradients(a.double() @ b.double().mT, gate.double(), up)
    assert_casts(results[:4], exact[0], BOTH)
    assert_casts(results[4:8], exact[1], BOTH)
    assert_casts(results[8:10], exact[2], ["columns"])
    assert torch.equal(results[10].double(), exact[3])
    return kernels


def pair_after_a_product(m, n, config=None):
    """With rows past the end that are not zero, and a reduction along the rows beside the blocks."""
    a, gate, up = (quarters(*shape, dtype=torch.bfloat16) for shape in ((2, m, 32), (n, 32), (n, 32)))
    function = lambda gate, up: ((64 - gate.abs()) * up, gate, up, up.sum(-1))  # noqa: E731
    program = with_fp8_results(traced(function, (2, m, n), quarters(2, m, n)), 1, ("blocks", "transposed_blocks"))
    results, kernels = product(a, [gate.mT, up.mT], [], with_fp8_results(program, 0, BOTH), config)
    exact = function(a.double() @ gate.double().mT, a.double() @ up.double().mT)
    assert_casts(results[:4], exact[0], BOTH)
    assert_casts(results[4:8], exact[1], ("blocks", "transposed_blocks"))
    assert torch.equal(results[8], exact[2].bfloat16())
    assert torch.equal(results[9].double(), exact[3])
    return kernels


@pytest.mark.parametrize(("m", "n"), [(256, 256), (130, 200)])
def test_after_a_product(m, n):
    assert "pointwise" not in derivative_after_a_product(m, n)
    pair_after_a_product(m, n)


@pytest.mark.hopper
@pytest.mark.parametrize("check", [derivative_after_a_product, pair_after_a_product])
def test_in_the_hopper_kernel(check):
    """The first shape has several tiles for each multiprocessor. A tile of 64 rows needs a second kernel."""
    for m, n in ((2100, 2320), (130, 80)):
        assert check(m, n, HopperConfig(128, 256))[:2] == ["hopper_gemm", "finish_reduction"]
    assert check(130, 80, HopperConfig(64, 128))[:2] == ["hopper_gemm", "pointwise"]


def test_an_input_in_fp8():
    x = wide_ranging(130, 300)
    data, scales = cast(x, ("rows",))
    call = Call([data], [scales], with_fp8_input(identity(torch.float32, torch.float32), 0))
    (restored,) = pointwise.op(*call.serialized())
    assert torch.equal(restored, data.float() * spread(scales, (1, 128), x.shape))


@pytest.mark.parametrize(("ends", "multiple_of"), [([128, 128, 384], 128), ([100, 100, 384], 1)])
def test_after_a_grouped_product(ends, multiple_of):
    a, b = quarters(384, 32, dtype=torch.bfloat16), quarters(3, 32, 128, dtype=torch.bfloat16)
    groups = Groups(torch.tensor(ends, dtype=torch.int32, device=DEVICE), multiple_of=multiple_of)
    with recording() as plans:
        results = gemm(
            call_of(GemmSpec((Term(Operand(a), (Operand(b),)),), groups), [], with_fp8_results(COPY, 0, BOTH))
        )
    exact = torch.cat(
        [rows @ weight for rows, weight in zip(a.double().tensor_split(ends[:-1]), b.double(), strict=True)]
    )
    assert_casts(results, exact, BOTH)
    assert ("pointwise" in kernels_of(plans)) == (multiple_of == 1)


def test_the_stored_program():
    program = with_fp8_results(COPY, 0, BOTH)
    assert serialize(program).startswith("epilogue v3 ")
    assert serialize(COPY).startswith("epilogue v1 ")
    assert parse(serialize(program)) == program
    x = wide_ranging(130, 130)
    torch.library.opcheck(pointwise.op, Call([x], [], program).serialized(), test_utils="test_faketensor")
    assert_cast(*pointwise.op(*Call([x], [], program).serialized())[2:], x, (128, 1))


@pytest.mark.parametrize(
    ("output", "cause"),
    [(Output(0, block=(128, 1)), "varies within one"), (Output(0, block=(64, 1)), "several heights")],
)
def test_a_damaged_program_is_refused(output, cause):
    program = with_fp8_results(COPY, 0, BOTH)
    with pytest.raises(tt.EpilogueError, match=cause):
        parse(serialize(program.giving([*program.outputs, output])))
