"""Elementwise functions for epilogues, in fp32 and fp64. None makes a tensor, so Gluon kernels can call them.

An epilogue's instructions compete with the main loop for time, so the common activations have short fp32 forms.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..runtime.frontend import compiling_for_nvidia, constant, has_fp8_conversions, has_layout

_LOG2_E = tl.constexpr(1.4426950408889634)
_SQRT_HALF = tl.constexpr(0.7071067811865476)
_NORMAL_DENSITY_AT_0 = tl.constexpr(0.3989422804014327)

# Minimax fits of q in log2(normal_cdf(-t)) = -1 + t * q(t), highest power first, weighted for the error of GELU:
# 1.5e-8 and 6.7e-7. Both fall monotonically, so t needs no clamp.
_TAIL = tl.constexpr(
    (-2.33492662e-6, 3.37375634e-5, -1.61292707e-4, -1.91706082e-4, 7.1268682e-3, -0.052533615, -0.459198281,
     -1.15110604)
)  # fmt: skip
_COARSE_TAIL = tl.constexpr((-5.02870784e-4, 7.3006796e-3, -0.0523880647, -0.459368185, -1.15107016))


@triton.jit
def convert(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """torch's `x.to(dtype)`, except that fp8 saturates."""
    if x.dtype != dtype:
        if x.dtype.is_fp8() or x.dtype.is_bf16() or dtype.is_fp8() or dtype.is_bf16():
            x = x.to(tl.float32)
        if dtype.is_fp8() and not compiling_for_nvidia():  # NVIDIA's conversion saturates by itself
            largest: tl.constexpr = 57344.0 if dtype.is_fp8e5() else 448.0
            x = minimum(maximum(x, constant(-largest, x.dtype)), constant(largest, x.dtype))
        x = x.to(dtype)
    return x


@triton.constexpr_function
def _four_to_fp8(dtype: tl.dtype) -> str:
    cvt = f"cvt.rn.satfinite.{'e5m2' if dtype.is_fp8e5() else 'e4m3'}x2.f32"
    return f"{{ .reg .b16 low, high; {cvt} low, $2, $1; {cvt} high, $4, $3; mov.b32 $0, {{low, high}}; }}"


