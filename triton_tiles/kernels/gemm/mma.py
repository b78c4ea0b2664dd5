"""The portable kernel's MMA parts. Each adds `a @ b` to an accumulator, for each of `bs`."""

import triton
import triton.language as tl

from ...language import math


@triton.jit
def plain_mma(a: tl.tensor, bs: tl.tuple, accumulators: tl.tuple, precision: tl.constexpr) -> tl.tuple:
    sums: tl.tuple = ()
    for index in tl.static_range(len(bs)):
        sums += (tl.dot(a, bs[index], accumulators[index], precision, out_dtype=accumulators[index].dtype),)
    return sums


@triton.jit
def tf32_mma(a: tl.tensor, bs: tl.tuple, accumulators: tl.tuple, precision: tl.constexpr) -> tl.tuple:
    """Rounds fp32 operands to TF32, which the tensor cores would truncate."""
    return plain_mma(math.round_to_tf32(a), [math.round_to_tf32(b) for b in bs], accumulators, precision)


@triton.jit
def widened_mma(a: tl.tensor, bs: tl.tuple, accumulators: tl.tuple, precision: tl.constexpr) -> tl.tuple:
    """Widens the operands, which is exact: fp32 to fp64, and fp8 to fp16, whose products every GPU adds in fp32."""
    wide: tl.constexpr = tl.float16 if a.dtype.is_fp8() else accumulators[0].dtype
    return plain_mma(a.to(wide), [b.to(wide) for b in bs], accumulators, precision)


@triton.jit
def emulated_int8_mma(a: tl.tensor, bs: tl.tuple, accumulators: tl.tuple, precision: tl.constexpr) -> tl.tuple:
    """Multiplies int8 in fp32, where Triton has no int8 product. A step's sums are under 2**24, and so exact."""
    tl.static_assert(a.shape[1] <= 1024)
    sums: tl.tuple = ()
    for index in tl.static_range(len(bs)):
        step = tl.dot(a.to(tl.float32), bs[index].to(tl.float32), input_precision=precision)
        sums += (accumulators[index] + step.to(tl.int32),)
    return sums
