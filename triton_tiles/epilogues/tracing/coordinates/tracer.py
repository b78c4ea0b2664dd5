"""Runs an epilogue on tagged stand-ins, twice, and with other numbers of rows each time.

What holds only for one number of rows, such as `view(2, -1)`, then gives two programs, and is refused.
"""

import math
import operator
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...ir.primitives import computed_in
from ...ir.staged import ARGUMENTS, Slot, Staged
from ..invocation import Input, Invocation
from ..refusal import Refusal
from ..unknowns import Answers
from . import tags as tagging
from .graph import EpilogueGraph, NeedsWholeRows, Origin
from .recorder import CoordinateRecorder
from .row_groups import NeedsRowGroups, RowGroups
from .spelling import CoordinateSpelling
from .stages import ReturnedValue, Stages

_SIZES = ((2,) * tagging.MAX_AXES, tuple(range(3, 3 + tagging.MAX_AXES)))


def trace_coordinates(invocation: Invocation, inputs: Sequence[Input], answers: Answers) -> Staged:
    rank = len(inputs[0].spans)
    if rank > tagging.MAX_AXES:
        raise Refusal(f"is more than elementwise, and then its result may have {tagging.MAX_AXES + 1} axes at most")
    if not all(0 < math.prod(x.columns or ()) <= tagging.MAX_COLUMNS for x in inputs):
        raise Refusal(f"works across columns, and then each input must have 1 to {tagging.MAX_COLUMNS} of them")
    first, second, row_group = _record_twice(invocation, inputs, answers, 0, False)
    if first._replace(shapes=()) != second._replace(shapes=()):
        raise Refusal("depends on the number of rows, and one program serves any; pass a size in `args`")
    return first._replace(
        shapes=tuple(_shape_template(*x, rank, row_group) for x in zip(first.shapes, second.shapes, strict=True))
    )


def _record_twice(
    invocation: Invocation, inputs: Sequence[Input], answers: Answers, row_group: int, whole_rows: bool
) -> tuple[Staged, Staged, int]:
    """With each of the `_SIZES`, and the size of any group of rows. It starts again when the function needs more."""
    rank = len(inputs[0].spans)
    try:
        groups = [RowGroups(row_group, rank, sizes[: rank + bool(row_group)]) for sizes in _SIZES]
        first, second = (_record(invocation, inputs, answers, each, whole_rows) for each in groups)
    except NeedsWholeRows:
        return _record_twice(invocation, inputs, answers, row_group, True)
    except NeedsRowGroups as needed:
        if not 0 < rank < tagging.MAX_AXES:
            raise Refusal(f"has groups of rows, and then its result must have 2 to {tagging.MAX_AXES} axes") from None
        return _record_twice(invocation, inputs, answers, needed.size, whole_rows)
    return first, second, row_group


def _shape_template(first: Sequence[int], second: Sequence[int], rank: int, row_group: int) -> tuple[int, ...]:
    """See `Staged.shapes`."""
    pairs: list[tuple[int, ...]] = list(zip(*_SIZES, strict=True))
    known = {}
    if row_group:
        known[pairs[rank]] = row_group
        pairs[rank - 1] = tuple(map(operator.mul, pairs[rank - 1], pairs[rank]))
    known |= {sizes: -2 - axis for axis, sizes in enumerate(pairs[:rank])}
    template = tuple(a if a == b else known.get((a, b), -1) for a, b in zip(first, second, strict=True))
    if template.count(-1) > 1:
        raise Refusal("returns a result whose rows are reshaped; do that outside")
    return template


