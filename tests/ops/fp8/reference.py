"""The three products of a layer in fp8, in plain torch: each operand is rounded, and then multiplied in fp64."""

import torch
import torch.nn.functional as F

BLOCK = 128


def rounded(x, block_rows=1):
    """Through e4m3, in blocks along the last axis whose scales are the least powers of two that hold them."""
    rows, columns = x.shape
    blocks = F.pad(x.double(), (0, -columns % BLOCK, 0, -rows % block_rows))
    blocks = blocks.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, block_rows))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().clamp(min=-60).exp2()
    blocks = (blocks / scales).float().to(torch.float8_e4m3fn).double() * scales
    return blocks.flatten(2).flatten(0, 1)[:rows, :columns]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, is_rounded):
        ctx.save_for_backward(x, weight.double() if is_rounded else rounded(weight, BLOCK))
        return (rounded(x) @ ctx.to_save[1].T).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return rounded(gradient) @ weight, rounded(gradient.T) @ rounded(x.T).T, None


def linear(x, weight, bias=None, is_rounded=False):
    """A weight that `is_rounded` is taken as it is."""
    result = _Linear.apply(x.flatten(0, -2), weight, is_rounded).view(*x.shape[:-1], weight.shape[0])
    return result if bias is None else result + bias


def gated(down, activation, gate, up):
    """`down(activation(gate, up))`. Its backward pass has only `gate` and `up` in fp8, and makes the rest again."""
    saved = [x + (rounded(x.flatten(0, -2)).view_as(x).to(x.dtype) - x).detach() for x in (gate, up)]
    restated = down(activation(*saved))
    return restated + (down(activation(gate, up)) - restated).detach()


def with_saved_slope(activation, x):
    """`activation(x)`, whose backward pass has its slope in fp8."""
    result = activation(leaf := x.detach().requires_grad_())
    (slope,) = torch.autograd.grad(result.sum(), leaf)
    return result.detach() + (x - x.detach()) * rounded(slope.flatten(0, -2)).view_as(x).to(x.dtype)


def grouped_mm(a, b, offs, bias=None):
    """Each group is a layer of its own, so its blocks of tokens start at its first row."""
    ends = offs.tolist()
    parts = [
        linear(a[start:end], b[group].T, None if bias is None else bias[group]) if end > start else b[group, :0]
        for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
    ]
    return F.pad(torch.cat(parts), (0, 0, 0, a.shape[0] - ends[-1]))
