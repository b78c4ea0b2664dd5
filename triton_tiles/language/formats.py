"""Decodes the number formats of quantised weights to fp32. It uses only bit operations, so any card can run it."""

import triton
import triton.language as tl

FP8, INT4, MXFP4 = map(tl.constexpr, range(3))  # exported models store these numbers


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def decode(codes: tl.tensor, format: tl.constexpr) -> tl.tensor:
    """From int32s that each hold one element. A float's bits move to fp32's places; a product mends the exponent."""
    if format == INT4:
        return (codes - 8).to(tl.float32)
    elif format == MXFP4:
        return _as_float((codes & 8) << 28 | (codes & 7) << 22) * 2.0**126
    else:
        values = _as_float((codes & 128) << 24 | (codes & 127) << 20) * 2.0**120
        return tl.where(codes & 127 == 127, float("nan"), values)


@triton.jit
def decode_scales(scales: tl.tensor) -> tl.tensor:
    """A byte is an exponent with a bias of 127, and 255 is NaN."""
    if scales.dtype == tl.uint8:
        exponents = scales.to(tl.int32)
        return _as_float(exponents << 23 | tl.where((exponents == 0) | (exponents == 255), 1 << 22, 0))
    else:
        return scales.to(tl.float32)