@triton.jit
def convert_in_words(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`convert` to fp8, for a result that is used in several ways.

    Triton converts pairs, and joins them to words only for a store. The ptxas of CUDA 12.8 moves both conversions to
    that join, past any other use of a pair, which then reads a stale register. Here nothing comes between.
    """
    if has_fp8_conversions() and x.numel % 4 == 0:
        bits = tl.inline_asm_elementwise(_four_to_fp8(dtype), "=r,f,f,f,f", [x.to(tl.float32)], tl.int8, True, 4)
        return bits.to(dtype, bitcast=True)
    else:
        return convert(x, dtype)


@triton.jit
def convert_masked(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`convert` from fp32 to 16 bits, for the result of a `where` that may choose a constant.

    LLVM would convert first, one element at a time, and select afterwards. Where those elements are a wgmma's sums,
    ptxas then takes them to be read while it runs, and serialises every wgmma. LLVM cannot see through this move.
    """
    if has_layout(x):
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    return convert(x, dtype)


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Correctly rounded. Triton's fp32 `/` is not, and 6 / 3 must be 2 before a floor."""
    if x.dtype == tl.float32:
        x, y = tl.broadcast(x, y)
        return tl.div_rn(x, y)
    else:
        return x / y


@triton.jit
def next_power_of_2(x: tl.tensor) -> tl.tensor:
    """The least one that is no less than `x`, which is a positive and normal fp32 number, infinity or NaN."""
    power = ((x.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return maximum(power, x)  # NaN's bits would carry into the sign


@triton.jit
def approximate_reciprocal(x: tl.tensor) -> tl.tensor:
    """In one instruction, for fp32 between 2**-126 and 2**126. It may miss the last bit, but not of a power of two."""
    if compiling_for_nvidia():
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return 1 / x


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    if compiling_for_nvidia():
        return libdevice.rint(x)
    else:  # Triton 3.6 has no rint for AMD. Adding a number whose last bit is worth 1 rounds the fraction away.
        shift = constant(2.0**x.dtype.fp_mantissa_width, x.dtype)
        return tl.where(tl.abs(x) < shift, (tl.abs(x) + shift - shift) * tl.where(x < 0, -1, 1), x)


@triton.jit
def flushed_exp2(x: tl.tensor) -> tl.tensor:
    if compiling_for_nvidia():  # flushing results under 2**-126 to zero saves three instructions
        return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return tl.exp2(x)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return flushed_exp2(x * _LOG2_E) if x.dtype == tl.float32 else tl.exp(x)


@triton.jit
def exponential(x: tl.tensor, coarse: tl.constexpr = False) -> tl.tensor:
    """As accurate as torch's. `exp` loses up to 6 bits of fp32, which a result that is rounded to 16 bits hides."""
    return exp(x) if coarse else libdevice.exp(x)


@triton.jit
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """With the divisor's sign."""
    rest = libdevice.fmod(x, y)
    return tl.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@triton.jit
def logaddexp(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    distance = tl.where(x == y, 0, tl.abs(x - y))  # also between equal infinities
    return maximum(x, y) + libdevice.log1p(libdevice.exp(-distance))


@triton.jit
def logaddexp2(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    distance = tl.where(x == y, 0, tl.abs(x - y))
    return maximum(x, y) + libdevice.log1p(libdevice.exp2(-distance)) * constant(_LOG2_E, x.dtype)


@triton.jit
def integer_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """By squaring. As in torch it wraps, and a negative exponent gives 0 unless the base is 1 or -1."""
    one = constant(1, base.dtype)
    power = tl.where((exponent < 0) & (tl.abs(base) != one), one - one, one)
    bits: tl.constexpr = base.dtype.primitive_bitwidth
    for _ in tl.static_range(bits):
        power = tl.where((exponent & one) != 0, power * base, power)
        base, exponent = base * base, exponent >> one
    return power


@triton.jit
def shift_left(x: tl.tensor, places: tl.tensor) -> tl.tensor:
    """As in torch, a negative number of places, or too large a one, shifts every bit out."""
    last = constant(x.dtype.primitive_bitwidth - 1, x.dtype)
    return tl.where((places & last) == places, x << (places & last), constant(0, x.dtype))


@triton.jit
def shift_right(x: tl.tensor, places: tl.tensor) -> tl.tensor:
    last = constant(x.dtype.primitive_bitwidth - 1, x.dtype)
    return tl.where((places & last) == places, x >> (places & last), x >> last >> constant(1, x.dtype))


@triton.jit
def copysign(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    negative = y.to(tl.int32 if y.dtype == tl.float32 else tl.int64, bitcast=True) < 0
    return tl.where(negative, tl.abs(x) * -1, tl.abs(x))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32 and compiling_for_nvidia():
        return approximate_reciprocal(1 + flushed_exp2(x * -_LOG2_E))
    else:
        return 1 / (1 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor, coarse: tl.constexpr = False) -> tl.tensor:
    """libdevice's branches for each element. `coarse` does not, and is good to 15 bits."""
    if coarse and x.dtype == tl.float32:
        return tl.where(tl.abs(x) < 0.008, x, 2 * sigmoid(2 * x) - 1)
    else:
        return libdevice.tanh(x)


@triton.jit
def coarse_silu(x: tl.tensor) -> tl.tensor:
    """One special function in place of the sigmoid's two. The error is up to 1e-5, which bf16 hides above x = -8."""
    if compiling_for_nvidia():
        half = 0.5 * x
        return half * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1) + half
    else:
        return x * sigmoid(x)


@triton.jit
def _normal_cdf(x: tl.tensor, coarse: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.float32:
        coefficients: tl.constexpr = _COARSE_TAIL if coarse else _TAIL
        t = tl.abs(x)
        exponent = t * coefficients[0]
        for power in tl.static_range(1, 5 if coarse else 8):
            exponent = (exponent + coefficients[power]) * t
        tail = flushed_exp2(exponent - 1)
        return tl.where(x < 0, tail, 1 - tail)
    else:
        return 0.5 * libdevice.erfc(x * -_SQRT_HALF)


@triton.jit
def gelu(x: tl.tensor, coarse: tl.constexpr = False) -> tl.tensor:
    """The erf form. `coarse` is three instructions shorter, and enough for a result that is rounded to 16 bits."""
    return x * _normal_cdf(x, coarse)


@triton.jit
def gelu_backward(gradient: tl.tensor, x: tl.tensor, coarse: tl.constexpr = False) -> tl.tensor:
    return gradient * (_normal_cdf(x, coarse) + x * _NORMAL_DENSITY_AT_0 * exp(-0.5 * x * x))


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores truncate fp32 to TF32, which doubles the error and biases it."""
    if compiling_for_nvidia():
        return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        return x
