"""The store stage of each kernel: arguments, reductions and derived gradients."""

import pytest
import torch
import torch.nn.functional as F

import triton_tiles as tt
from tests.ops.depthwise.helpers import FORMATS, in_format, operands, ours, reference, tiles
from tests.support import assert_accurate, assert_matches, quarters
from triton_tiles.plans.depthwise.banded import BandedConfig
from triton_tiles.plans.depthwise.tiled import TiledConfig


@tt.epilogue
def squeeze(acc, scale, shift, residual):
    y = F.silu(acc * scale + shift) + residual
    return y, y.mean((-2, -1), keepdim=True)


@tt.epilogue
def statistics(acc):
    return acc.sum((0, 2, 3)), (acc * acc).sum(), acc.amax((2, 3))


@tt.epilogue
def gated(acc, gate, scale):
    y = acc * gate * scale
    return y, y.sum(-1)


@pytest.mark.parametrize("name", FORMATS)
def test_batch_norm_activation_residual_and_spatial_mean(name):
    x, weight, bias = operands((2, 4, 6, 12), (3, 3), name)
    args = (
        quarters(4, 1, 1, grad=True),
        quarters(4, 1, 1, grad=True),
        in_format(name, quarters(2, 4, 6, 12, grad=True)),
    )
    with tiles():
        assert_matches(
            lambda x, weight, bias, *args: ours(x, weight, bias, padding=1, epilogue=squeeze, args=args),
            lambda x, weight, bias, *args: squeeze(reference(x, weight, bias, padding=1), *args),
            *(x, weight, bias, *args),
            roundings=8,
        )


@pytest.mark.parametrize(
    ("config", "name"),
    [(TiledConfig(3, 7, 2), "nhwc"), (TiledConfig(2, 4), "nchw"), (BandedConfig(64, warps=4), "nchw")],
)
def test_reductions_skip_what_overhangs(config, name):
    x, weight, bias = operands((3, 2, 5, 10), (2, 3), name, torch.float16, grad=False)
    with tiles(config):
        results = ours(x, weight, bias, epilogue=statistics)
    for found, exact in zip(results, statistics(reference(x.double(), weight.double(), bias.double())), strict=True):
        assert torch.equal(found, exact.float())


def test_gradients_of_reductions_alone():
    assert_matches(
        lambda *given: ours(*given, epilogue=statistics),
        lambda *given: statistics(reference(*given)),
        *operands((2, 2, 4, 5), (2, 2), dtype=torch.float64),
    )


@pytest.mark.parametrize("shape", [(2, 3, 9), (3, 9)], ids=["batched", "unbatched"])
def test_a_sequences_epilogue_sees_its_own_axes(shape):
    assert_matches(
        lambda x, weight, gate: ours(x, weight, padding=(1, 0), epilogue=gated, args=(gate, 0.5)),
        lambda x, weight, gate: gated(reference(x, weight, padding=((1, 0),)), gate, 0.5),
        *(quarters(*size, grad=True) for size in (shape, (3, 1, 2), (9,))),
    )


def test_out_dtype_keeps_the_accumulators_precision():
    x, weight, _ = operands((1, 2, 4, 8), (3, 3), dtype=torch.bfloat16, grad=False)
    x = x * 1.0078125
    assert_accurate(ours(x, weight, out_dtype=torch.float32), reference(x.double(), weight.double()))
