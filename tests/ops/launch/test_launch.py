"""A user's own kernel with an epilogue, against the same function in torch."""

import gc
import traceback
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import triton_tiles as tt
from tests.support import assert_matches, kernels_of, quarters, recording
from triton_tiles import language as tiles

pytestmark = pytest.mark.triton_version


@triton.jit
def outer(x, y, scale, sizes, stage, tile: tl.constexpr, PAIR: tl.constexpr = False):
    """`x[b, i] * y[j] * scale`, and for a pair also `x[b, i] + y[j]`. Programs take tiles in turn."""
    scheduler = tiles.make_tile_scheduler(sizes[1:], tile, sizes[:1])
    for number in range(tl.program_id(0), scheduler.count(), tl.num_programs(0)):
        batch, row, column = scheduler.place(number)
        rows, columns = (
            row * tile[0] + tl.arange(0, tile[0])[:, None],
            column * tile[1] + tl.arange(0, tile[1])[None, :],
        )
        left = tl.load(x + batch[0] * sizes[1] + rows, rows < sizes[1]).to(tl.float32)
        right = tl.load(y + columns, columns < sizes[2]).to(tl.float32)
        sums = (left * right * scale, left + right) if PAIR else (left * right * scale,)
        tiles.store_tile(stage, (batch[0], row, column, rows, columns), sums)


def outer_backward(gradient, x, y):
    return 0.5 * (gradient * y).sum(-1), 0.5 * (gradient * x[..., None]).sum((0, 1))


def run(x, y, *more, **options):
    shape = (*x.shape, len(y))
    return tt.launch(outer, (x, y, 0.5, shape, *more), shape, (8, 16), **options)


EPILOGUES = {
    "elementwise": lambda acc, z: F.gelu(acc) * z,
    "reductions": lambda acc, z: ((acc * z).sum(-2), (acc + z).logsumexp(-1), acc.mean()),
    "groups in the tile": lambda acc, z: (acc * z).unflatten(-1, (-1, 8)).softmax(-1).flatten(-2),
    "groups in a second kernel": lambda acc, z: (acc * z).unflatten(-1, (-1, 20)).softmax(-1).flatten(-2),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_values_and_gradients(name):
    function, inputs = EPILOGUES[name], [quarters(*shape, grad=True) for shape in [(2, 11), (40,), (11, 40)]]
    with recording() as plans:
        assert_matches(
            lambda x, y, z: run(x, y, epilogue=tt.epilogue(function), args=(z,), backward=outer_backward),
            lambda x, y, z: function(0.5 * x[..., None] * y, z),
            *inputs,
            roundings=4,
        )
    assert ("pointwise" in kernels_of(plans[:1])) == ("second" in name)


def test_a_pair_on_fewer_programs_needs_no_rule_for_an_argument():
    x, y, z = quarters(2, 11, dtype=torch.bfloat16), quarters(21, dtype=torch.bfloat16), quarters(21, grad=True)
    pair = tt.epilogue(lambda first, second, z: first.relu() * second * z)
    assert_matches(
        lambda z: run(x, y, True, epilogue=pair, args=(z,), accumulators=2, programs=3, out_dtype=torch.float32),
        lambda z: pair(0.5 * x[..., None].to(z) * y, x[..., None].to(z) + y, z),
        z,
    )


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 0, 5)], ids=str)
def test_least_sizes_with_no_epilogue(shape):
    x, y = quarters(*shape[:2], dtype=torch.float16), quarters(shape[2], dtype=torch.float16)
    torch.testing.assert_close(run(x, y), 0.5 * x[..., None] * y, rtol=0, atol=0)


def test_a_tensor_is_saved_for_its_own_gradient_and_nothing_is_kept_afterwards():
    x, y, captured = quarters(1, 3, grad=True), quarters(5), quarters(1)
    result = run(x, y, backward=lambda gradient, x, y, captured=captured: (x + 0 * captured, None))
    assert torch.equal(torch.autograd.grad(result.sum(), x)[0], x)
    alive = weakref.ref(captured)
    del result, captured
    gc.collect()
    assert alive() is None


@triton.jit
def fill(x, nested, square: tl.int64, factor: tl.float64, stage):
    rows, columns = tl.arange(0, 2)[:, None], tl.arange(0, 2)[None, :]
    value = tl.load(x + 2 * rows + columns) * nested[0][0] * nested[0][1] + square * square * factor
    tiles.store_tile(stage, (0, 0, rows, columns), (value,))


