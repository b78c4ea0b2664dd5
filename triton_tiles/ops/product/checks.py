"""The checks of products: those that the public functions share, which torch.compile traces, and the op's own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...epilogues.decorator import Epilogue
from ...epilogues.ir.primitives import FP8_TYPES
from ...plans.product.spec import GemmSpec, K, M, N, Operand, Term, product_shape
from ..common import checks
from ..common.arguments import (
    OPERAND_TYPES,
    Argument,
    accumulator_type,
    check_matching_dtype,
    lower_epilogue,
    one_for_each,
)
from ..copy.packing import Packed
from ..quantized.storage import check_stored

EIGHT_BIT_TYPES = (*FP8_TYPES, torch.int8)
MOST_GROUPS = 4096  # one program of `list_work_tiles` holds every offset


def sum_type(operand: torch.dtype, scaled: bool = False) -> torch.dtype:
    """Of the accumulators. Sums of int8 products stay exact integers until they are `scaled`."""
    return torch.int32 if operand == torch.int8 and not scaled else accumulator_type(operand)


def check_operands(a_name: str, a: Tensor, b_name: str, bs: Sequence[Tensor], casts: bool = True) -> None:
    checks.check_tensor(a_name, a, OPERAND_TYPES + EIGHT_BIT_TYPES)
    for b in bs:
        checks.check_tensor(b_name, b, OPERAND_TYPES + EIGHT_BIT_TYPES)
        checks.check_device(b_name, b, a.device)
        are_fp8 = a.dtype in FP8_TYPES and bs[0].dtype in FP8_TYPES  # whose two kinds may be multiplied together
        check_matching_dtype(b_name, b, *((f"{b_name}[0]", bs[0]) if are_fp8 else (a_name, a)), casts)
    if bs[0].shape != bs[-1].shape:
        raise ValueError(f"the two tensors in {b_name} have shapes {tuple(bs[0].shape)} and {tuple(bs[-1].shape)}")


def grouped_shape(a: Tensor, b: Tensor, offs: Tensor | None) -> tuple[int, ...]:
    """The shape of `F.grouped_mm`'s result, for checked operands and offsets."""
    given = f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}"
    if a.ndim not in (2, 3) or b.ndim not in (2, 3) or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"{given}; they must be (M, K) or (groups, M, K), and (K, N) or (groups, K, N)")
    if a.ndim == b.ndim == 3:
        if offs is not None:
            raise ValueError(f"{given}, so neither has an axis for offs to cut; leave offs out")
        if a.shape[0] != b.shape[0]:
            raise ValueError(f"{given}, which are different numbers of groups")
        return a.shape[0], a.shape[1], b.shape[2]
    if offs is None:
        raise ValueError(f"{given}, so offs must say where each group ends")
    checks.check_tensor("offs", offs, [torch.int32])
    checks.check_device("offs", offs, a.device)
    if offs.ndim != 1 or any([x.ndim == 3 and x.shape[0] != offs.shape[0] for x in (a, b)]):  # noqa: C419 - for Dynamo
        raise ValueError(f"{given}, and offs has shape {tuple(offs.shape)}; it must hold one offset for each group")
    if not 1 <= offs.shape[0] <= MOST_GROUPS:
        raise ValueError(f"there are {offs.shape[0]} groups; there must be from 1 to {MOST_GROUPS}")
    return (offs.shape[0], a.shape[0], b.shape[1]) if a.ndim == b.ndim else (a.shape[-2], b.shape[-1])


def check_bias(bias: Tensor, groups: int, b: Tensor) -> None:
    checks.check_tensor("bias", bias, OPERAND_TYPES)
    checks.check_device("bias", bias, b.device)
    if tuple(bias.shape) != (groups, b.shape[-1]):
        raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be (groups, N), which is {groups, b.shape[-1]}")


def check_store_stage(
    name: str,
    a: Tensor,
    bs: Sequence[Tensor],
    shape: Sequence[int],
    bias: Any,
    epilogue: Epilogue | None,
    args: Sequence[Argument],
    out_dtype: torch.dtype | None,
    groups: int | None = None,
    scaled: bool = False,
) -> tuple[list[Tensor], str | None, list[Tensor], torch.dtype | None]:
    """The bias, the epilogue, its arguments and the result's type, as the ops take them. `name` is `a`'s."""
    biases = one_for_each("bias", bias, len(bs))
    for tensor in biases:
        if groups is None:
            checks.check_argument("bias", tensor, shape, a.device)
        else:
            check_bias(tensor, groups, bs[0])
        if a.dtype not in EIGHT_BIT_TYPES:
            check_matching_dtype("bias", tensor, name, a)
        elif not scaled:
            raise ValueError(f"a bias on {a.dtype} operands needs scale_a or scale_b, to put the product in its units")
    if out_dtype is not None:
        checks.check_dtype("out_dtype", out_dtype)
    seen, has_columns = sum_type(a.dtype, scaled), bs[0].ndim > 1
    program, tensors = lower_epilogue(epilogue, args, shape, a.device, seen, len(bs), has_columns)
    return biases, program, tensors, out_dtype


