"""Sums of products and tensors that are not computed yet, so that whatever comes next can be their epilogue.

All of this only calls ops and takes views, so it runs on tensors and on a launch list's descriptions alike.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...epilogues.ir.composition import adding_first, identity
from ...epilogues.ir.fp8 import with_fp8_input
from ...epilogues.ir.program import GROUP_REDUCTIONS, Program
from ...plans.column_groups.padding import suits_a_padded_tile, suits_the_widest_tile
from ...plans.product.casting import plan_pointwise_into, plan_product_into
from ...plans.product.plan import widest_group
from ...plans.product.spec import GemmSpec, Groups, Operand, Term
from ...plans.routing import plan_sum_rows
from ...plans.strided import view_strides
from ..common.arguments import accumulator_type
from ..common.call_builder import in_groups
from ..common.op import Call, FusedOp, UntunedOp, planned_for
from ..common.pointwise import pointwise
from ..fp8.matrix import BLOCK, Fp8Matrix, Scaled
from ..product.op import call_of, gemm

_TILE_ROWS = 128
_WIDEST_UNSPILLED_GROUP = 128  # columns, in any kernel's registers. Storing the accumulator too takes twice as many.
_STAGED_TABLE_BYTES = 512  # for each row, which leave Hopper's widest tile three stages

_sum_rows = UntunedOp("sum_rows", plan_sum_rows)
_INTO = {gemm: UntunedOp("gemm_into", plan_product_into), pointwise: UntunedOp("pointwise_into", plan_pointwise_into)}


class Sum(NamedTuple):
    """`left @ right` for each of the `terms`, plus the `addends`. The largest term comes last.

    A term's sides are tensors or `Operand`s. With `offsets` every term is ragged, `bias` has a row for each group, and
    rows past the last offset are not written. With `samples`, its epilogue sees the rows as (samples, tokens).
    """

    terms: tuple[tuple[Any, Any], ...] = ()
    addends: tuple[Tensor, ...] = ()
    offsets: Tensor | None = None
    bias: Tensor | None = None
    samples: int | None = None

    @classmethod
    def of(cls, x: Tensor) -> "Sum":
        return cls((), (x,))


def evaluate(
    sums: Sequence[Sum], program: Program, args: Sequence[Tensor] = (), out: Tensor | None = None
) -> list[Tensor]:
    """`program(*sums, *args)`, with the first result in `out`. A pair of sums shares its last term's left operand.

    An `out` with one more axis in front stacks the first results.
    """
    if sums[0].samples is not None:
        return _evaluate_by_sample(sums, program, args, out)
    op, call = _call(sums, program, args)
    return list(op(call)) if out is None else [out, *op.run(call, in_groups(out, program))]


def _evaluate_by_sample(
    sums: Sequence[Sum], program: Program, args: Sequence[Tensor], out: Tensor | None
) -> list[Tensor]:
    """The samples are a batch axis, so an argument for each is read where it lies, and its gradient is a reduction."""
    samples: Any = sums[0].samples
    sums = [each._replace(samples=None) for each in sums]
    lefts = [left for each in sums for left, _ in each.terms]
    # Products that must store their sums in any case do so as matrices, whose terms can be chained.
    if lefts and not (fits_in_a_tile(program, sums) and all(_multiplies_well_by_sample(x, samples) for x in lefts)):
        sums = [Sum.of(computed(each, spec_of([each]).dtype)) for each in sums]

    def split(x: Tensor, rank: int = 2) -> Tensor:
        has_rows = x.ndim == rank and x.shape[0] != 1
        return x.view(samples, x.shape[0] // samples, *x.shape[1:]) if has_rows else x

    def batched(each: Sum) -> Sum:
        terms = tuple((left.view(samples, -1, left.shape[1]), right) for left, right in each.terms)
        return Sum(terms, tuple(x.view(samples, -1, x.shape[1]) if x.ndim == 2 else x for x in each.addends))

    args = [split(x, 3 if program.group else 2) for x in args]
    place = None if out is None else out.view(*out.shape[:-2], samples, -1, out.shape[-1])
    results = evaluate([*map(batched, sums)], program, args, place)
    outputs = program.outputs[len(program.outputs) - len(results) :]
    for index, (x, output) in enumerate(zip(results, outputs, strict=True)):
        if x is place:
            results[index] = out  # type: ignore[assignment]
        elif not output.reduction:
            results[index] = x.view(-1, *x.shape[2:])
    return results


def _multiplies_well_by_sample(left: Any, samples: int) -> bool:
    """Each sample starts a tile of its own, and a short one would leave most of that empty."""
    if isinstance(left, Operand):
        return False
    tokens = left.shape[0] // samples
    return samples == 1 or tokens >= 16 * _TILE_ROWS or tokens % _TILE_ROWS == 0


def evaluate_into(
    sums: Sequence[Sum],
    program: Program,
    args: Sequence[Tensor],
    into: Mapping[int, Fp8Matrix],
    out: Tensor | None = None,
) -> list[Any]:
    """As `evaluate`, with the results of these numbers in the given matrices. The one kernel writes every form.

    Any offsets must be multiples of `BLOCK`. Only where there is no such matrix is there an `out`.
    """
    if not into:
        return evaluate(sums, program, args, out)
    order = [*into, *(index for index in range(len(program.outputs)) if index not in into)]
    program, outs = program.giving(program.outputs[index] for index in order), list[Tensor]()
    for target in into.values():
        program, tensors = target.storing(program, len(outs))
        outs += tensors
    op, call = _call(sums, program, args, BLOCK)
    results, shape = dict[int, Any](into), op.shape(call)
    for index, output in zip(order[len(into) :], call.program.outputs[len(outs) :], strict=True):
        results[index] = outs[0].new_empty(call.program.result_shape(output, shape), dtype=output.dtype)
        outs.append(results[index].view(call.program.result_shape(output._replace(keepdim=True), shape)))
    _INTO[op].run(call._replace(args=[*call.args, *outs]))
    return [results[index] for index in sorted(results)]


def _call(sums: Sequence[Sum], program: Program, args: Sequence[Any], multiple_of: int = 1) -> tuple[FusedOp, Call]:
    """An argument may be `Scaled`, and the program then sees its dequantised values."""
    for index in reversed([index for index, x in enumerate(args) if isinstance(x, Scaled)]):
        program = with_fp8_input(program, len(sums) + index, BLOCK)
        args = [*args[:index], *args[index], *args[index + 1 :]]
    if sums[0].terms and not fits_in_a_tile(program, sums):
        sums = [Sum.of(computed(each, spec_of([each]).dtype)) for each in sums]
    # Without terms, each sum's first addend takes the accumulator's place.
    addends = [each.addends if each.terms else each.addends[1:] for each in sums]
    rest = [*(in_groups(x, program) for each in addends for x in each), *args]
    whole = adding_first(program, tuple(map(len, addends)))
    if sums[0].terms:
        return gemm, call_of(spec_of(sums, multiple_of), rest, whole)
    first, *others = (in_groups(each.addends[0], program) for each in sums)
    return pointwise, Call([first], [*others, *rest], whole)


def spec_of(sums: Sequence[Sum], multiple_of: int = 1) -> GemmSpec:
    """Products that share a left operand become one term."""
    terms: dict[tuple[int, int], tuple[Any, list[Operand | None]]] = {}
    for index, each in enumerate(sums):
        for position, (left, right) in enumerate(reversed(each.terms)):
            _, rights = terms.setdefault((position, id(left) if position else 0), (left, [None] * len(sums)))
            rights[index] = Operand.of(right)
    biases = [each.bias for each in sums if each.bias is not None]
    groups = None if sums[0].offsets is None else Groups(sums[0].offsets, biases, True, multiple_of)
    spec = GemmSpec(tuple(Term(Operand.of(left), tuple(rights)) for left, rights in terms.values()), groups)
    return spec._replace(fast_accum=spec.dtype == torch.bfloat16)  # torch rounds its sums too


def computed(total: Sum, dtype: torch.dtype) -> Tensor:
    if not total.terms and len(total.addends) == 1 and total.addends[0].dtype == dtype:
        return total.addends[0]
    return evaluate([total], identity(accumulator_type(dtype), dtype))[0]


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return computed(Sum.of(x), dtype)


def sum_rows(rows: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
    """Row `i` is the sum of `rows[positions[i]]`, where a negative position adds nothing."""
    return _sum_rows.run(Call([rows, positions], [], identity(dtype)))[0]


def fits_in_a_tile(program: Program, sums: Sequence[Sum]) -> bool:
    """Otherwise the product stores its rounded sums, which is half of what the op's own second kernel would read."""
    if program.group & (program.group - 1) == 0:
        return program.group <= widest_group(len(sums), promotes=False)
    spec = spec_of(sums)
    return suits_a_padded_tile(planned_for(spec.terms[0].a.data.device), spec, program.group)


