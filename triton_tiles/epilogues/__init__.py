"""Ready-made epilogues. The folders of this package turn any such function into Triton source.

`tracing` records a function as a program of `ir`, `autodiff` derives its backward pass, and `codegen` writes either as
source. Each imports only from those after it in this order: autodiff, tracing, codegen, ir.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .decorator import epilogue
from .ir.fp8 import E4M3_MAX, LEAST_SCALE

__all__ = [
    "block_fp8",
    "block_fp8_and_transpose",
    "geglu",
    "gelu",
    "gelu_tanh",
    "relu",
    "rotary",
    "rotary_interleaved",
    "silu",
    "swiglu",
]

_FP8_BLOCK = 128


@epilogue
def relu(acc: Tensor) -> Tensor:
    return F.relu(acc)


@epilogue
def gelu(acc: Tensor) -> Tensor:
    return F.gelu(acc)


@epilogue
def gelu_tanh(acc: Tensor) -> Tensor:
    return F.gelu(acc, approximate="tanh")


@epilogue
def silu(acc: Tensor) -> Tensor:
    return F.silu(acc)


@epilogue
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """For a pair of weights."""
    return F.silu(gate) * up


@epilogue
def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """For a pair of weights."""
    return F.gelu(gate) * up


@epilogue
def rotary(acc: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding that pairs the two halves of each head. `cos` and `sin` are (..., tokens, 1, head size)."""
    heads = acc.unflatten(-1, (-1, cos.shape[-1]))
    low, high = heads.chunk(2, -1)
    return (heads * cos + torch.cat([-high, low], -1) * sin).flatten(-2)


@epilogue
def rotary_interleaved(acc: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding that pairs neighbouring columns. `cos` and `sin` are (..., tokens, 1, head size)."""
    heads = acc.unflatten(-1, (-1, cos.shape[-1]))
    turned = torch.stack([-heads[..., 1::2], heads[..., ::2]], -1).flatten(-2)
    return (heads * cos + turned * sin).flatten(-2)


@epilogue
def block_fp8(acc: Tensor) -> tuple[Tensor, Tensor]:
    """The result in e4m3, and an fp32 scale for each 128 columns that multiplies it back. A zero block has scale 1."""
    columns = acc.shape[-1]
    blocks = F.pad(acc, (0, -columns % _FP8_BLOCK)).unflatten(-1, (-1, _FP8_BLOCK))
    largest = blocks.detach().abs().amax(-1, keepdim=True)
    scale = (largest / torch.finfo(torch.float8_e4m3fn).max).clamp(min=torch.finfo(torch.float32).tiny)
    scale = torch.where(largest == 0, 1, scale)
    return (blocks / scale).flatten(-2)[..., :columns].to(torch.float8_e4m3fn), scale.squeeze(-1).float()


@epilogue
def block_fp8_and_transpose(acc: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result in e4m3 with a scale for each 128 columns, and then its transpose with one for each 128 rows.

    Each scale is a power of two. Both are cast from the unrounded result, as the two products that read it need them.
    """
    columns = acc.shape[-1]
    data, scales = _in_e4m3(F.pad(acc, (0, -columns % _FP8_BLOCK)))
    return data[..., :columns], scales, *_in_e4m3(acc.mT)


def _in_e4m3(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.unflatten(-1, (-1, _FP8_BLOCK))
    largest = blocks.detach().abs().amax(-1, keepdim=True)
    scale = (largest / E4M3_MAX).clamp(min=LEAST_SCALE).log2().ceil().exp2()
    return (blocks * scale.reciprocal()).flatten(-2).to(torch.float8_e4m3fn), scale.squeeze(-1).float()