def test_numbers_may_be_numpys_nested_in_lists_or_annotated_as_wide():
    x = quarters(2, 2, dtype=torch.float64)
    result = tt.launch(fill, (x, ([np.int64(3), np.float32(0.5)],), 2**16, 0.1), (2, 2), (2, 2))
    torch.testing.assert_close(result, x * 1.5 + 2**32 * 0.1, rtol=1e-14, atol=0)


def test_meta_tensors_are_explained_at_any_size():
    x, y = torch.empty(2, 4096, device="meta", requires_grad=True), torch.empty(8192, device="meta")
    explanation = tt.explain(run, x, y, backward=outer_backward)
    assert explanation.result.shape == (2, 4096, 8192)
    assert [(report.kernel, report.programs) for report in explanation.launches] == [("outer", 2 * 512 * 512)]


def test_it_compiles_for_a_gpu_and_runs_under_compile():
    x, y = quarters(2, 11), quarters(40)
    (report,) = tt.explain(run, x, y, epilogue=tt.epilogues.silu).launches
    assert (report.kernel, report.programs, report.spilled_bytes) == ("outer", 12, 0)
    assert torch.equal(torch.compile(lambda x: run(x + 1, y), backend="eager")(x), run(x + 1, y))


@pytest.mark.parametrize(
    ("changed", "error", "words"),
    [
        ({"kernel": outer.fn}, TypeError, "@triton.jit function, not function"),
        ({"kernel": tiles.make_tile_scheduler}, ValueError, "no parameter named 'stage'"),
        ({"arguments": (1, 2)}, TypeError, "must be outer's x, y, scale, sizes, PAIR"),
        ({"arguments": (1, 2, 3, 4)}, ValueError, "must hold a tensor"),
        ({"arguments": (torch.ones(1, requires_grad=True), 2, 3, 4)}, ValueError, "pass backward="),
        ({"arguments": (torch.ones(1), torch.ones(1, device="meta"), 3, 4)}, ValueError, "is on meta"),
        ({"shape": (4,)}, ValueError, "two or more sizes"),
        ({"tile": (8, 12)}, ValueError, "powers of two"),
        ({"programs": 0}, ValueError, "positive integers"),
        ({"arguments": (torch.ones(1), np.ones(1), 3, 4)}, TypeError, "y must be a tensor, .* not ndarray"),
        ({"arguments": (torch.ones(1), 2, 2**70, 4)}, ValueError, "scale is .* 64 bits"),
        ({"arguments": (torch.ones(1), 2, 3, 4, torch.ones(1))}, TypeError, "PAIR is a tl.constexpr"),
        ({"accumulators": 2}, ValueError, "accumulators=2 needs an epilogue"),
        ({"backward": True}, TypeError, "backward must be a function"),
        ({"num_warps": 3}, ValueError, "num_warps must be a power of two"),
        ({"num_stages": -1}, ValueError, "num_stages must be"),
    ],
)
def test_wrong_input(changed, error, words):
    given = {"kernel": outer, "arguments": (torch.ones(1), 2, 3, 4), "shape": (1, 4, 4), "tile": (8, 8)}
    with pytest.raises(error, match=words):
        tt.launch(**given | changed)


@pytest.mark.parametrize(
    ("rule", "error", "words"),
    [
        (lambda g, x, y: x, ValueError, "1 gradient"),
        (lambda g, x, y: (y, y), ValueError, "has shape"),
        (lambda g, x, y: (0, None), TypeError, "a tensor or None, not int"),
    ],
)
def test_a_wrong_rule_is_named(rule, error, words):
    with pytest.raises(error, match=words):
        run(quarters(2, 3, grad=True), quarters(6), backward=rule).sum().backward()


def test_too_few_coordinates_are_refused():
    @triton.jit
    def without_the_tiles_own(x, stage, tile: tl.constexpr):
        rows, columns = tl.arange(0, tile[0])[:, None], tl.arange(0, tile[1])[None, :]
        tiles.store_tile(stage, (rows, columns), (tl.zeros(tile, tl.float32),))

    with pytest.raises((triton.TritonError, AssertionError)) as raised:
        tt.launch(
            without_the_tiles_own,
            (quarters(1),),
            (8, 16),
            (8, 16),
            epilogue=tt.epilogue(torch.add),
            args=(quarters(16),),
        )
    assert "a coordinate for each entry" in "".join(traceback.format_exception(raised.value))
