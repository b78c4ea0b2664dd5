"""`matmul`, `linear` and `grouped_mm`, and the checks of their arguments. torch.compile traces these."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...epilogues.decorator import Epilogue
from ...layouts import ChannelInterleaved
from ...plans.product.spec import Packing, product_shape
from ..common import checks
from ..common.arguments import OPERAND_TYPES, Argument, Results, as_tensor, one_for_each, one_or_pair
from ..common.distributed import check_not_distributed
from ..common.entry_point import EntryPoint
from ..common.torch_private import PLAIN_TYPES
from ..copy.packing import Packed
from ..fp8.recipe import check_card, check_operand_type, check_precision
from ..quantized.api import dequantized, is_quantized, quantized_product
from ..quantized.tensor import Quantized
from .call import NOT_PACKED, SCHEMA_TAIL, fp8_call, grouped_call, linear_call, matmul_call, uncast_call
from .checks import EIGHT_BIT_TYPES, check_operands, check_store_stage, grouped_shape

OneOrPair: TypeAlias = Tensor | Sequence[Tensor]
Scale: TypeAlias = Tensor | float

_FP8_CUTS_ROWS = "with a precision, a must be (M, K) and b (groups, K, N), with offs to cut the rows"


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
    `fast_accum` lets the sums lose precision for speed. `out=` takes the first result, and is not differentiable.
    """
    if out is None:
        return _MATMUL.run((a, b, scale_a, scale_b), fast_accum, epilogue, args, out_dtype)
    checks.check_tensor("out", out)
    return _MATMUL_INTO.run((a, b, scale_a, scale_b), fast_accum, epilogue, args, out_dtype, out)


def linear(
    x: Tensor | Quantized,
    weight: OneOrPair | Quantized | Sequence[Quantized],
    bias: OneOrPair | None = None,
    *,
    epilogue: Epilogue | None = None,
    args: Sequence[Argument] = (),
    out_dtype: torch.dtype | None = None,
    scale_a: Scale | None = None,
    scale_b: Scale | Sequence[Scale] | None = None,
    fast_accum: bool = False,
    precision: str | None = None,
) -> Results:
    """`epilogue(x @ weight.T * scale_a * scale_b + bias, *args)` in one kernel, with nothing rounded in between.

    `weight`, and then `bias` and `scale_b`, may be a pair, and the epilogue then gets two accumulators.
    `fast_accum` lets the sums lose precision for speed. A `Quantized` operand means its dequantised value.
    With `precision="fp8"`, the products of both passes run on operands that are cast to fp8 in blocks.
    """
    if precision is not None:
        if scale_a is not None or scale_b is not None or fast_accum:
            raise ValueError(
                "precision chooses the scales and the sums itself; leave out scale_a, scale_b and fast_accum"
            )
        return _in_fp8(precision, x, weight, None, bias, epilogue, args, out_dtype)
    if type(x) is Quantized or (type(weight) not in PLAIN_TYPES and is_quantized(weight)):
        if scale_a is not None or scale_b is not None:
            raise ValueError("a Quantized operand has scales of its own; apply scale_a and scale_b in the epilogue")
        if is_quantized(weight):
            return quantized_product(x, weight, None, bias, epilogue, args, out_dtype, is_weight=True)
        x = dequantized(x)
    return _LINEAR.run((x, weight, scale_a, scale_b, bias), fast_accum, epilogue, args, out_dtype)


def grouped_mm(
    a: Tensor | Quantized,
    b: OneOrPair | Quantized | Sequence[Quantized],
    *,
    offs: Tensor | None = None,
    bias: OneOrPair | None = None,
    epilogue: Epilogue | None = None,
    args: Sequence[Argument] = (),
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
) -> Results:
    """`epilogue(F.grouped_mm(a, b, offs=offs) + bias, *args)`, with nothing rounded in between.

    `offs` holds each group's end as int32, and is never read on the host. It cuts the rows of a 2-D `a` by a 3-D `b`,
    the columns of a 2-D `b` by a 3-D `a`, or K if both are 2-D. Past the last offset the product is zero. `bias` is
    (groups, N). `b`, and then `bias`, may be a pair, and the epilogue then gets two accumulators. Where the rows are
    cut, `b` may be `Quantized`, and `precision="fp8"` runs the products of both passes in fp8.
    """
    if precision is not None:
        if offs is None:
            raise ValueError(_FP8_CUTS_ROWS)
        return _in_fp8(precision, a, b, offs, bias, epilogue, args, out_dtype)
    if is_quantized(b):
        return quantized_product(a, b, offs, bias, epilogue, args, out_dtype)
    return _GROUPED_MM.run((dequantized(a), b, offs, bias), None, epilogue, args, out_dtype)