def gains_in_a_tile(program: Program, sums: Sequence[Sum], args: Sequence[Tensor], saves: bool) -> bool:
    """Whether an epilogue, which may save its accumulators, is faster in its product's kernel than in a second."""
    if not fits_in_a_tile(program, sums):
        return False
    if program.group * (2 if saves else 1) <= _WIDEST_UNSPILLED_GROUP:
        return True
    spec = spec_of(sums)
    if not suits_the_widest_tile(planned_for(spec.terms[0].a.data.device), spec, program.group):
        return False
    table_bytes = sum(x.shape[-1] * x.dtype.itemsize for x in args if x.ndim == 3)
    if program.group <= _WIDEST_UNSPILLED_GROUP:
        return table_bytes <= _STAGED_TABLE_BYTES
    is_a_bare_rotation = not (saves or sums[0].addends or any(x.op in GROUP_REDUCTIONS for x in program.nodes))
    return is_a_bare_rotation and table_bytes <= 2 * _STAGED_TABLE_BYTES  # the other half waits in registers


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x.reshape(shape)`, with our own copy where that takes one."""
    known = -math.prod(shape)
    shape = [x.numel() // known if size == -1 else size for size in shape]
    if view_strides(x.shape, x.stride(), shape) is None:
        (x,) = pointwise(Call([x], [], identity(x.dtype, x.dtype)))
    return x.view(shape)


def as_matrix(x: Any) -> Any:
    """Without the axis that a program's groups add."""
    return x.view(x.shape[0], -1) if len(x.shape) > 2 else x
