"""A repeated call skips the checks, and must still notice everything that differs from the last one."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import triton_tiles as tt
from tests.support import assert_matches, quarters
from triton_tiles.ops import checks, matmul


@tt.epilogue
def shifted(acc, shift):
    return acc + shift


@pytest.mark.parametrize("grad", [False, True])
def test_a_repeated_call_uses_its_own_values_and_is_not_checked_again(grad):
    def check(shift):
        inputs = quarters(5, 8, grad=grad), quarters(4, 8, grad=grad), quarters(4, grad=grad)
        assert_matches(
            lambda *x: tt.linear(*x, epilogue=shifted, args=(shift,)), lambda *x: F.linear(*x) + shift, *inputs
        )

    check(1.0)
    with mock.patch.object(matmul, "lower_epilogue", side_effect=AssertionError):
        check(2.5)


def test_every_difference_is_noticed(device):
    x, w, v = quarters(8, 8), quarters(8, 8), quarters(8)
    expected = x @ w.t()
    assert torch.equal(tt.linear(x, w), expected)
    assert torch.equal(tt.matmul(x, w), x @ w)
    assert torch.equal(tt.linear(x.t(), w), x.t() @ w.t())
    assert torch.equal(tt.linear(torch._neg_view(x), w), -expected)
    assert torch.equal(tt.linear(torch.cat([v[:1], x.flatten()])[1:].view(8, 8), w), expected)
    assert torch.equal(tt.linear(x, w, v), expected + v)
    assert torch.equal(tt.linear(x, w, scale_b=v), expected * v)
    assert torch.equal(tt.linear(x, w, epilogue=shifted, args=(1,)), expected + 1)
    assert torch.equal(tt.linear(x, w, epilogue=shifted, args=(1.5,)), expected + 1.5)
    assert tt.linear(x, w, out_dtype=torch.float16).dtype == torch.float16
    with torch.autocast(device, torch.bfloat16):
        assert tt.linear(x, w).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="args cannot be used"):
        tt.linear(x, w, args=(None,))
    with pytest.raises(ValueError, match="pair"):
        tt.linear(x, (w,))
    w.requires_grad_()
    with torch.no_grad():
        assert not tt.linear(x, w).requires_grad
    assert tt.linear(x, w).requires_grad


def shortcut_only():
    return mock.patch.object(checks, "check_tensor", side_effect=AssertionError)


CALLS = {
    "linear": (tt.linear, F.linear, [(2, 5, 8), (4, 8), (4,)]),
    "linear of a vector": (tt.linear, F.linear, [(8,), (8, 8), (8,)]),
    "matrix by vector": (tt.matmul, torch.matmul, [(5, 8), (8,)]),
    "images": (
        lambda x, w, b: tt.depthwise_conv2d(x, w, b, [2, 1], 1),
        lambda x, w, b: F.conv2d(x, w, b, [2, 1], 1, groups=2),
        [(2, 2, 5, 4), (2, 1, 3, 3), (2,)],
    ),
    "one sequence": (
        lambda x, w, r: tt.depthwise_conv1d(x, w, epilogue=shifted, args=(r,)),
        lambda x, w, r: (y := F.conv1d(x, w, groups=2)) + r.to(y.dtype),
        [(2, 7), (2, 1, 3), (2, 5)],
    ),
    "copy": (lambda x, r: tt.copy(x.t(), epilogue=shifted, args=(r,)), lambda x, r: x.t() + r, [(3, 4), (3,)]),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_every_op_has_one(name, grad, autocast, device):
    ours, torchs, shapes = CALLS[name]
    for guard in (contextlib.nullcontext(), shortcut_only()):
        # Sums of such small integers are exact in fp16.
        inputs = [torch.randint(-2, 3, shape, device=device).float().requires_grad_(grad) for shape in shapes]
        with guard, torch.autocast(device, torch.float16, autocast):
            found, expected = ours(*inputs), torchs(*inputs)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        if grad:
            gradients = [torch.autograd.grad(result.sum(), inputs) for result in (found, expected)]
            torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_the_kind_of_autocast_and_the_geometry_are_noticed(device):
    x, w = quarters(1, 2, 5, 5), quarters(2, 1, 3, 3)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(device, dtype):
            assert tt.depthwise_conv2d(x, w).dtype == dtype
    for stride, padding, dilation in ((1, 0, 1), (2, 0, 1), (1, 2, 1), (1, 0, 2), (1, "same", 1)):
        expected = F.conv2d(x, w, None, stride, padding, dilation, groups=2)
        assert torch.equal(tt.depthwise_conv2d(x, w, None, stride, padding, dilation), expected)
    with pytest.raises(TypeError, match="stride must be an integer"):
        tt.depthwise_conv2d(x, w, None, 1.0)
    assert tt.copy(x).is_contiguous()
    assert tt.copy(x, memory_format=torch.channels_last).is_contiguous(memory_format=torch.channels_last)
