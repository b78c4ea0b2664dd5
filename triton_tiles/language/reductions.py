"""The reductions of the store stage: "sum", "amax", "amin" and "logsumexp", with torch's treatment of NaN and Inf.

Each of them, applied to its own partial results, gives the whole result. That is how tiles are combined.
"""

import triton
import triton.language as tl

from ..runtime.frontend import compiling_for_nvidia, constant
from . import math

_LN_2 = tl.constexpr(0.6931471805599453)


@triton.constexpr_function
def checked(reduction: str) -> str:
    if reduction not in ("sum", "amax", "amin", "logsumexp"):
        raise ValueError(f'reduction must be "sum", "amax", "amin" or "logsumexp", not {reduction!r}')
    return reduction


@triton.constexpr_function
def _identity(reduction: str, dtype: tl.dtype) -> float:
    if checked(reduction) == "sum":
        return 0
    if dtype.is_floating():
        return float("inf") if reduction == "amin" else float("-inf")
    return dtype.get_int_max_value() if reduction == "amin" else dtype.get_int_min_value()


@triton.jit
def identity(reduction: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return constant(_identity(reduction, dtype), dtype)


@triton.jit
def _extreme(values: tl.tensor, axis: tl.constexpr, largest: tl.constexpr) -> tl.tensor:
    if compiling_for_nvidia():
        return tl.reduce(values, axis, math.maximum if largest else math.minimum, keep_dims=True)
    else:
        # tl.max skips NaN, and the interpreter runs a custom reduction one element at a time.
        extreme = tl.max(values, axis, keep_dims=True) if largest else tl.min(values, axis, keep_dims=True)
        return extreme + tl.sum(tl.where(values != values, values, 0), axis, keep_dims=True)


@triton.jit
def _log(total: tl.tensor) -> tl.tensor:
    """Of a sum whose largest term is 1. There the hardware's logarithm is as good, and twenty times shorter."""
    if total.dtype == tl.float32 and compiling_for_nvidia():
        return _LN_2 * tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    else:
        return tl.log(total)


@triton.jit
def _as_shift(peak: tl.tensor) -> tl.tensor:
    """What to subtract before `exp`. An infinite peak would make NaN of itself."""
    return tl.where(tl.abs(peak) == float("inf"), 0, peak)


@triton.jit
def reduce_axis(values: tl.tensor, axis: tl.constexpr, reduction: tl.constexpr) -> tl.tensor:
    """Reduce one axis to size 1."""
    if checked(reduction) == "sum":
        return tl.sum(values, axis, keep_dims=True)
    elif reduction == "logsumexp":
        shift = _as_shift(tl.max(values, axis, keep_dims=True))
        return shift + _log(tl.sum(math.exp(values - shift), axis, keep_dims=True))
    else:
        return _extreme(values, axis, reduction == "amax")


@triton.jit
def combine(x: tl.tensor, y: tl.tensor, reduction: tl.constexpr) -> tl.tensor:
    """Two partial results as one."""
    if reduction == "sum":
        return x + y
    elif reduction == "logsumexp":
        shift = _as_shift(tl.maximum(x, y))
        return shift + _log(math.exp(x - shift) + math.exp(y - shift))
    else:
        return math.maximum(x, y) if reduction == "amax" else math.minimum(x, y)