def _in_fp8(precision: str, a: Any, b: Any, offs: Tensor | None, bias: Any, *store_stage: Any) -> Results:
    check_precision(precision)
    if is_quantized(b):
        epilogue, args, out_dtype = store_stage
        return quantized_product(dequantized(a), b, offs, bias, epilogue, args, out_dtype, offs is None, in_fp8=True)
    return _FP8_MM.run((dequantized(a), b, offs, bias), None, *store_stage)


def _check_fp8(a: Tensor, b: Any, offs: Tensor | None, bias: Any, _: None, *store_stage: Any) -> tuple[Any, ...]:
    if offs is None:
        a, bs, *checked = _check_linear(a, b, None, None, bias, False, *store_stage)[:6]
        if bs[0].ndim != 2:
            raise ValueError(f"weight has shape {tuple(bs[0].shape)}; with precision='fp8' it must be (N, K)")
    else:
        a, bs, _, *checked = _check_grouped(a, b, offs, bias, None, *store_stage)
        if (a.ndim, bs[0].ndim) != (2, 3):
            raise ValueError(_FP8_CUTS_ROWS)
    check_operand_type(a.dtype)
    check_card(a.device)
    return a, bs, offs, *checked


def _check_matmul(
    a: Any,
    b: Any,
    scale_a: Scale | None,
    scale_b: Any,
    fast_accum: bool,
    epilogue: Epilogue | None,
    args: Sequence[Argument],
    out_dtype: torch.dtype | None,
    casts: bool = True,
) -> tuple[Any, ...]:
    rights = one_or_pair("b", b)
    packing = _check_packing(a, rights)
    left, *bs = [x.data if isinstance(x, Packed) else x for x in (a, *rights)]
    check_operands("a", left, "b", bs, casts)
    _check_no_gradient("a or b", [left, *bs])
    shape, scaled = product_shape(a.shape, rights[0].shape), scale_a is not None or scale_b is not None
    store_stage = check_store_stage("a", left, bs, shape, None, epilogue, args, out_dtype, scaled=scaled)
    return left, bs, *store_stage, *_check_scales(left, bs, shape, scale_a, scale_b), bool(fast_accum), packing


def _check_linear(
    x: Tensor,
    weight: Any,
    scale_a: Scale | None,
    scale_b: Any,
    bias: Any,
    fast_accum: bool,
    epilogue: Epilogue | None,
    args: Sequence[Argument],
    out_dtype: torch.dtype | None,
) -> tuple[Any, ...]:
    weights = one_or_pair("weight", weight)
    check_operands("x", x, "weight", weights)
    _check_no_gradient("x or weight", [x, *weights])
    if weights[0].ndim not in (1, 2) or x.ndim == 0 or x.shape[-1] != weights[0].shape[-1]:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and weight {tuple(weights[0].shape)}; they must be (..., K) and (N, K)"
        )
    shape, scaled = (*x.shape[:-1], *weights[0].shape[:-1]), scale_a is not None or scale_b is not None
    store_stage = check_store_stage("x", x, weights, shape, bias, epilogue, args, out_dtype, scaled=scaled)
    return x, weights, *store_stage, *_check_scales(x, weights, shape, scale_a, scale_b), bool(fast_accum), []