def stand_in(name: str, operand: Operand, dtype: torch.dtype) -> Tensor:
    """A tensor like the matrix that a checked operand holds, with no data. A quantised one has `dtype`."""
    data, storage, scales, packing, rows, is_transposed = operand
    checks.check_tensor(name, data)
    forms = bool(storage) + bool(packing) + (rows is not None)
    if data.ndim < 2 or forms > 1 or (is_transposed and not storage and rows is None):
        raise ValueError(
            f"{name} must be a matrix or a batch of them, and at most one of quantised, packed and gathered"
        )
    if storage:
        check_stored(storage, [data, *scales])
    if packing:
        if data.ndim != 3 or packing.axis not in (0, 1):
            raise ValueError(f"{name}, of shape {tuple(data.shape)}, is not a matrix packed along axis {packing.axis}")
        Packed(data, operand.packed_layout, operand.shape)  # checks the shape
    if rows is not None:
        checks.check_tensor("rows", rows, [torch.int32])
        checks.check_device("rows", rows, data.device)
        if rows.ndim != 1 or not rows.is_contiguous() or data.ndim != 2 or not data.shape[0]:
            raise ValueError(f"{name} must be gathered from a matrix that has rows, through a contiguous vector")
    if not forms:
        return data
    return torch.empty((), dtype=dtype if storage else data.dtype, device=data.device).expand(operand.shape)


def check_spec(spec: GemmSpec) -> None:
    """Refuse a sum that no plan can be made for."""
    weights = spec.terms[0].bs
    if len(weights) not in (1, 2) or not all(weights) or not all(term.a and any(term.bs) for term in spec.terms):
        raise ValueError("each term needs an `a` and a `b`, and the first a `b` for each of one or two accumulators")
    forms = [_checked_term(spec, term) for term in spec.terms]
    if any(form != forms[0] for form in forms):
        raise ValueError(f"the terms of a sum must agree in their shapes, types and devices, but these are {forms}")


def _checked_term(spec: GemmSpec, term: Term) -> tuple[Any, ...]:
    """Returns what the sum's terms must share."""
    first, *others = term.operands[1:]
    a = stand_in("a", term.a, spec.dtype)
    bs = [stand_in("b", b, a.dtype) for b in (first, *others)]
    check_operands("a", a, "b", bs, casts=False)
    if any(b.packing != first.packing for b in others):
        raise ValueError("the two matrices in b must have one shape and one layout")
    is_packed = bool(term.a.packing or first.packing)
    if (spec.groups or any(x.storage for x in term.operands)) and (is_packed or a.dtype in EIGHT_BIT_TYPES):
        raise ValueError("a grouped or quantised product takes no packed operand, and none in 8 bits without scales")
    axis = spec._replace(terms=(Term(term.a, (first,)),)).ragged_axis
    ragged_axes = (M, K) if term.a.storage else (M,)
    if any(b.storage for b in (first, *others)) and (axis not in ragged_axes if spec.groups else bs[0].ndim != 2):
        raise ValueError("a quantised weight must be a matrix, or with offsets, one matrix for each group of rows")
    gathered_axes = [K if term.a.is_transposed else M] if term.a.rows is not None else []
    gathered_axes += [N if b.is_transposed else K for b in (first, *others) if b.rows is not None]
    if gathered_axes and (gathered_axes != [axis] or axis == N or (others and term.a.rows is None)):
        raise ValueError("only one operand of a term can be gathered, along the ragged M or K, and none of a pair")
    if not spec.groups:
        return product_shape(a.shape, bs[0].shape), a.dtype, a.device
    if axis == K and spec.groups.biases:
        raise ValueError("where the groups cut K, a bias must be an argument of the program")
    if len(spec.groups.biases) not in (0, len(term.bs)):
        raise ValueError(f"got {len(term.bs)} weight(s) and {len(spec.groups.biases)} biases; each needs its own")
    shape = grouped_shape(a, bs[0], spec.groups.offsets)
    for bias in spec.groups.biases:
        check_bias(bias, spec.groups.offsets.shape[0], bs[0])
    return shape, a.dtype, a.device, axis
