"""Values and gradients against torch, over every argument and every kernel."""

import itertools
import random
from unittest import mock

import pytest
import torch

from tests.ops.depthwise.helpers import FORMATS, assert_convolves, in_format, operands, ours, reference, tiles
from tests.support import HAS_GPU, assert_accurate, planning_for, randn
from triton_tiles.ops.depthwise.op import input_gradient, weight_gradient
from triton_tiles.plans.depthwise.banded import BandedConfig, BandedGradientConfig
from triton_tiles.plans.depthwise.tiled import DirectConfig, TiledConfig, TiledGradientConfig

TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def random_call(seed):
    draw = random.Random(seed)
    axes = draw.choice([1, 2, 2])
    taps = [draw.randint(1, 5) for _ in range(axes)]
    dilation = tuple(draw.choice([1, 1, 2, 3]) for _ in range(axes))
    stride = tuple(draw.choice([1, 1, 2, 3, 5]) for _ in range(axes))
    numbers = tuple(draw.randint(0, 3) for _ in range(axes))
    padding = draw.choice(["same", "valid", numbers, tuple((side, draw.randint(0, 4)) for side in numbers)])
    image = [(size - 1) * step + draw.randint(1, 12) for size, step in zip(taps, dilation, strict=True)]
    image[-1] += -image[-1] % draw.choice([1, 2, 8])
    shape = (draw.randint(1, 3), draw.choice([1, 3, 4, 6]), *image)
    x, weight, bias = operands(shape, taps, draw.choice(FORMATS), draw.choice(TYPES), draw.choice([1, 1, 2, 3]))
    tensors = [x if draw.random() < 0.8 else x.detach()[0].requires_grad_(), weight, bias][: draw.randint(2, 3)]
    return tensors, {"stride": 1 if padding == "same" else stride, "padding": padding, "dilation": dilation}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(20 if HAS_GPU else 30))
def test_random_arguments(seed):
    tensors, geometry = random_call(seed)
    with tiles():
        assert_convolves(*tensors, **geometry)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("side", "taps", "stride"), [(16, 3, 1), (16, 3, 2), (14, 7, 1)])
def test_the_usual_layers(side, taps, stride, name):
    x, weight, _ = operands((2, 4, side, side), (taps, taps), name, torch.bfloat16)
    with tiles():
        assert_convolves(x, weight, stride=stride, padding=taps // 2)


@pytest.mark.parametrize("name", FORMATS)
def test_causal_sequences_keep_their_format(name):
    x, weight, _ = operands((2, 8, 24), (4,), name, torch.bfloat16)
    y = ours(x, weight, padding=(3, 0))
    assert y.stride() == torch.autograd.grad(y, x, y)[0].stride() == x.stride()
    assert_accurate(y, reference(x.double(), weight.double(), padding=((3, 0),)))


@pytest.mark.parametrize("taps", [(63, 2), (2, 63)])
def test_the_longest_filters(taps):
    x, weight, _ = operands((1, 2, 5, 6), taps)
    assert_convolves(x, weight, padding=tuple((size // 2, size // 2) for size in taps))


@pytest.mark.parametrize(
    ("shape", "taps", "dtype", "multiplier", "geometry"),
    [
        ((3, 2, 12, 24), (3, 11), torch.bfloat16, 1, {"padding": (1, 5)}),
        ((2, 1, 9, 72), (2, 6), torch.float16, 1, {"padding": ((2, 0), (9, 3)), "dilation": 2}),
    ],
    ids=["one tile across", "two tiles across"],
)
def test_tensor_cores(shape, taps, dtype, multiplier, geometry):
    x, weight, _ = operands(shape, taps, dtype=dtype, multiplier=multiplier)
    with tiles(BandedConfig(rows=64, warps=4), BandedGradientConfig()) as launched:
        assert_convolves(x, weight, **geometry)
    assert {"banded_convolution", "banded_weight_gradient"} <= launched


def test_tensor_cores_with_a_multiplier_and_a_row_stride():
    x, weight, _ = operands((16, 1, 48, 16), (2, 11), dtype=torch.bfloat16, multiplier=2)
    with tiles() as launched:
        assert_convolves(x, weight, stride=(2, 1), padding=(0, 5))
    assert {"banded_convolution", "tiled_convolution", "banded_weight_gradient"} <= launched


@pytest.mark.parametrize(
    ("convolution", "gradient", "name"),
    [
        (TiledConfig(3, 5, 2), TiledGradientConfig(2, 3, filter_rows=2, vector=2, lane_groups=4, occupancy=8), "nhwc"),
        (TiledConfig(2, 12, unrolled=True), TiledGradientConfig(1, 12, filter_rows=1, warps=1, occupancy=8), "nchw"),
        (DirectConfig(), None, "nhwc"),
    ],
)
def test_tiles_that_divide_nothing(convolution, gradient, name):
    x, weight, _ = operands((5, 6, 10, 16), (3, 2), name)
    with tiles(convolution, gradient):
        assert_convolves(x, weight, padding=((1, 1), (0, 1)))


@pytest.mark.skipif(HAS_GPU, reason="dozens of compiles; on a GPU the autotuner checks each candidate itself")
@pytest.mark.parametrize(("name", "stride"), [("nhwc", 2), ("nchw", 1)])
def test_every_tuning_candidate(name, stride):
    x, weight, _ = operands((1, 4, 6, 4), (2, 2), name, torch.bfloat16)
    found = {"convolution": set(), "gradient": set()}
    for op, kind in ((input_gradient, "convolution"), (weight_gradient, "gradient")):
        with planning_for("sm_90"), mock.patch.object(op, "plan", wraps=op.plan) as plan:
            ours(x, weight, None, stride, 1).sum().backward()
        found[kind].update(op.candidates(plan.call_args.args[0]).values())
    assert min(map(len, found.values())) >= 2
    for configs in itertools.zip_longest(*(sorted(each, key=repr) for each in found.values())):
        with tiles(*configs):
            assert_convolves(x, weight, stride=stride, padding=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_rounding_is_no_worse_than_torchs(dtype):
    x, weight = (
        in_format("nhwc", randn(2, 4, 16, 16, dtype=dtype, grad=True)),
        randn(4, 1, 3, 3, dtype=dtype, grad=True),
    )
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_convolves(x, weight, padding=1)
