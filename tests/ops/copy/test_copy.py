"""`tt.copy` against torch, bit for bit."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import triton_tiles as tt
from tests.support import assert_accurate, assert_matches, kernels_of, randn, recording

TYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint64]
TYPES += [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(x):
    return x.view(INTEGERS[x.element_size()])


def random_bits(shape, dtype, device):
    """Any bit pattern, so NaNs of every payload."""
    count = math.prod(shape) * dtype.itemsize
    return (
        torch.randint(2 if dtype == torch.bool else 256, (count,), dtype=torch.uint8).to(device).view(dtype).view(shape)
    )


def random_view(rng, shape, dtype, device):
    """A permuted and stepped window of a larger tensor, and that tensor."""
    order = rng.sample(range(len(shape)), len(shape))
    cuts = [(rng.choice([0, 0, 1]), rng.choice([1, 1, 1, 2]), shape[axis]) for axis in order]
    frame = random_bits([2 * start + step * size for start, step, size in cuts], dtype, device)
    window = frame[tuple(slice(start, start + step * size, step) for start, step, size in cuts)]
    return window.permute([order.index(axis) for axis in range(len(shape))]), frame


def assert_copies_into(x, out, frame):
    expected = bits(frame).clone()
    expected.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(bits(x))
    assert tt.copy(x, out=out) is out
    assert torch.equal(bits(frame), expected)


@pytest.mark.parametrize("seed", range(42))
def test_any_view_goes_into_any_view_and_nothing_else_changes(seed, device):
    rng, dtype, rank = random.Random(seed), TYPES[seed % len(TYPES)], seed % 9
    longest = [0, 3000, 150, 24, 8, 4, 3, 2, 2][rank]
    shape = [rng.randint(1 if rank < 7 else 2, longest) for _ in range(rank)]
    x, _ = random_view(rng, shape, dtype, device)
    if rank and seed % 5 == 0:
        x = x.narrow(rng.randrange(rank), 0, 1).expand(shape)
    assert_copies_into(x, *random_view(rng, shape, dtype, device))
    result = tt.copy(x)
    assert (result.dtype, result.is_contiguous()) == (dtype, True)
    assert torch.equal(bits(result), bits(x))


@pytest.mark.parametrize(
    ("kernel", "shape", "order", "dtype"),
    [
        ("transpose", (2, 72, 136), (0, 2, 1), torch.bfloat16),
        ("transpose", (144, 272), (1, 0), torch.int8),
        ("transpose", (70, 33), (1, 0), torch.float64),
        ("transpose", (40, 80, 4), (1, 0, 2), torch.int8),
        ("transpose_to_odd_rows", (2, 137, 131), (0, 2, 1), torch.bfloat16),
        ("transpose_to_odd_rows", (145, 129), (1, 0), torch.int8),
        ("move_runs", (9, 70, 32), (1, 0, 2), torch.int8),
        ("move_runs", (2, 9, 5, 24), (0, 2, 1, 3), torch.float16),
        ("split_channels", (2, 48, 48, 3), (0, 3, 1, 2), torch.uint8),
        ("split_channels", (2, 260, 5), (0, 2, 1), torch.float32),
        ("merge_channels", (2, 3, 48, 48), (0, 2, 3, 1), torch.uint8),
        ("merge_channels", (2, 2, 264), (0, 2, 1), torch.bfloat16),
        ("pointwise", (3, 5, 300), (1, 0, 2), torch.float32),
    ],
    ids=str,
)
def test_each_kernel_stays_inside_out(kernel, shape, order, dtype, device):
    x = random_bits(shape, dtype, device).permute(order)
    frame = random_bits((x.numel() + 128,), dtype, device)
    with recording() as plans:
        assert_copies_into(x, frame[64:-64].view(x.shape), frame)
    assert kernels_of(plans) == [kernel]
    assert plans[0].results == plans[0].workspaces == ()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64], ids=str)
def test_rows_that_start_anywhere_are_realigned(dtype, device):
    x = random_bits((2, 19, 581), dtype, device)[:, :, 3:563]
    frame = random_bits((2, 21, 592), dtype, device)
    with recording() as plans:
        assert_copies_into(x, frame[:, 1:-1, 16:-16], frame)
    assert kernels_of(plans) == ["realign"]


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.channels_last_3d], ids=str)
def test_memory_formats(memory_format, device):
    x = randn(2, 5, 6, 7) if memory_format == torch.channels_last else randn(2, 5, 3, 6, 7)
    result = tt.copy(x, memory_format=memory_format)
    assert result.stride() == x.contiguous(memory_format=memory_format).stride()
    assert torch.equal(result, x)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float64),
        (torch.float16, torch.int32),
        (torch.int64, torch.int8),
        (torch.int8, torch.float16),
        (torch.bool, torch.bfloat16),
        (torch.float32, torch.bool),
    ],
    ids=str,
)
def test_casts(source, target):
    x = (40 * randn(37, 70).relu()).to(source).t()
    assert torch.equal(tt.copy(x, out_dtype=target), x.to(target))


@tt.epilogue
def normalised(image, mean, deviation):
    return (image / 255 - mean) / deviation


def test_an_image_is_normalised_on_its_way_to_planes(device):
    image, mean = random_bits((2, 16, 16, 3), torch.uint8, device).permute(0, 3, 1, 2), randn(3, 1, 1)
    with recording() as plans:
        result = tt.copy(image, epilogue=normalised, args=(mean, 0.25))
    assert kernels_of(plans) == ["split_channels"]
    assert_accurate(result, normalised(image.double(), mean.double(), 0.25), normalised(image, mean, 0.25))


@tt.epilogue
def gated(x, scale, residual):
    y = F.silu(x) * scale + residual
    return y, (y * y).sum(-1)


def test_epilogues_have_gradients():
    inputs = randn(70, 33, grad=True), randn(70, grad=True), randn(33, 70, grad=True)
    assert_matches(
        lambda x, *args: tt.copy(x.t(), epilogue=gated, args=args), lambda x, *args: gated(x.t(), *args), *inputs
    )


def test_a_cast_has_a_gradient():
    x, seed = randn(9, 20, grad=True), randn(20, 9, dtype=torch.bfloat16)
    tt.copy(x.t(), out_dtype=torch.bfloat16).backward(seed)
    assert torch.equal(x.grad, seed.t().float())


def test_in_place_and_empty():
    x = randn(40, 50)
    expected = x.relu()
    assert torch.equal(tt.copy(x, epilogue=tt.epilogues.relu, out=x), expected)
    assert tt.copy(randn(3, 0, 4).permute(2, 1, 0)).shape == (4, 0, 3)


def test_compiles_whole():
    def both(x, out):
        tt.copy(x.detach(), out=out)
        return tt.copy(x, epilogue=tt.epilogues.relu, memory_format=torch.channels_last)

    x, out = randn(2, 5, 6, 7, grad=True), randn(2, 5, 6, 7)
    result = torch.compile(both, fullgraph=True, backend="aot_eager")(x, out)
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(result, x.relu())
    assert torch.equal(out, x)
    assert torch.equal(torch.autograd.grad(result.sum(), x)[0], (x > 0).float())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tt.copy([1.0]), TypeError, "x must be a tensor"),
        (lambda x: tt.copy(x.cfloat()), TypeError, "complex64"),
        (lambda x: tt.copy(x.to_sparse()), TypeError, "dense"),
        (lambda x: tt.copy(x, memory_format=torch.channels_last), ValueError, "needs 4 dimensions"),
        (lambda x: tt.copy(x, memory_format=torch.preserve_format), ValueError, "preserve_format"),
        (lambda x: tt.copy(x, out=x.clone(), memory_format=torch.channels_last), ValueError, "only one"),
        (lambda x: tt.copy(x, out=x.half()), TypeError, "out has dtype torch.float16"),
        (lambda x: tt.copy(x, out=x[:2].clone()), ValueError, r"out has shape \(2, 4\)"),
        (lambda x: tt.copy(x.t(), out=x), ValueError, "overlaps an input"),
        (lambda x: tt.copy(x, out=x[0].clone().expand(4, 4)), ValueError, "overlaps itself"),
        (lambda x: tt.copy(x.view(torch.uint32), out_dtype=torch.int64), TypeError, "only as it is"),
        (lambda x: tt.copy(x, args=(1.0,)), ValueError, "without an epilogue"),
    ],
)
def test_wrong_input(call, error, message):
    with recording() as plans, pytest.raises(error, match=message):
        call(randn(4, 4))
    assert plans == []


@pytest.mark.gpu
def test_a_copy_allocates_only_its_result():
    x = randn(1023, 1025).t()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    tt.copy(x)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((46400, 46400), (1, 0)),
        ((46401, 46403), (1, 0)),
        ((70000, 1024, 32), (1, 0, 2)),
        ((720_000_000, 3), (1, 0)),
        ((3, 720_000_000), (1, 0)),
        ((2**31 + 7,), (0,)),
    ],
    ids=str,
)
def test_past_two_to_the_31_elements(shape, order):
    x = torch.empty(shape, dtype=torch.uint8, device="cuda").random_().permute(order)
    assert torch.equal(tt.copy(x), x)
