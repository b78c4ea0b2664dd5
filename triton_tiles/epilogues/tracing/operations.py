"""The ATen operations that an epilogue may use. The recorder refuses all others, and the tests sweep these.

An operation that torch itself composes of others, such as `square` or `softsign`, needs no entry. Nor does an in-place
form.
"""

from ..ir.primitives import PRIMITIVES, REDUCTIONS
from .decompositions import DECOMPOSITIONS

# torch's decompositions of these are right in value, and also when they are differentiated.
DECOMPOSED_BY_TORCH = frozenset(
    {
        *("addcdiv", "addcmul", "deg2rad", "heaviside", "isneginf", "isposinf", "lerp"),
        *("nan_to_num", "rad2deg"),
        # What `torch.autograd.grad` runs inside an epilogue.
        *("hardsigmoid_backward", "hardtanh_backward", "leaky_relu_backward", "logit_backward", "mish_backward"),
        *("native_dropout_backward", "silu_backward", "threshold_backward"),
    }
)
# Primitives that only a program names.
_NOT_IN_ATEN = {"approximate_reciprocal", "flushed_exp2", "quotient", "integer_power", "detach"}

ELEMENTWISE = frozenset({*(PRIMITIVES.keys() - _NOT_IN_ATEN), "where", *DECOMPOSITIONS, *DECOMPOSED_BY_TORCH})
COPIES = frozenset({"clone", "_to_copy", "convert_element_type"})
# Allowed where they change nothing but what broadcasting would.
VIEWS = frozenset({"alias", "detach", "expand", "view", "_unsafe_view", "unsqueeze", "view_of"})
# Each with its value, or None where that is the last argument.
CONSTANTS = {
    "scalar_tensor": None,
    **{
        name: value
        for stem, value in {"zeros": 0, "ones": 1, "empty": 0, "full": None}.items()
        for name in (stem, f"new_{stem}", f"{stem}_like")
    },
}

OPERATIONS = frozenset({*ELEMENTWISE, *COPIES, *VIEWS, *CONSTANTS, *REDUCTIONS, "max", "min"})