def _record(
    invocation: Invocation, inputs: Sequence[Input], answers: Answers, groups: RowGroups, whole_rows: bool
) -> Staged:
    widths = [math.prod(x.columns or ()) for x in inputs]
    dtypes, has_columns = [x.dtype for x in inputs], bool(inputs[0].columns)
    graph = EpilogueGraph([*dtypes, torch.int64], [*widths, 1], invocation.accumulators, groups.rank, has_columns)
    recorder = CoordinateRecorder(graph, groups, whole_rows)
    stand_ins = [_stand_in(recorder, value, given) for value, given in enumerate(inputs)]
    results = invocation.run(recorder, CoordinateSpelling, stand_ins, inputs, answers)

    wanted = [_wanted(recorder, position, *result) for position, result in enumerate(results)]
    stages, slots = Stages(graph, [*inputs, Input(torch.int64, ())]).of(wanted)
    seed = Slot(ARGUMENTS, len(inputs) - invocation.accumulators)
    draws = any(source.slot == seed for stage in stages for source in stage.sources)
    return Staged(stages, slots, tuple(tuple(result.shape) for result, _ in results), invocation.accumulators, draws)


def _stand_in(recorder: CoordinateRecorder, value: int, given: Input) -> Tensor:
    groups = recorder.row_groups
    axes = [axis for axis in range(groups.rank) if axis not in given.new_axes]
    axes = axes[len(axes) - len(given.spans) :]
    # For each of its own axes, those of the tags.
    spanned = [groups.with_inner([axis]) if spans else [] for axis, spans in zip(axes, given.spans, strict=True)]
    shape = [*(math.prod(groups.sizes[axis] for axis in each) for each in spanned), *(given.columns or ())]
    rows = tagging.every_row(groups.sizes, [axis for each in spanned for axis in each])
    tags = tagging.tagged(rows[:, None], np.arange(recorder.builder.widths[value]))
    return recorder.stand_in(torch.empty(shape, dtype=given.dtype), value, tags.reshape(shape))


def _wanted(recorder: CoordinateRecorder, position: int, result: Tensor, is_explicit: bool) -> ReturnedValue:
    """A result must list its rows in order, each with the same columns. One from the op's own kernel has more forms."""
    graph, value, tags = recorder.builder, recorder.value_of(result), recorder.tags_of(result)
    origin, groups = graph.origins[value], recorder.row_groups
    spans = groups.without_inner(tagging.spanned_axes(tags)) if origin & Origin.TOTAL else tuple(range(graph.rank))
    forms = [(1, False)]
    if Origin.ACCUMULATORS in origin and graph.has_columns and graph.rank:
        forms = [(block, transposed) for block in (1, groups.size) if block for transposed in (False, True)]

    refusals = []
    for block, transposed in forms:
        try:
            columns = _columns(recorder, tags, spans if block > 1 else groups.with_inner(spans), transposed, origin)
        except Refusal as refusal:
            refusals.append(refusal)
            continue
        value = graph.gather([value], columns.tolist())
        is_narrower = origin == Origin.ACCUMULATORS and graph.widths[value] < graph.widths[0]
        is_reduced = origin & Origin.TOTAL or is_narrower or block > 1
        dtype = result.dtype if is_explicit else computed_in(result.dtype) if is_reduced else None
        return ReturnedValue(value, dtype, spans, block, transposed)
    raise Refusal(f"returns as result {position} a value {refusals[0]}")


def _columns(
    recorder: CoordinateRecorder, tags: np.ndarray, axes: Sequence[int], transposed: bool, origin: Origin
) -> np.ndarray:
    """The columns that each row of a result lists, if its rows are those along these `axes` of the tags."""
    rows = tagging.every_row(recorder.sizes, axes)
    by_row = tags.reshape(len(rows), -1) if tags.size and tags.size % len(rows) == 0 else None
    if by_row is not None and transposed:
        matrices = math.prod(recorder.sizes[: recorder.row_groups.outer])
        by_row = tags.reshape(matrices, -1, len(rows) // matrices).swapaxes(1, 2).reshape(len(rows), -1)
    if by_row is not None and (tagging.rows_of(by_row) & ~rows[:, None]).any():
        raise Refusal("whose rows have moved other than by `mT`; do that outside")
    differs = by_row is not None and (tagging.columns_of(by_row) != tagging.columns_of(by_row[0])).any()
    if differs and origin:
        raise Refusal(
            "whose rows are not computed alike; pass what differs between them, such as a mask for each row, in `args`"
        )
    if differs or by_row is None:
        raise Refusal("smaller than the op's result; compute it outside")
    return tagging.columns_of(by_row[0])
