"""Dequantises stored words into pairs of 16-bit elements, in few instructions: they bound a product with few tokens.

A word holds eight elements. It lies along the second of three axes, and the third is a quad of lanes, each of which
takes its own pair. Where it rounds as `Quantized.dequantize` does, the arithmetic is in 16 bits, on both at once.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...language import math
from ...language.formats import FP8, INT4, MXFP4, decode, decode_scales


@gluon.constexpr_function
def _several(dtype: gl.dtype, count: int) -> tuple:
    """Triton 3.6 cannot take a tuple of types that a kernel has made."""
    return (dtype,) * count


@gluon.jit
def _packed(low: gl.tensor, high: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Two numbers of a 16-bit type in one register."""
    halves = [gl.to_tensor(x).to(dtype).to(gl.uint16, bitcast=True).to(gl.int32) for x in (low, high)]
    return halves[0] | halves[1] << 16


@gluon.jit
def _in_a_register(bits: gl.tensor) -> gl.tensor:
    """Times a 1 that ptxas takes to differ between lanes. It would load a constant again for each use."""
    text: gl.constexpr = "mov.u32 $0, %lanemask_eq; popc.b32 $0, $0;"
    return bits * gl.inline_asm_elementwise(text, "=r", (), gl.int32, True, 1)


@gluon.jit
def _twice(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """As `_packed` of a float and itself, in one instruction where that is no constant."""
    if len(x.shape) == 0:
        return _in_a_register(_packed(x, x, dtype))
    else:
        text: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $1;" if dtype.is_bf16() else "cvt.rn.f16x2.f32 $0, $1, $1;"
        return gl.inline_asm_elementwise(text, "=r,f", (x,), gl.int32, True, 1)


@gluon.constexpr_function
def _int4_text(dtype: gl.dtype) -> str:
    kind = "bf16x2" if dtype.is_bf16() else "f16x2"
    return f"""{{
        .reg .b32 pair;
        prmt.b32 pair, $2, 0, $3; lop3.b32 pair, pair, 0x00F0000F, $4, 0xEA; // a nibble in each half, under an exponent
        fma.rn.{kind} pair, pair, $5, $6; mul.rn.{kind} pair, pair, $7; mov.b32 {{$0, $1}}, pair;
    }}"""


@gluon.jit
def _int4_pairs(words: gl.tensor, lane: gl.tensor, scales: gl.tensor, zero_points: gl.tensor) -> gl.tuple:
    """Each nibble is read as a float where it lies in its byte, and one exact multiply-add makes it the code's value.

    bf16's mantissa ends below the high nibble's top bit, so there the float is linear only as a subnormal. The largest
    factor brings that to a quarter of the value, and the scale makes up for the rest.
    """
    dtype: gl.constexpr = scales.dtype
    zero = zero_points.to(gl.float32) + 8
    if dtype.is_bf16():
        exponents, factors = _packed(128.0, 0.0, dtype), _packed(1.0, 2.0**127, dtype)
        offsets, scales = _packed(-128 - zero, -zero / 4, dtype), _packed(scales, scales * 4, dtype)
    else:
        exponents, factors = _packed(1024.0, 1024.0, dtype), _packed(1.0, 1 / 16, dtype)
        offsets, scales = _packed(-1024 - zero, -64 - zero, dtype), _packed(scales, scales, dtype)
    operands = (words, lane * 0x0101 + 0x4040, exponents, _in_a_register(factors), offsets, scales)
    return gl.inline_asm_elementwise(_int4_text(dtype), "=h,=h,r,r,r,r,r,r", operands, _several(dtype, 2), True, 1)


@gluon.constexpr_function
def int4_gain(dtype: gl.dtype) -> float:
    """By how much `int4_codes` are too small: see `_int4_pairs`."""
    return 4.0 if dtype.is_bf16() else 1.0


@gluon.constexpr_function
def _int4_word_text(dtype: gl.dtype) -> str:
    kind = "bf16x2" if dtype.is_bf16() else "f16x2"
    pairs = [
        f"lop3.b32 pair, {word}, {mask}, ${first}, 0xEA; fma.rn.{kind} pair, pair, ${first + 1}, ${first + 2};"
        for word in ("$8", "upper")
        for mask, first in (("0x000F000F", 9), ("0x00F000F0", 12))
    ]
    moved = [f"{pair} mov.b32 {{${2 * index}, ${2 * index + 1}}}, pair;" for index, pair in enumerate(pairs)]
    return f"{{ .reg .b32 upper, pair; shr.u32 upper, $8, 8; {' '.join(moved)} }}"


@gluon.jit
def int4_codes(words: gl.tensor, zero_points: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """All eight codes of each word, less the zero point and unscaled, along three new axes: 0, 4, 1, 5, 2, 6, 3, 7."""
    zero = zero_points.to(gl.float32) + 8
    if dtype.is_bf16():  # an exponent, a factor and an offset, for a byte's low nibble and then for its high one
        numbers = (128.0, 1 / 4, -32 - zero / 4, 0.0, 2.0**127, -zero / 4)
    else:
        numbers = (1024.0, 1.0, -1024 - zero, 1024.0, 1 / 16, -64 - zero)
    operands = (words,) + [_twice(gl.to_tensor(x), dtype) for x in numbers]  # type: ignore[operator]
    constraints: gl.constexpr = "=h,=h,=h,=h,=h,=h,=h,=h,r,r,r,r,r,r,r"
    x = gl.inline_asm_elementwise(_int4_word_text(dtype), constraints, operands, _several(dtype, 8), True, 1)
    return _joined(x)


@gluon.jit
def _joined(x: gl.tuple) -> gl.tensor:
    """Eight tensors along three new axes, in their order."""
    return gl.join(gl.join(gl.join(x[0], x[4]), gl.join(x[2], x[6])), gl.join(gl.join(x[1], x[5]), gl.join(x[3], x[7])))


@gluon.constexpr_function
def _mxfp4_word_text() -> str:
    pairs = [
        f"and.b32 pair, {word}, {mask}; mul.lo.u32 pair, pair, {copies}; and.b32 pair, pair, 0x81C081C0;"
        " mul.rn.bf16x2 pair, pair, factor;"
        for word in ("$8", "upper")
        for mask, copies in (("0x000F000F", "0x1040"), ("0x00F000F0", "0x0104"))
    ]
    moved = [f"{pair} mov.b32 {{${2 * index}, ${2 * index + 1}}}, pair;" for index, pair in enumerate(pairs)]
    return f"{{ .reg .b32 upper, pair, factor; mov.b32 factor, {{$9, $9}}; shr.u32 upper, $8, 8; {' '.join(moved)} }}"


@gluon.jit
def mxfp4_values(words: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """In bf16, and in the order of `int4_codes`.

    An integer product copies a nibble to the sign's place and to the exponent's, which gives 2⁻¹²⁶ of its code.
    """
    constraints: gl.constexpr = "=h,=h,=h,=h,=h,=h,=h,=h,r,h"
    x = gl.inline_asm_elementwise(_mxfp4_word_text(), constraints, (words, factors), _several(gl.bfloat16, 8), True, 1)
    return _joined(x)


@gluon.constexpr_function
def _factor_and_gain() -> tuple:
    return gl.bfloat16, gl.float32


@gluon.jit
def mxfp4_factors(exponents: gl.tensor) -> gl.tuple:
    """A factor for `mxfp4_values` from each of (rows, blocks), and for each four blocks a gain for their sum.

    A factor is 2¹²⁶ times its scale, which bf16 holds only for scales up to 2. Above that, the largest of the four
    leaves its excess to the gain.
    """
    text: gl.constexpr = """{
        .reg .b32 low, high, largest, other; .reg .pred is_nan;
        prmt.b32 low, $6, 0, 0x4140; prmt.b32 high, $6, 0, 0x4342; // an exponent in each half
        max.u16x2 largest, low, high; mov.b32 other, 0x00800080; max.u16x2 largest, largest, other;
        prmt.b32 other, largest, 0, 0x1032; max.u16x2 largest, largest, other;
        mad.lo.s32 other, largest, -128, 0x7F007F00; mad.lo.s32 $0, low, 128, other; mad.lo.s32 $1, high, 128, other;
        mad.lo.s32 other, largest, 0x800000, -0x800000;
        setp.eq.u32 is_nan, largest, 0x00FF00FF; selp.b32 $2, 0x7FFFFFFF, other, is_nan;
        mov.b32 $3, $2; mov.b32 $4, $2; mov.b32 $5, $2;
    }"""
    factors, gains = gl.inline_asm_elementwise(text, "=r,=r,=r,=r,=r,=r,r", (exponents,), _factor_and_gain(), True, 4)
    return factors, gains.reshape(gains.shape[0], gains.shape[1] // 4, 2, 2).split()[0].split()[0]


@gluon.jit
def _mxfp4_pairs(words: gl.tensor, lane: gl.tensor, exponents: gl.tensor) -> gl.tuple:
    """A nibble's sign and its other three bits move to bf16's places, and a product mends the exponent."""
    text: gl.constexpr = """{
        .reg .b32 pair;
        prmt.b32 pair, $2, 0, $3; mul.lo.u32 pair, pair, 0x1001; and.b32 pair, pair, 0x000F000F; // one in each half
        mul.lo.u32 pair, pair, 0x1040; and.b32 pair, pair, 0x81C081C0;
        mul.rn.bf16x2 pair, pair, $4; mul.rn.bf16x2 pair, pair, $5; mov.b32 {$0, $1}, pair;
    }"""
    inf_to_nan: gl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $1;"
    scales = gl.maximum(exponents.to(gl.int32) * 0x00800080, 0x00400040)  # as `decode_scales`, in both halves
    scales = gl.inline_asm_elementwise(inf_to_nan, "=r,r,r", (scales, 0), gl.int32, True, 1)
    operands = (words, lane + 0x4440, _packed(2.0**126, 2.0**126, gl.bfloat16), scales)
    return gl.inline_asm_elementwise(text, "=h,=h,r,r,r,r", operands, _several(gl.bfloat16, 2), True, 1)


@gluon.jit
def dequantized_pairs(
    words: gl.tensor, scales: gl.tensor, zero_points: gl.tensor, format: gl.constexpr, dtype: gl.constexpr
) -> gl.tuple:
    """Each lane's two elements of each word."""
    lane = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, words.type.layout)))[None, :][:, None, :]
    if format == INT4 and scales.dtype == dtype:
        return _int4_pairs(words, lane, scales, zero_points)
    elif format == MXFP4 and scales.dtype == gl.uint8 and dtype == gl.bfloat16 and len(zero_points.shape) == 0:
        return _mxfp4_pairs(words, lane, scales)
    else:
        if format == FP8:
            text: gl.constexpr = "{ .reg .b32 pair; cvt.rn.f16x2.e4m3x2 pair, $2; mov.b32 {$0, $1}, pair; }"
            codes = (words >> 16 * lane).to(gl.int16)
            pair = gl.inline_asm_elementwise(text, "=h,=h,h", (codes,), _several(gl.float16, 2), True, 1)
        else:
            pair = (decode(words >> 8 * lane & 15, format), decode(words >> 8 * lane + 4 & 15, format))
        return [math.convert((x.to(gl.float32) - zero_points) * decode_scales(scales), dtype) for x in pair]
