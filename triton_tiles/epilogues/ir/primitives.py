"""The closed vocabulary of epilogue programs: each word's meaning in torch, and its Triton source.

Stored programs use these names and these types, so entries may be added but never changed or removed.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

WIDE_FLOATS = frozenset({torch.float32, torch.float64})
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# Only casts produce these: arithmetic on them is done in fp32 and rounded, as torch does it.
NARROW_FLOATS = frozenset({torch.float16, torch.bfloat16, *FP8_TYPES})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
NUMBERS = WIDE_FLOATS | INTEGERS
BITS = INTEGERS | {torch.bool}
DTYPES = NUMBERS | NARROW_FLOATS | {torch.bool}

REDUCTIONS = ("sum", "mean", "amax", "amin", "logsumexp")


class Primitive(NamedTuple):
    """All operands have one type out of `domain`, as has the result, unless the primitive `compares`."""

    meaning: Callable[..., torch.Tensor]
    source: str
    domain: frozenset[torch.dtype] = WIDE_FLOATS
    compares: bool = False

    @property
    def arity(self) -> int:
        return self.source.count("{}")


def _calls(module: str, names: str, operands: str = "{}") -> dict[str, Primitive]:
    return {name: Primitive(getattr(torch, name), f"{module}.{name}({operands})") for name in names.split()}


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# Besides these, a program has "const", "cast" and "where", whose operands differ in type.
PRIMITIVES = {
    "add": Primitive(torch.add, "{} + {}", NUMBERS),
    "sub": Primitive(torch.sub, "{} - {}", NUMBERS),
    "mul": Primitive(torch.mul, "{} * {}", NUMBERS),
    "div": Primitive(torch.div, "math.divide({}, {})"),
    "approximate_reciprocal": Primitive(
        torch.reciprocal, "math.approximate_reciprocal({})", frozenset({torch.float32})
    ),
    "flushed_exp2": Primitive(torch.exp2, "math.flushed_exp2({})", frozenset({torch.float32})),
    "quotient": Primitive(lambda x, y: torch.div(x, y, rounding_mode="trunc"), "{} // {}", INTEGERS),
    "integer_power": Primitive(torch.pow, "math.integer_power({}, {})", INTEGERS),
    "abs": Primitive(torch.abs, "tl.abs({})", NUMBERS),
    "maximum": Primitive(torch.maximum, "math.maximum({}, {})", NUMBERS),
    "minimum": Primitive(torch.minimum, "math.minimum({}, {})", NUMBERS),
    "round": Primitive(torch.round, "math.round_to_even({})"),
    "gelu": Primitive(F.gelu, "math.gelu({}, COARSE)"),
    "gelu_backward": Primitive(torch.ops.aten.gelu_backward, "math.gelu_backward({}, {}, COARSE)"),
    "detach": Primitive(torch.Tensor.detach, "{}"),
    "bitwise_and": Primitive(torch.bitwise_and, "{} & {}", BITS),
    "bitwise_or": Primitive(torch.bitwise_or, "{} | {}", BITS),
    "bitwise_xor": Primitive(torch.bitwise_xor, "{} ^ {}", BITS),
    "bitwise_left_shift": Primitive(torch.bitwise_left_shift, "math.shift_left({}, {})", INTEGERS),
    "bitwise_right_shift": Primitive(torch.bitwise_right_shift, "math.shift_right({}, {})", INTEGERS),
    "exp": Primitive(torch.exp, "math.exponential({}, COARSE)"),
    "tanh": Primitive(torch.tanh, "math.tanh({}, COARSE)"),
    **_calls("math", "sqrt sigmoid"),
    **_calls("tl", "log rsqrt floor ceil"),
    **_calls("libdevice", "expm1 log1p erf erfc trunc sin cos tan asin acos atan sinh cosh asinh acosh atanh"),
    **_calls("libdevice", "exp2 log2 log10"),
    **_calls("libdevice", "pow atan2 fmod hypot", "{}, {}"),
    **_calls("math", "logaddexp logaddexp2 copysign remainder", "{}, {}"),
    **{
        name: Primitive(getattr(torch, name), f"{{}} {symbol} {{}}", NUMBERS, compares=True)
        for name, symbol in _COMPARISONS.items()
    },
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in NARROW_FLOATS else dtype
