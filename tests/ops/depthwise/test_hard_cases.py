"""Views, edges, special values, sizes, streams and wrong input."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import triton_tiles as tt
from tests.ops.depthwise.helpers import FORMATS, assert_convolves, in_format, operands, ours, reference, tiles
from tests.support import DEVICE, assert_matches, quarters, randn, surrounded
from triton_tiles.plans.depthwise.banded import BandedConfig, BandedGradientConfig
from triton_tiles.plans.depthwise.tiled import DirectConfig

VIEWS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "stepped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[:1, :, :1].expand_as(x),
    "odd offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
    "in NaN": lambda x: surrounded(x, margin=1),
    "channels last in NaN": lambda x: surrounded(x.movedim(1, -1), margin=2).movedim(-1, 1),
}


def passes(function, x, weight, gradient, **geometry):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = function(x, weight, **geometry)
    return y.detach(), *torch.autograd.grad(y, (x, weight), gradient)


@pytest.mark.parametrize("view", VIEWS)
def test_views_of_every_operand(view):
    tensors = [VIEWS[view](quarters(*size)) for size in ((2, 4, 4, 8), (4, 1, 2, 2), (2, 4, 5, 9))]
    with tiles():
        found = passes(ours, *tensors, padding=1)
    for result, exact in zip(found, passes(reference, *(x.double() for x in tensors), padding=1), strict=True):
        assert torch.equal(result, exact.float())


@pytest.mark.parametrize("configs", [(BandedConfig(64, warps=4), BandedGradientConfig()), (DirectConfig(),)], ids=str)
def test_the_other_kernels_read_nothing_around_their_operands(configs):
    sizes = ((1, 2, 4, 8), (2, 1, 3, 3), (1, 2, 4, 8))
    tensors = [surrounded(quarters(*size, dtype=torch.bfloat16), margin=2) for size in sizes]
    with tiles(*configs):
        found = passes(ours, *tensors, padding=1)
    for result, exact in zip(found, passes(reference, *(x.double() for x in tensors), padding=1), strict=True):
        assert torch.equal(result, exact.bfloat16())


@pytest.mark.parametrize("then", [torch.sum, lambda y: torch.cat([y, y[:, :1]], 1)], ids=["sum", "cat"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_gradient_that_is_a_view(name, then):
    x, weight, _ = operands((2, 4, 4, 8), (2, 2), name)
    assert_matches(lambda *given: then(ours(*given)), lambda *given: then(reference(*given)), x, weight)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_reductions_and_the_bias_gradient_repeat_to_the_bit(name):
    pooled = tt.epilogue(lambda acc: (acc, acc.mean((2, 3))))
    x, weight, bias = in_format(name, randn(8, 16, 56, 56)), randn(16, 1, 3, 3), randn(16, grad=True)

    def run():
        y, means = ours(x, weight, bias, padding=1, epilogue=pooled)
        return means, *torch.autograd.grad(y, bias, x)

    assert all(map(torch.equal, run(), run()))


def test_every_size_is_one():
    assert_convolves(*operands((1, 1, 1, 1), (1, 1)))


def test_an_empty_batch():
    x, weight, bias = operands((0, 3, 5, 5), (3, 3))
    y = ours(x, weight, bias)
    assert y.shape == (0, 3, 3, 3)
    for gradient, operand in zip(torch.autograd.grad(y.sum(), (x, weight, bias)), (x, weight, bias), strict=True):
        assert torch.equal(gradient, torch.zeros_like(operand))


@pytest.mark.parametrize(
    ("name", "stride", "configs"),
    [("nhwc", 1, ()), ("nchw", 2, ()), ("nchw", 1, (BandedConfig(64, warps=4), BandedGradientConfig()))],
    ids=["channels last", "strided", "tensor cores"],
)
def test_nan_and_inf_reach_what_they_reach_in_torch(name, stride, configs):
    x, weight, _ = operands((2, 4, 7, 10), (3, 3), name, torch.bfloat16, grad=False)
    gradient = in_format(name, quarters(*reference(x, weight, stride=stride, padding=1).shape, dtype=x.dtype))
    x[0, 0, -1, -1], x[1, 1, 3, 4], x[1, 1, 0, 0] = math.nan, math.inf, -math.inf
    gradient[0, 2, 1, 2], gradient[1, 3, 2, 1] = math.nan, math.inf
    with tiles(*configs):
        found = passes(ours, x, weight, gradient, stride=stride, padding=1)
    exact = passes(reference, *(tensor.cpu().double() for tensor in (x, weight, gradient)), stride=stride, padding=1)
    for result, expected in zip(found, exact, strict=True):
        assert 0 < expected.isfinite().sum() < expected.numel()
        torch.testing.assert_close(result.cpu(), expected.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "taps"), [("nhwc", 3), ("nchw", 3), ("nchw", 13)])
def test_many_programs_are_right_and_repeat_to_the_bit(name, taps):
    x, gradient = (in_format(name, randn(16, 72, 56, 56, dtype=torch.bfloat16)) for _ in range(2))
    weight = randn(72, 1, taps, taps, dtype=torch.bfloat16)
    first, second = (passes(ours, x, weight, gradient, padding="same") for _ in range(2))
    exact = passes(reference, x.double(), weight.double(), gradient.double(), padding="same")
    for result, again, expected in zip(first, second, exact, strict=True):
        assert torch.equal(result, again)
        torch.testing.assert_close(result.double(), expected, rtol=2**-7, atol=1e-4 * expected.abs().max().item())


@pytest.mark.large
@pytest.mark.parametrize("name", FORMATS)
def test_over_2_to_the_31_elements_in_a_batch_of_70_000(name):
    image, weight, _ = operands((2, 8, 64, 64), (3, 3), name, torch.bfloat16, grad=False)
    x = torch.empty_strided((70_000, 8, 64, 64), image.stride(), dtype=image.dtype, device=DEVICE).zero_()
    x[0], x[-1] = image
    y, x_gradient, weight_gradient = passes(ours, x, weight, x, padding=1)
    exact = passes(reference, image.double(), weight.double(), image.double(), padding=1)
    for result, expected in zip((y[::69_999], x_gradient[::69_999], weight_gradient), exact, strict=True):
        assert torch.equal(result, expected.bfloat16())


def test_a_slice_of_channels_that_spans_over_2_to_the_31_elements():
    values, weight = quarters(1, 4, 2200, dtype=torch.half), quarters(4, 1, 2, dtype=torch.half, grad=True)
    x = torch.empty(2200, 2**20, dtype=torch.half, device=DEVICE)[:, :4].T[None].copy_(values)
    assert_matches(lambda weight: ours(x, weight), lambda weight: reference(values.to(weight), weight), weight)


@pytest.mark.gpu
def test_graphs_streams_and_threads():
    def on_its_own_stream(batch):
        with torch.cuda.stream(torch.cuda.Stream()):
            x, weight, _ = operands((batch, 4, 16, 16), (3, 3), "nhwc", torch.bfloat16)
            assert_convolves(x, weight, padding=1)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(on_its_own_stream, [2, 3]))

    x, weight, _ = operands((5, 4, 16, 16), (3, 3), "nhwc", torch.bfloat16, grad=False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = passes(ours, x, weight, x, padding=1)
    x.neg_()
    graph.replay()
    for result, exact in zip(found, passes(reference, x.double(), weight.double(), x.double(), padding=1), strict=True):
        assert torch.equal(result, exact.bfloat16())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(8, 8)}, ValueError, r"x has shape \(8, 8\)"),
        ({"x": torch.ones(2, 4, 8, 8, dtype=torch.complex64)}, TypeError, "x has dtype torch.complex64"),
        ({"x": torch.ones(2, 4, 8, 8).to_sparse()}, TypeError, "x must be a dense tensor"),
        ({"x": torch.ones(2, 4, 2, 8)}, ValueError, "image of 2x8 .* smaller than a filter of 3x3"),
        ({"x": torch.ones(2, 4, 0, 8), "padding": 2}, ValueError, "image of 0x8 .* is empty"),
        ({"weight": torch.ones(4, 4, 3, 3)}, ValueError, r"weight has shape \(4, 4, 3, 3\)"),
        ({"weight": torch.ones(6, 1, 3, 3)}, ValueError, "x has 4 channels"),
        ({"weight": torch.ones(4, 1, 3, 64)}, ValueError, "filter's size must be from 1 to 63, not 64"),
        ({"weight": torch.ones(4, 1, 3, 3).half()}, TypeError, "weight has dtype torch.float16"),
        ({"weight": torch.ones(4, 1, 3, 3, device="meta")}, ValueError, "weight is on meta"),
        ({"bias": torch.ones(4, 1)}, ValueError, r"bias has shape \(4, 1\)"),
        ({"stride": 0}, ValueError, "stride must be at least 1, not 0"),
        ({"stride": (1, 1, 1)}, TypeError, r"stride must be .* not \(1, 1, 1\)"),
        ({"dilation": 1.5}, TypeError, "dilation must be an integer .* not 1.5"),
        ({"padding": (1, (0, -1))}, ValueError, r"padding must be at least 0, not \(0, -1\)"),
        ({"padding": (1, 1, 1, 1)}, ValueError, r"padding must give .* not \(1, 1, 1, 1\)"),
        ({"padding": 2**40}, ValueError, "padding must be from 0 to 1048576"),
        ({"padding": "full"}, ValueError, "not 'full'"),
        ({"padding": "same", "stride": 2}, ValueError, "needs a stride of 1"),
        ({"args": (1.0,)}, ValueError, "without an epilogue"),
    ],
)
def test_wrong_input(changes, error, message):
    with pytest.raises(error, match=message):
        tt.depthwise_conv2d(**{"x": torch.ones(2, 4, 8, 8), "weight": torch.ones(4, 1, 3, 3), **changes})


def test_a_short_sequence_is_refused_in_its_own_terms():
    with pytest.raises(ValueError, match=r"sequence of 2 with padding \(1, 0\) .* filter of 4 with dilation 1"):
        tt.depthwise_conv1d(torch.ones(1, 2, 2), torch.ones(2, 1, 4), padding=(1, 0))
