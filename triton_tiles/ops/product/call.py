"""From the arguments of the composite ops, which exported programs store, to one call of the gemm op."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...epilogues.ir import composition
from ...epilogues.ir.program import EpilogueError, Program
from ...epilogues.ir.staged import first_program, parse_epilogue
from ...plans.product.sm90.quantized import activation_storage
from ...plans.product.spec import GemmSpec, Groups, K, Operand, Packing, Storage, Term
from ..common.arguments import operand_dtype
from ..common.call_builder import Viewed, ViewedCall, build_call
from ..common.distributed import any_distributed
from ..fp8.op import fp8_gemm_by_weight
from .checks import EIGHT_BIT_TYPES, sum_type
from .op import Gemm, gemm
from .sharding import sharded_gemm

# What the composite ops `matmul`, `linear` and `matmul_into` take after their operands.
SCHEMA_TAIL = (
    "Tensor[] bias, str? epilogue, Tensor[] args, ScalarType? out_dtype, "
    "Tensor? scale_a, Tensor[] scale_b, bool fast_accum, int[] packing"
)
NOT_PACKED = Packing(-1, 0)


def gemm_call(
    term: Term,
    offs: Tensor | None,
    bias: Sequence[Tensor | Viewed],
    epilogue: str | None,
    args: Sequence[Tensor],
    out_dtype: torch.dtype | None = None,
    *,
    scales: Sequence[Sequence[Tensor]] = (),
    fast_accum: bool = False,
    transposed: bool = False,
    autocasts: bool = False,
    op: Gemm = gemm,
) -> ViewedCall:
    """The call that multiplies `a` by each of `bs`, applies each side's `scales`, adds the bias, and runs the epilogue.

    The `bs` of a linear layer are `transposed`.
    """
    spec = GemmSpec((term,), None if offs is None else Groups(offs, bias), fast_accum)
    if spec.ragged_axis == K:  # the result has an axis for the groups, so a bias broadcasts to it
        spec, bias = spec._replace(groups=Groups(offs)), [_viewed(x).unsqueezed(-2) for x in bias]
    elif spec.groups:
        bias = []
    cast_to = operand_dtype([x.data for x in term.operands]) if autocasts else None
    dtype = cast_to or spec.dtype
    seen = sum_type(dtype, scaled=any(scales))
    default = dtype if dtype not in EIGHT_BIT_TYPES else torch.bfloat16 if seen.is_floating_point else seen
    program = composition.identity(seen) if epilogue is None else parse_epilogue(epilogue)
    if out_dtype is None and not default.is_floating_point:
        _check_not_truncated(first_program(program))

    # A vector becomes a matrix of one column or row.
    left, rights, new_axes = Viewed.of(term.a.data), [Viewed.of(b.data, transposed) for b in term.bs], []
    if term.bs[0].data.ndim == 1:
        rights, new_axes = [x.unsqueezed(-1) for x in rights], [-1]
    if term.a.data.ndim == 1:
        left, new_axes = left.unsqueezed(-2), [*new_axes, -2]
    a, *bs = (x._replace(data=view) for x, view in zip(term.operands, [left, *rights], strict=True))
    operands, settings = spec._replace(terms=(Term(a, tuple(bs)),)).encode()
    viewed = build_call(
        op,
        [*map(_viewed, operands)],
        settings,
        program,
        args,
        out_dtype or default,
        before=[*(("mul", [*map(_viewed, side)]) for side in scales), ("add", [*map(_viewed, bias)])],
        new_axes=new_axes,
        accumulator_dtype=sum_type(dtype) if seen != sum_type(dtype) else None,
        operand_dtype=cast_to,
    )
    is_sharded = spec.is_plain and any_distributed(viewed.call.tensors)
    if is_sharded and viewed.later:
        raise EpilogueError("on DTensors, an epilogue must be elementwise but for its last reductions; use to_local()")
    return viewed._replace(op=partial(sharded_gemm, op)) if is_sharded and autocasts else viewed


def _viewed(x: Tensor | Viewed) -> Viewed:
    return x if isinstance(x, Viewed) else Viewed.of(x)


def _check_not_truncated(program: Program) -> None:
    for position, output in enumerate(program.outputs):
        if output.dtype is None and program.dtype_of(output.value).is_floating_point:
            raise TypeError(
                f"the epilogue's result {position} is floating, and the default for unscaled int8 operands, int32, "
                "would truncate it; pass out_dtype"
            )


def packed_operands(a: Tensor, bs: Sequence[Tensor], packing: Sequence[int]) -> Term:
    """`packing` is empty, or `a`'s `Packing` and then that of the `bs`."""
    if len(packing) not in (0, 4):
        raise ValueError(f"{tuple(packing)} does not say how two operands are packed")
    of_a, of_b = (Packing(*x) if x and x[0] != NOT_PACKED.axis else None for x in (packing[:2], packing[2:]))
    return Term(Operand(a, packing=of_a), tuple(Operand(b, packing=of_b) for b in bs))