def _check_grouped(
    a: Tensor,
    b: Any,
    offs: Tensor | None,
    bias: Any,
    _: None,
    epilogue: Epilogue | None,
    args: Sequence[Argument],
    out_dtype: torch.dtype | None,
) -> tuple[Any, ...]:
    bs = one_or_pair("b", b)
    checks.check_tensor("a", a, OPERAND_TYPES)
    check_operands("a", a, "b", bs)
    for name, operand in (("a", a), ("b", bs[0]), ("b", bs[-1])):
        check_not_distributed(name, operand, "a grouped product")
    shape, groups = grouped_shape(a, bs[0], offs), (a if offs is None else offs).shape[0]
    return a, bs, offs, *check_store_stage("a", a, bs, shape, bias, epilogue, args, out_dtype, groups)


def _check_no_gradient(names: str, operands: Sequence[Tensor]) -> None:
    dtype = operands[0].dtype
    if dtype in EIGHT_BIT_TYPES and torch.is_grad_enabled() and any(x.requires_grad for x in operands):
        raise ValueError(f"{names} requires grad, but {dtype} operands have no gradient; detach them")


def _check_packing(a: Tensor | Packed, bs: Sequence[Tensor | Packed]) -> list[int]:
    """How the operands are packed, if any is."""
    if not any(isinstance(operand, Packed) for operand in (a, *bs)):
        return []
    if _packing("b", bs[0]) != _packing("b", bs[-1]):
        raise ValueError("the two matrices in b must have one shape and one layout")
    return [*_packing("a", a), *_packing("b", bs[0])]


def _packing(name: str, operand: Tensor | Packed) -> Packing:
    if not isinstance(operand, Packed):
        if isinstance(operand, Tensor) and operand.ndim < 2:
            raise ValueError(f"{name} has shape {tuple(operand.shape)}; beside a packed matrix it needs two axes")
        return NOT_PACKED
    if isinstance(operand.layout, ChannelInterleaved):
        raise ValueError(f"{name} is packed as {operand.layout}, which is not a matrix layout")
    return Packing(operand.layout.strided_axis, torch.sym_int(operand.shape[operand.layout.strided_axis]))


def _scale(name: str, value: Scale, shape: Sequence[int], device: torch.device, constant_axis: int | None) -> Tensor:
    """A checked scale. It may not vary along `constant_axis`: where M = N, one for the wrong side would pass."""
    scale = as_tensor(name, value)
    checks.check_argument(name, scale, shape, device)
    if constant_axis is not None and scale.ndim >= -constant_axis and scale.shape[constant_axis] != 1:
        expected = "(M, 1)" if name == "scale_a" else "(N,)"
        raise ValueError(f"{name} has shape {tuple(scale.shape)}; it must be () or {expected}")
    return scale


def _check_scales(
    a: Tensor, bs: Sequence[Tensor], shape: Sequence[int], scale_a: Scale | None, scale_b: Any
) -> tuple[Tensor | None, list[Tensor]]:
    # A vector operand leaves the result without its axis.
    column_axis = -1 if bs[0].ndim > 1 else None
    row_axis = None if a.ndim == 1 else -2 if column_axis else -1
    of_a = None if scale_a is None else _scale("scale_a", scale_a, shape, a.device, column_axis)
    return of_a, [_scale("scale_b", x, shape, a.device, row_axis) for x in one_for_each("scale_b", scale_b, len(bs))]


_MATMUL = EntryPoint(f"matmul(Tensor a, Tensor[] b, {SCHEMA_TAIL}) -> Tensor[]", _check_matmul, matmul_call, bool)
_LINEAR = EntryPoint(f"linear(Tensor x, Tensor[] weight, {SCHEMA_TAIL}) -> Tensor[]", _check_linear, linear_call, bool)
_MATMUL_INTO = EntryPoint(
    f"matmul_into(Tensor(a!) out, Tensor a, Tensor[] b, {SCHEMA_TAIL}) -> Tensor[]",
    partial(_check_matmul, casts=False),
    uncast_call,
    bool,
)
_WITH_OFFSETS = "Tensor a, Tensor[] b, Tensor? offs, Tensor[] bias, str? epilogue, Tensor[] args, ScalarType? out_dtype"
_GROUPED_MM = EntryPoint(f"grouped_mm({_WITH_OFFSETS}) -> Tensor[]", _check_grouped, grouped_call)
_FP8_MM = EntryPoint(f"fp8_mm({_WITH_OFFSETS}) -> Tensor[]", _check_fp8, fp8_call)
