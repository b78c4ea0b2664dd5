"""`linear` and `grouped_mm` where an operand is `Quantized`. torch.compile traces the checks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...epilogues.decorator import Epilogue
from ...plans.product.sm90.quantized import activation_storage
from ..common import checks
from ..common.arguments import OPERAND_TYPES, Argument, Results, autocast, autocast_type, one_or_pair
from ..common.entry_point import EntryPoint
from ..fp8.op import fp8_gemm_by_weight
from ..fp8.recipe import check_card, check_operand_type, is_in_blocks
from ..product.call import quantized_call, quantized_operands
from ..product.checks import check_store_stage, grouped_shape, stand_in
from .tensor import Quantized


def is_quantized(operand: Any) -> bool:
    """Of one operand, or of either of a pair."""
    return any([isinstance(x, Quantized) for x in (operand if isinstance(operand, tuple | list) else [operand])])  # noqa: C419


def dequantized(operand: Any) -> Any:
    return operand.dequantize() if isinstance(operand, Quantized) else operand


def quantized_product(
    a: Any,
    b: Any,
    offs: Tensor | None,
    bias: Any,
    epilogue: Epilogue | None,
    args: Sequence[Argument],
    out_dtype: torch.dtype | None,
    is_weight: bool = False,
    in_fp8: bool = False,
) -> Results:
    """`a @ b`, for each group if there are `offs`. A `b` that `is_weight` is transposed, as in a linear layer."""
    first, last = (bs := one_or_pair("weight" if is_weight else "b", b))[0], bs[-1]
    if not (isinstance(first, Quantized) and isinstance(last, Quantized)):
        raise ValueError("a pair must be quantised alike, but only one of these is a Quantized")
    if _form(first) != _form(last):
        raise ValueError(
            f"a pair must be quantised alike, in one shape, format and block, but these are {first} and {last}"
        )
    settings = (int(first._is_transposed == is_weight), *first._storage)
    stored = [tensor for x in bs for tensor in x._tensors]
    if first.format == "fp8" and _stays_quantized(a) and (offs is None or not _needs_gradient(bias)):
        inputs = (a._data.view(torch.float8_e4m3fn), [a.scales], stored, offs, bias)
        return _PRODUCT.run(inputs, settings, epilogue, args, out_dtype)
    a = dequantized(a)
    checks.check_tensor("x" if is_weight else "a", a, OPERAND_TYPES)
    if in_fp8:
        if not is_in_blocks(first._storage):
            raise ValueError(
                f"with precision='fp8', a quantised weight must be fp8 in blocks of 128 by 128, not {first}"
            )
        check_operand_type(a.dtype)
        check_card(a.device)
    entry_point = _IN_FP8 if in_fp8 else _PRODUCT
    return entry_point.run((autocast(a), [], stored, offs, bias), settings, epilogue, args, out_dtype)


def stored_linear(x: Tensor, stored: list[Tensor], storage: Sequence[int], bias: Tensor | None) -> Results:
    """`linear` on a weight's own tensors. Making a `Quantized` of them takes longer than a small product does."""
    checks.check_tensor("x", x, OPERAND_TYPES)
    return _PRODUCT.run((autocast(x), [], stored, None, bias), (0, *storage), None, (), None)


def _stays_quantized(a: Any) -> bool:
    """Whether an input is of the kind that the fp8 tensor cores can take, and no autocast asks for another type."""
    if not isinstance(a, Quantized) or a._is_transposed or a.dtype != torch.bfloat16:
        return False
    return tuple(a._storage) == tuple(activation_storage(a._columns)) and autocast_type(a._data) in (None, a.dtype)


def _needs_gradient(bias: Any) -> bool:
    """A group's bias gets it from a product in the input's type, for which fp8 is too coarse."""
    biases = one_or_pair("bias", bias)
    return torch.is_grad_enabled() and any([isinstance(x, Tensor) and x.requires_grad for x in biases])  # noqa: C419


def _form(x: Quantized) -> tuple[Any, ...]:
    return tuple(x.shape), tuple(x._storage), x._is_transposed


def _check(
    data: Tensor,
    scales: list[Tensor],
    stored: list[Tensor],
    offs: Tensor | None,
    bias: Any,
    settings: tuple[int, ...],
    epilogue: Epilogue | None,
    args: Sequence[Argument],
    out_dtype: torch.dtype | None,
) -> tuple[Any, ...]:
    left, weights = quantized_operands(data, [*stored, *scales], settings)
    a = stand_in("the input", left, torch.bfloat16) if scales else data
    bs = [stand_in("the quantised weight", weight, a.dtype) for weight in weights]
    for b in bs:
        checks.check_device("the quantised weight", b, a.device)
    has_ranks = a.ndim > 0 and b.ndim == 2 if offs is None else a.ndim == 2 and b.ndim == 3
    if not has_ranks or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"an input of shape {tuple(a.shape)} cannot be multiplied by a quantised (K, N) of {tuple(b.shape)}; "
            "that must be one matrix or, with offs, one for each group of the input's rows"
        )
    shape = (*a.shape[:-1], b.shape[-1]) if offs is None else grouped_shape(a, b, offs)
    groups = None if offs is None else offs.shape[0]
    biases, *rest = check_store_stage("the input", a, bs, shape, bias, epilogue, args, out_dtype, groups)
    return data, [*stored, *scales], offs, biases, list(settings), *rest


_SCHEMA = (
    "(Tensor a, Tensor[] stored, Tensor? offs, Tensor[] bias, int[] settings, str? epilogue, Tensor[] args, "
    "ScalarType? out_dtype) -> Tensor[]"
)
_PRODUCT = EntryPoint(f"quantized_mm{_SCHEMA}", _check, quantized_call, tuple)
_IN_FP8 = EntryPoint(f"fp8_quantized_mm{_SCHEMA}", _check, partial(quantized_call, op=fp8_gemm_by_weight), tuple)
