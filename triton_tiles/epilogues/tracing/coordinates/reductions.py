"""Records a reduction: within groups of columns where it can, and otherwise as a total that ends the kernel."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...ir.primitives import computed_in
from ...ir.runs import first_extreme_of_runs, reduce_rows, reduce_runs
from ..refusal import Refusal
from . import tags as tagging
from .graph import EpilogueGraph, NeedsWholeRows, Origin, Total
from .row_groups import RowGroups

_LOW_WORD = 2**32 - 1


class Runs(NamedTuple):
    """What a reduction covers: the rows along `axes`, and for each column of its result, a run of `columns`."""

    spans: tuple[int, ...]
    axes: tuple[int, ...]
    columns: np.ndarray
    in_order: bool  # whether it meets the rows in row-major order
    result_tags: np.ndarray


def find_runs(tags: np.ndarray, dims: Sequence[int], sizes: Sequence[int]) -> Runs:
    """For a reduction over `dims` of a stand-in with these tags, whose rows have `sizes`."""
    if not tags.size:
        raise Refusal("it reduces an empty slice")
    runs = np.moveaxis(tags, dims, range(-len(dims), 0)).reshape(-1, math.prod(tags.shape[dim] for dim in dims))
    merged = np.bitwise_or.reduce(tagging.rows_of(runs), 1)
    axes = tagging.mixed_axes(merged)
    reduced, rows = sum(map(tagging.field, axes)), tagging.every_row(sizes, axes)
    order = np.argsort(runs & reduced, 1, kind="stable")
    if runs.shape[1] % len(rows) == 0:
        blocks = np.take_along_axis(runs, order, 1).reshape(len(runs), len(rows), -1)
        columns = tagging.columns_of(blocks)
        if (blocks & reduced == rows[:, None]).all() and (columns == columns[:, :1]).all():
            table = np.ascontiguousarray(columns[:, 0])
            first, numbers = tagging.distinct(table.view(f"V{table[0].nbytes}") if table.shape[1] > 1 else table)
            in_order = bool((order == np.arange(runs.shape[1])).all())
            result_tags = tagging.tagged(merged & ~reduced, numbers.ravel())
            return Runs(tagging.spanned_axes(tags), axes, table[first], in_order, result_tags)
    raise Refusal("it reduces some of the rows; cut them into groups with unflatten, or finish outside")


def _is_total(graph: EpilogueGraph, value: int, runs: Runs, whole_rows: bool) -> bool:
    width, length = runs.columns.shape
    ends_row = width == 1 < length and Origin.ACCUMULATORS in graph.origins[value]
    return bool(runs.axes) or (ends_row and not whole_rows)


def reduce(graph: EpilogueGraph, reduction: str, value: int, runs: Runs, whole_rows: bool) -> int:
    """`value` is int64, fp32 or fp64. With `whole_rows`, a reduction over all columns stays within its group."""
    (width, length), is_total = runs.columns.shape, _is_total(graph, value, runs, whole_rows)
    if is_total and (width == 1 or length == 1 or runs.columns[1, 0] < runs.columns[0, 1]):  # it crosses the groups
        value = graph.gather([value], runs.columns.T.ravel().tolist())
    else:
        value = reduce_runs(graph, reduction, graph.gather([value], runs.columns.ravel().tolist()), length)
    return graph.add_total(Total(value, reduction, runs.spans, runs.axes, width)) if is_total else value


def reduce_row_groups(graph: EpilogueGraph, reduction: str, value: int, runs: Runs, groups: RowGroups) -> int:
    """Over each group of rows, and over any runs of columns."""
    if Origin.ROW_TOTAL in graph.origins[value]:
        raise NeedsWholeRows
    if runs.axes != (groups.inner,) or Origin.ACCUMULATORS not in graph.origins[value]:
        raise Refusal("only the op's own result has groups of rows, within each of its matrices; do this outside")
    by_columns = reduce_runs(
        graph, reduction, graph.gather([value], runs.columns.ravel().tolist()), runs.columns.shape[1]
    )
    return reduce_rows(graph, reduction, by_columns, groups.size)


def in_plain_rows(graph: EpilogueGraph, value: int, runs: Runs, groups: RowGroups, whole_rows: bool) -> Runs:
    """With the axes of the op's result. No later kernel reads a value that has one element for each group of rows."""
    if not (groups.size and _is_total(graph, value, runs, whole_rows)):
        return runs
    if not runs.axes and groups.inner not in runs.spans:
        raise NeedsWholeRows
    return runs._replace(spans=groups.without_inner(runs.spans), axes=groups.without_inner(runs.axes))


def first_extreme(graph: EpilogueGraph, reduction: str, value: int, runs: Runs, whole_rows: bool) -> tuple[int, int]:
    """The "max" or "min" of each run, and the index of the first element that has it. NaN beats all, as in torch."""
    width, length = runs.columns.shape
    terms = graph.gather([value], runs.columns.ravel().tolist())
    dtype = graph.node_of(value).dtype
    wide = graph.cast(terms, computed_in(dtype) if dtype.is_floating_point else torch.int64)
    if not _is_total(graph, value, runs, whole_rows):
        return first_extreme_of_runs(graph, reduction, wide, length)
    if not runs.in_order or min(width, length) > 1:
        raise Refusal("its index would count across both rows and parts of rows; take it along one axis")

    def total(terms: int, reduction: str | None) -> int:
        return graph.add_total(Total(terms, reduction, runs.spans, runs.axes, width))

    def emit(op: str, *operands: int) -> int:
        return graph.emit(op, torch.int64, *operands)

    extreme, axes = total(wide, reduction), graph.axes_from_end(runs.axes)
    if dtype.itemsize == 8 or (axes and length > 1):
        # The value and the index do not fit one word, so a second pass looks for the extreme among the stored values.
        stored = graph.add_total(Total(wide, None, runs.spans, (), graph.widths[wide]))
        is_nan, is_equal = (graph.emit(op, torch.bool, stored, x) for op, x in (("ne", stored), ("eq", extreme)))
        found = graph.emit("bitwise_or", torch.bool, is_nan, is_equal)
        return extreme, total(
            emit("where", found, graph.index(axes, length), graph.const(2**63 - 1, torch.int64)), "amin"
        )

    # One maximum finds both: the value's rank is in the high word, and in the low one an earlier index is larger.
    if dtype.is_floating_point:
        signed = graph.emit("detach", torch.float32, wide)
        if reduction == "min":
            signed = graph.emit("mul", torch.float32, signed, graph.const(-1, torch.float32))
        rank = graph.cast(graph.emit("ordinal", torch.int32, signed), torch.int64)
    else:
        rank = wide if reduction == "max" else emit("sub", graph.const(-1, torch.int64), wide)
    low_word = graph.const(_LOW_WORD, torch.int64)
    earliness = emit("bitwise_and", emit("sub", low_word, graph.index(axes, length, torch.int32)), low_word)
    key = total(emit("bitwise_or", emit("mul", rank, graph.const(_LOW_WORD + 1, torch.int64)), earliness), "amax")
    return extreme, emit("sub", low_word, emit("bitwise_and", key, low_word))
