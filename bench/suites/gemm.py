"""Plain matrix multiply against cuBLAS."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

import triton_tiles as tt
from bench.operands import label, normal, weight
from bench.race import Race
from bench.suite import Suite
from bench.timing import Inputs

DENSE = [
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (8192, 14336, 4096),
    (8192, 4096, 14336),
    (16384, 3072, 768),
    (16384, 768, 3072),
    (32768, 1024, 256),
    (5120, 5120, 2560),
]
SKINNY = [
    *((m, n, 4096) for n in (4096, 14336) for m in (1, 16, 64, 256)),
    (1024, 1024, 1024),
    (512, 512, 65536),
    (256, 512, 512, 64),
]
RAGGED = [(4096, 50257, 768), (4096, 768, 50257), (4097, 4097, 4097), (9477, 1152, 588), (1000, 999, 1001)]
SHORT_SAMPLE_US = 25_000
TYPED = [(4096, 4096, 4096), (8192, 14336, 4096)]
TYPES = {"fp16": torch.float16, "tf32": torch.float32, "fp32": torch.float32, "fp64": torch.float64}


def forward(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Inputs:
    *batch, m, n, k = shape
    return normal(device, *batch, m, k, dtype=dtype), weight(device, *batch, n, k, dtype=dtype).mT


def dgrad(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Inputs:
    m, n, k = shape
    return normal(device, m, n, dtype=dtype), weight(device, n, k, dtype=dtype)


def wgrad(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Inputs:
    m, n, k = shape
    return normal(device, m, n, dtype=dtype).mT, normal(device, m, k, dtype=dtype)


LAYOUTS = (forward, dgrad, wgrad)


@contextmanager
def float32_precision(precision: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def product(shape: tuple[int, ...], variant: str = "", operands: Callable[..., Inputs] = forward) -> Race:
    return Race(
        f"{label(*shape)} {variant}".strip(),
        inputs=partial(operands, shape, TYPES.get(variant, torch.bfloat16)),
        ours=lambda a, b: tt.matmul(a, b),
        reference=torch.matmul,
        peers={"cuBLAS": torch.matmul},
        flops=2 * math.prod(shape),
        setting=partial(float32_precision, "high" if variant == "tf32" else "highest"),
    )


def short(shape: tuple[int, ...], variant: str = "", operands: Callable[..., Inputs] = forward) -> Race:
    """A product of a suite that has many, each of which takes microseconds."""
    return replace(product(shape, variant, operands), sample_us=SHORT_SAMPLE_US)


def fp8_product(shape: tuple[int, ...], fast: bool) -> Race:
    def inputs(device: str) -> Inputs:
        m, n, k = shape
        x, w = (normal(device, rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
        return x, w.mT, torch.full((), 0.5, device=device), torch.full((), k**-0.5, device=device)

    def scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
        if a.dtype == torch.float64:  # the truth
            return a @ b * scale_a * scale_b
        return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.bfloat16, use_fast_accum=fast)

    return Race(
        f"{label(*shape)} fp8" + " fast_accum" * fast,
        inputs=inputs,
        ours=lambda a, b, scale_a, scale_b: tt.matmul(a, b, scale_a=scale_a, scale_b=scale_b, fast_accum=fast),
        reference=scaled_mm,
        peers={"cuBLAS": scaled_mm},
        flops=2 * math.prod(shape),
    )


def int8_product(shape: tuple[int, ...]) -> Race:
    def inputs(device: str) -> Inputs:
        m, n, k = shape
        x, w = (torch.randint(-128, 128, (rows, k), dtype=torch.int8, device=device) for rows in (m, n))
        return x, w.mT

    return Race(
        f"{label(*shape)} int8",
        inputs=inputs,
        ours=lambda a, b: tt.matmul(a, b),
        reference=torch._int_mm,
        peers={"cuBLAS": torch._int_mm},
        exact=True,
        flops=2 * math.prod(shape),
    )


def typed(shape: tuple[int, ...]) -> list[Race]:
    return [
        *(product(shape, name) for name in TYPES),
        fp8_product(shape, False),
        fp8_product(shape, True),
        int8_product(shape),
    ]


def unseen_shapes(count: int = 20) -> list[tuple[int, ...]]:
    """Multiples of 8, even in the logarithm, of 1 to 200 GFLOP. The rules were fitted to other shapes."""
    draw = random.Random(2026)
    shapes: list[tuple[int, ...]] = []
    while len(shapes) < count:
        shape = tuple(8 * round(2 ** draw.uniform(least, 14) / 8) for least in (5, 8, 7))
        if 1e9 < 2 * math.prod(shape) < 2e11:
            shapes.append(shape)
    return shapes


def mid_sized_shapes(count: int = 60, seed: int = 2028) -> list[tuple[int, ...]]:
    """Draw a linear layer's (tokens, N, K), even in the logarithm, of 1 to 200 GFLOP.

    N and K are within a factor of 8 of each other, and multiples of 128 and of 8 in turn. Tokens are any number, since
    no layout has them along a row. The default seed's shapes judge the rules: fit to another's.
    """
    draw = random.Random(seed)

    def size(least: int, most: int, step: int) -> int:
        return step * round(least * (most / least) ** draw.random() / step)

    shapes: list[tuple[int, ...]] = []
    while len(shapes) < count:
        step = 8 if len(shapes) % 2 else 128
        m, n, k = size(50, 5000, 1), size(512, 16384, step), size(512, 16384, step)
        if 1e9 < 2 * m * n * k < 2e11 and max(n, k) <= 8 * min(n, k):
            shapes.append((m, n, k))
    return shapes


SUITES = [
    Suite(
        "dense",
        "The three products of a linear layer of M×N×K in bf16: forward is `x @ W.T`, dgrad `dy @ W`, wgrad "
        "`dy.T @ x`.",
        [product(shape, operands.__name__, operands) for shape in DENSE for operands in LAYOUTS],
    ),
    Suite(
        "mid-sized",
        "Sixty random linear layers of M×N×K in bf16 with 50 to 5,000 tokens, twenty in each of the dense suite's "
        "layouts. N and K are multiples of 8, and in every other case of 128.",
        [short(shape, operands.__name__, operands) for shape, operands in zip(mid_sized_shapes(), cycle(LAYOUTS))],
    ),
    Suite(
        "skinny",
        "`x @ W.T` in bf16 with few rows, few tiles or a short K. Sizes are M×N×K, after the batch if there is one.",
        [short(shape) for shape in SKINNY],
    ),
    Suite("ragged", "`x @ W.T` in bf16 at M×N×K with unaligned rows.", [product(shape) for shape in RAGGED]),
    Suite("types", "`x @ W.T` at M×N×K in other types.", [case for shape in TYPED for case in typed(shape)]),
    Suite("random", "`x @ W.T` in bf16 at twenty random M×N×K.", [product(shape) for shape in unseen_shapes()]),
]
