"""A converted patch embedding is a copy and a product, and behaves as torch's convolution."""

import copy

import pytest
import torch
from torch import nn

import triton_tiles as tt
from tests.nn.twins import assert_alike
from tests.support import DEVICE, kernels_of, randn, recording

LAST, FIRST = torch.channels_last, torch.contiguous_format


def twins(*arguments, memory_format=FIRST, **options):
    theirs = nn.Conv2d(*arguments, **options).to(DEVICE, memory_format=memory_format)
    return tt.nn.convert(copy.deepcopy(theirs)), theirs


@pytest.mark.parametrize(("of_images", "of_weight"), [(FIRST, FIRST), (LAST, LAST), (FIRST, LAST), (LAST, FIRST)])
def test_values_and_strides(of_images, of_weight):
    """The last row and the last two columns belong to no patch."""
    ours, theirs = twins(3, 10, (2, 4), stride=(2, 4), memory_format=of_weight)
    x = randn(2, 3, 7, 14).contiguous(memory_format=of_images).requires_grad_()
    assert_alike(ours, theirs, x)
    with recording() as plans:
        assert ours(x).stride() == theirs(x).stride()
    assert any(name.endswith("_gemm") for name in kernels_of(plans))


def test_one_channel_under_autocast():
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_alike(*twins(1, 8, 4, stride=4, bias=False), randn(2, 1, 8, 12))


def test_other_inputs_are_left_to_torch():
    ours, theirs = twins(1, 8, 4, stride=4)
    assert torch.equal(ours(image := randn(1, 8, 8)), theirs(image))
    for shape, message in [((2, 2, 8, 8), "to have 1 channels"), ((2, 1, 3, 8), "Kernel size can't be greater")]:
        with pytest.raises(RuntimeError, match=message):
            ours(randn(*shape))


def test_a_filter_that_was_replaced_keeps_the_layers_stride():
    ours, theirs = twins(3, 8, 4, stride=4)
    for layer in (ours, theirs):
        layer.weight = nn.Parameter(layer.weight.detach()[..., :2, :2])
    assert_alike(ours, theirs, randn(2, 3, 8, 8))


@pytest.mark.parametrize("change", [{"stride": 1}, {"padding": 1}, {"dilation": 2}, {"in_channels": 8}], ids=str)
def test_other_convolutions_are_not_converted(change):
    options = {"in_channels": 3, "out_channels": 8, "kernel_size": 2, "stride": 2}
    model = tt.nn.convert(nn.ModuleList([nn.Conv2d(**options), nn.Conv2d(**options | change)]))
    assert [type(layer) is nn.Conv2d for layer in model] == [False, True]
    assert type(tt.nn.revert(model)[0]) is nn.Conv2d


def test_under_a_compiler_and_torch_fx():
    (ours, theirs), x = twins(3, 8, 2, stride=2), randn(2, 3, 4, 6, grad=True)
    assert_alike(torch.compile(ours, fullgraph=True, backend="aot_eager"), theirs, x)
    assert_alike(torch.fx.symbolic_trace(nn.Sequential(ours)), theirs, x)
