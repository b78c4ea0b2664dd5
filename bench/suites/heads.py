"""A query or key projection with the rotary embedding, and with a norm over each head before it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import triton_tiles as tt
from bench.inductor import Compiled
from bench.operands import as_epilogue, label, normal, weight
from bench.race import Race, Yardstick
from bench.suite import Suite
from bench.timing import Inputs

SHAPES = [(8192, 4096, 4096), (8192, 1024, 4096), (16384, 2048, 2048)]
HEAD_SIZES = (64, 128)
SAMPLE_US = 30_000


def head_function(size: int, normalizes: bool) -> Callable[..., Tensor]:
    """Our epilogue, and what the peer applies to `F.linear`'s result."""

    def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        low, high = heads.chunk(2, -1)
        return (heads * cos + torch.cat([-high, low], -1) * sin).flatten(-2)

    def rotate(acc: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rotated(acc.unflatten(-1, (-1, size)), cos, sin)

    def norm_and_rotate(acc: Tensor, cos: Tensor, sin: Tensor, gain: Tensor) -> Tensor:
        heads = acc.unflatten(-1, (-1, size))
        return rotated(heads * torch.rsqrt(heads.square().mean(-1, keepdim=True) + 1e-6) * gain, cos, sin)

    return norm_and_rotate if normalizes else rotate


def rotary_tables(device: str, tokens: int, size: int) -> tuple[Tensor, Tensor]:
    frequencies = 10_000 ** -(torch.arange(0, size, 2, device=device) / size)
    angles = torch.arange(tokens, device=device)[:, None, None] * frequencies.repeat(2)
    return angles.cos().bfloat16(), angles.sin().bfloat16()


def race(shape: tuple[int, int, int], size: int, normalizes: bool, backward: bool) -> Race:
    m, n, k = shape
    function = head_function(size, normalizes)

    def inputs(device: str) -> Inputs:
        gain = [1 + 0.1 * normal(device, size)] if normalizes else []
        gradient = [normal(device, m, n)] if backward else []
        return normal(device, m, k), weight(device, n, k), *rotary_tables(device, m, size), *gain, *gradient

    def eager(x: Tensor, w: Tensor, *args: Tensor) -> Tensor:
        return function(F.linear(x, w), *args)

    def bare(x: Tensor, w: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        gradients = (tt.matmul(rest[-1], w), tt.matmul(rest[-1].t(), x)) if backward else ()
        return tt.linear(x, w), *gradients

    return Race(
        f"{label(*shape)} {'norm+rotary' if normalizes else 'rotary'} {size}",
        inputs=inputs,
        ours=lambda x, w, *args: tt.linear(x, w, epilogue=as_epilogue(function), args=args),
        reference=eager,
        peers={"torch.compile": Compiled(eager, mode="default")},
        beside={"bare GEMM": Yardstick(bare)},
        output_gradients=int(backward),
        constants=(2, 3),
        sample_us=SAMPLE_US,
    )


def races(backward: bool) -> list[Race]:
    return [race(shape, size, norm, backward) for shape in SHAPES for norm in (False, True) for size in HEAD_SIZES]


SUITES = [
    Suite(
        "heads",
        "A linear layer of M×N×K in bf16 with a rotary embedding, or an RMS norm over each head and then the rotation, "
        "in heads of 64 or 128. The peer is torch.compile in its default mode, and the bare GEMM is our own product.",
        races(backward=False),
        resident=True,
    ),
    Suite(
        "heads-training",
        "The heads cases forward and backward, with gradients for the input, the weight and the norm's gain. The bare "
        "GEMM is our own three products.",
        races(backward=True),
        resident=True,
    ),
]
