"""`matmul` and `linear`: the checks of their arguments, and the way to the op."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...epilogues.decorator import Epilogue
from ..common import checks, shortcuts
from ..common.arguments import OPERAND_TYPES, Argument, Results, as_tensor, check_matching_dtype, lower_epilogue, unpack
from ..copy.packing import Packed
from .op import EIGHT_BIT_TYPES, are_both_fp8, product_shape
from .packed import packing_settings, stored
from .spec import Product, epilogue_input_type, linear_op, matmul_op, matmul_out_op

OneOrPair: TypeAlias = Tensor | Sequence[Tensor]
Scale: TypeAlias = Tensor | float


def matmul(
    a: Tensor | Packed,
    b: OneOrPair | Packed | Sequence[Packed],
    *,
    epilogue: Epilogue | None = None,
    args: Sequence[Argument] = (),
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    scale_a: Scale | None = None,
    scale_b: Scale | Sequence[Scale] | None = None,
    fast_accum: bool = False,
) -> Results:
    """`epilogue(torch.matmul(a, b) * scale_a * scale_b, *args)` in one kernel, with nothing rounded in between.

    `b` may be a pair, and the epilogue then gets two accumulators. Matrices from `pack` are read as they lie.
    `fast_accum` lets fp8 sums lose precision for speed. `out=` is not differentiable.
    """
    compiling, key, inputs = torch.compiler.is_compiling(), None, ()
    if not compiling and out is None and type(args) is tuple:
        values = (a, b, scale_a, scale_b, *args)
        key, inputs = shortcuts.signature(("matmul", bool(fast_accum)), values, epilogue, out_dtype)
        if shortcut := shortcuts.find(key):
            return shortcut.take(inputs)

    rights = _one_or_pair("b", b)
    product = Product(stored(a), [stored(right) for right in rights], [], None, [], out_dtype)
    packing = packing_settings(a, rights)
    _check_operands("a", product.a, "b", product.b, casts=out is None)
    shape = product_shape(a.shape, rights[0].shape)
    product = _completed(product._replace(packing=packing), shape, epilogue, args, scale_a, scale_b, fast_accum)
    if out is None:
        return unpack(matmul_op(*product)) if compiling else shortcuts.run(product.lowered(), key, inputs)
    checks.check_tensor("out", out)
    matmul_out_op(out, *product) if compiling else product.compute_into(out)
    return out


def linear(
    x: Tensor,
    weight: OneOrPair,
    bias: OneOrPair | None = None,
    *,
    epilogue: Epilogue | None = None,
    args: Sequence[Argument] = (),
    out_dtype: torch.dtype | None = None,
    scale_a: Scale | None = None,
    scale_b: Scale | Sequence[Scale] | None = None,
    fast_accum: bool = False,
) -> Results:
    """`epilogue(x @ weight.T * scale_a * scale_b + bias, *args)` in one kernel, with nothing rounded in between.

    `weight`, and then `bias` and `scale_b`, may be a pair, and the epilogue then gets two accumulators.
    `fast_accum` lets fp8 sums lose precision for speed.
    """
    compiling, key, inputs = torch.compiler.is_compiling(), None, ()
    if not compiling and type(args) is tuple:
        values = (x, weight, scale_a, scale_b, bias, *args)
        key, inputs = shortcuts.signature(("linear", bool(fast_accum)), values, epilogue, out_dtype)
        if shortcut := shortcuts.find(key):
            return shortcut.take(inputs)

    weights = _one_or_pair("weight", weight)
    _check_operands("x", x, "weight", weights)
    if weights[0].ndim not in (1, 2) or x.ndim == 0 or x.shape[-1] != weights[0].shape[-1]:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and weight {tuple(weights[0].shape)}; they must be (..., K) and (N, K)"
        )
    shape = (*x.shape[:-1], *weights[0].shape[:-1])
    biases = _one_for_each("bias", bias, len(weights))
    for tensor in biases:
        checks.check_argument("bias", tensor, shape, x.device)
        if x.dtype not in EIGHT_BIT_TYPES:
            check_matching_dtype("bias", tensor, "x", x)
        elif scale_a is None and scale_b is None:
            raise ValueError(f"a bias on {x.dtype} operands needs scale_a or scale_b, to put the product in its units")
    product = _completed(
        Product(x, weights, biases, None, [], out_dtype), shape, epilogue, args, scale_a, scale_b, fast_accum
    )
    if compiling:
        return unpack(linear_op(*product))
    return shortcuts.run(product.lowered(transposes=True), key, inputs, transposes=True)


def _one_or_pair(name: str, value: Any) -> list[Any]:
    if not isinstance(value, tuple | list):
        return [value]
    if len(value) != 2:
        raise ValueError(f"{name} must be a tensor or a pair of tensors, not a sequence of {len(value)}")
    return list(value)


def _one_for_each(name: str, value: Any, weights: int) -> list[Any]:
    values = [] if value is None else _one_or_pair(name, value)
    if values and len(values) != weights:
        raise ValueError(f"got {weights} weight(s) and {len(values)} of {name}; each weight needs its own")
    return values


def _check_operands(a_name: str, a: Tensor, b_name: str, bs: Sequence[Tensor], casts: bool = True) -> None:
    checks.check_tensor(a_name, a, OPERAND_TYPES + EIGHT_BIT_TYPES)
    for b in bs:
        checks.check_tensor(b_name, b, OPERAND_TYPES + EIGHT_BIT_TYPES)
        checks.check_device(b_name, b, a.device)
        check_matching_dtype(b_name, b, *((f"{b_name}[0]", bs[0]) if are_both_fp8(a, bs[0]) else (a_name, a)), casts)
    if bs[0].shape != bs[-1].shape:
        raise ValueError(f"the two tensors in {b_name} have shapes {tuple(bs[0].shape)} and {tuple(bs[-1].shape)}")
    if a.dtype in EIGHT_BIT_TYPES and torch.is_grad_enabled() and any(x.requires_grad for x in (a, *bs)):
        raise ValueError(f"{a_name} or {b_name} requires grad, but {a.dtype} operands have no gradient; detach them")


def _scale(name: str, value: Scale, shape: Sequence[int], device: torch.device, constant_axis: int | None) -> Tensor:
    """It may not vary along `constant_axis`: where M = N, a scale for the wrong side would otherwise pass."""
    scale = as_tensor(name, value)
    checks.check_argument(name, scale, shape, device)
    if constant_axis is not None and scale.ndim >= -constant_axis and scale.shape[constant_axis] != 1:
        expected = "(M, 1)" if name == "scale_a" else "(N,)"
        raise ValueError(f"{name} has shape {tuple(scale.shape)}; it must be () or {expected}")
    return scale


def _completed(
    product: Product,
    shape: Sequence[int],
    epilogue: Epilogue | None,
    args: Sequence[Argument],
    scale_a: Scale | None,
    scale_b: Scale | Sequence[Scale] | None,
    fast_accum: bool,
) -> Product:
    a, weights = product.a, len(product.b)
    if product.out_dtype is not None:
        checks.check_dtype("out_dtype", product.out_dtype)
    seen = epilogue_input_type(a.dtype, scaled=scale_a is not None or scale_b is not None)
    program, tensors = lower_epilogue(epilogue, args, shape, a.device, seen, weights)
    # A vector operand leaves the result without its axis.
    column_axis = -1 if product.b[0].ndim > 1 else None
    row_axis = None if a.ndim == 1 else -2 if column_axis else -1
    scales_b = _one_for_each("scale_b", scale_b, weights)
    return product._replace(
        epilogue=program,
        args=tensors,
        scale_a=None if scale_a is None else _scale("scale_a", scale_a, shape, a.device, column_axis),
        scale_b=[_scale("scale_b", x, shape, a.device, row_axis) for x in scales_b],
        fast_accum=bool(fast_accum),
    )
