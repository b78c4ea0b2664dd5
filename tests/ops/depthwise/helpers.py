"""The reference, inputs in either format, and ways to make a call use a chosen kernel."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F

import triton_tiles as tt
from tests.support import assert_matches, configured, kernels_of, quarters, recording
from triton_tiles.plans import depthwise
from triton_tiles.plans.depthwise import rules
from triton_tiles.runtime.device import TARGETS

FORMATS = ["nchw", "nhwc"]


def in_format(name, tensor):
    """The same values, as a new leaf."""
    values = tensor.detach()
    values = values.contiguous() if name == "nchw" else values.movedim(1, -1).contiguous().movedim(-1, 1)
    return values.requires_grad_(tensor.requires_grad)


def operands(shape, taps, name="nchw", dtype=torch.float32, multiplier=1, grad=True, **where):
    filters = shape[1] * multiplier
    x, weight, bias = (
        quarters(*size, dtype=dtype, grad=grad, **where) for size in (shape, (filters, 1, *taps), (filters,))
    )
    return in_format(name, x), weight, bias


def reference(x, weight, bias=None, stride=1, padding=0, dilation=1):
    axes = weight.ndim - 2
    if isinstance(padding, tuple) and isinstance(padding[0], tuple):
        x, padding = F.pad(x, [side for sides in reversed(padding) for side in sides]), 0
    return (F.conv2d if axes == 2 else F.conv1d)(x, weight, bias, stride, padding, dilation, x.shape[-axes - 1])


def ours(x, weight, *others, **options):
    return (tt.depthwise_conv2d if weight.ndim == 4 else tt.depthwise_conv1d)(x, weight, *others, **options)


def assert_convolves(*tensors, **geometry):
    assert_matches(lambda *given: ours(*given, **geometry), lambda *given: reference(*given, **geometry), *tensors)


@contextlib.contextmanager
def tiles(convolution=None, gradient=None):
    """Use these configurations, or else an H100's, also in the interpreter. Every buffer starts full of NaN.

    Yields a set that then holds the names of the kernels launched.
    """
    card, launched = TARGETS["sm_90"], set()
    with (
        mock.patch.object(
            depthwise, "choose_convolution", lambda _, p: convolution or rules.choose_convolution(card, p)
        ),
        mock.patch.object(depthwise, "choose_gradient", lambda _, p: gradient or rules.choose_gradient(card, p)),
        configured(None),
        recording() as plans,
    ):
        yield launched
    launched.update(kernels_of(plans))
