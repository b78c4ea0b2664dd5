"""Each depthwise kernel once, on ragged shapes. For compute-sanitizer, give every tensor an allocation of its own:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 python -m pytest <this file>
"""

import math

import pytest
import torch

from tests.ops.depthwise.helpers import operands, ours, reference, tiles
from tests.support import DEVICE


@pytest.mark.parametrize(
    ("shape", "taps", "name", "stride", "kernels"),
    [
        ((3, 12, 7, 9), (3, 3), "nhwc", 1, {"tiled_convolution", "tiled_weight_gradient"}),
        ((3, 5, 11, 12), (2, 3), "nchw", (5, 1), {"tiled_convolution", "direct_convolution", "tiled_weight_gradient"}),
        ((5, 1, 17, 40), (3, 11), "nchw", 1, {"shift_filters", "banded_convolution", "banded_weight_gradient"}),
    ],
    ids=["channels last", "long stride", "tensor cores"],
)
def test_each_kernel(shape, taps, name, stride, kernels):
    def passes(function, x, weight):
        y = function(x.requires_grad_(), weight.requires_grad_(), None, stride, tuple(size // 2 for size in taps))
        return y, *torch.autograd.grad(y, (x, weight), torch.ones_like(y))

    x, weight, _ = operands(shape, taps, name, torch.bfloat16, grad=False, device="cpu")
    x[-1, -1, -1, -1] = math.nan  # for the tensor cores' second way through a tile
    exact = passes(reference, x.double(), weight.double())
    with tiles() as launched:
        found = passes(ours, x.to(DEVICE), weight.to(DEVICE))
    assert kernels <= launched
    for result, expected in zip(found, exact, strict=True):
        torch.testing.assert_close(result.cpu(), expected.bfloat16(), rtol=0, atol=0, equal_nan=True)