def quantized_operands(a: Tensor, stored: Sequence[Tensor], settings: Sequence[int]) -> Term:
    """`stored` has each weight's tensors, and then the scales of an `a` in fp8.

    The `settings` say whether K runs down the weights' rows, and then give their `Storage`.
    """
    if len(settings) != 1 + len(Storage._fields) or settings[-1] not in (0, 1):
        raise ValueError(f"the settings {tuple(settings)} are not those of a product with quantised weights")
    storage, left = Storage(*settings[1:]), Operand(a)
    if a.dtype == torch.float8_e4m3fn:
        left, stored = Operand(a, activation_storage(a.shape[-1]), stored[-1:]), stored[:-1]
    weights = [stored[start : start + storage.tensors] for start in range(0, len(stored), storage.tensors)]
    return Term(left, tuple(Operand(x[0], storage, x[1:], is_transposed=not settings[0]) for x in weights))


def matmul_call(
    a: Tensor,
    b: Sequence[Tensor],
    bias: Sequence[Tensor],
    epilogue: str | None,
    args: Sequence[Tensor],
    out_dtype: torch.dtype | None,
    scale_a: Tensor | None,
    scale_b: Sequence[Tensor],
    fast_accum: bool,
    packing: Sequence[int],
    transposed: bool = False,
    autocasts: bool = True,
) -> ViewedCall:
    given = packed_operands(a, b, packing), None, bias, epilogue, args, out_dtype
    scales = [] if scale_a is None else [scale_a], scale_b
    return gemm_call(*given, scales=scales, fast_accum=fast_accum, transposed=transposed, autocasts=autocasts)


linear_call = partial(matmul_call, transposed=True)
uncast_call = partial(matmul_call, autocasts=False)  # autocast leaves a call with `out=` alone


def grouped_call(
    a: Tensor, bs: Sequence[Tensor], offs: Tensor | None, bias: Sequence[Tensor], *rest: Any
) -> ViewedCall:
    biases = bias if offs is not None else [Viewed.of(x).unsqueezed(-2) for x in bias]
    return gemm_call(packed_operands(a, bs, ()), offs, biases, *rest, autocasts=True)


def fp8_call(a: Tensor, bs: Sequence[Tensor], offs: Tensor | None, bias: Sequence[Tensor], *rest: Any) -> ViewedCall:
    """A linear layer's product, or with `offs`, a grouped one."""
    term = packed_operands(a, bs, ())
    return gemm_call(term, offs, bias, *rest, transposed=offs is None, autocasts=True, op=fp8_gemm_by_weight)


def quantized_call(
    a: Tensor,
    stored: Sequence[Tensor],
    offs: Tensor | None,
    bias: Sequence[Tensor],
    settings: Sequence[int],
    *rest: Any,
    op: Gemm = gemm,
) -> ViewedCall:
    return gemm_call(quantized_operands(a, stored, settings), offs, bias, *rest, op=op)
