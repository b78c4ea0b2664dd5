"""Sorts a router's choices by expert, and sums the experts' rows back into their tokens. Both repeat to the bit.

A choice is one entry of the (tokens, top_k) index. Sorted, it is one row of the experts' products. A choice whose index
names no expert sorts last, and has no position.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..language import StoreStage, View, make_tile_iterator, make_tile_scheduler, store_tile
from ..language.ordering import await_earlier_kernels
from ..language.view import pointers_at
from .gemm.grouped_scheduler import group_bounds
from .pointwise import tile_coordinates

_PROGRAMS_AT_ONCE = tl.constexpr(16)
_ROWS_AT_ONCE = tl.constexpr(8)  # loads in flight


class Choices(NamedTuple):
    """A program takes `share` of the `total` choices, `chunk` at a time. `bins` exceeds the number of `experts`.

    Each expert gets a `multiple` of so many rows, out of `rows` for all. Spare rows have token -1 and weight 0.
    """

    chosen: View
    top_k: Any
    total: Any
    experts: Any
    share: Any
    chunk: int
    bins: int
    multiple: int
    rows: Any


class SortedChoices(NamedTuple):
    """Where the sort writes: each expert's end, each row's token and weight, and each choice's row or -1."""

    offsets: Any
    tokens: Any
    weights: Any
    positions: Any


@triton.jit
def _load_choices(view: View, choices: Choices, numbers: tl.tensor, other: tl.tensor) -> tl.tensor:
    pointers = pointers_at(view, (numbers // choices.top_k, numbers % choices.top_k))
    return tl.load(pointers, numbers < choices.total, other)


@triton.jit
def _experts_of(choices: Choices, numbers: tl.tensor) -> tl.tensor:
    chosen = _load_choices(choices.chosen, choices, numbers, -1)
    return tl.where((chosen >= 0) & (chosen < choices.experts), chosen, choices.experts).to(tl.int32)


@triton.jit
def count_choices(choices: Choices, counts: tl.tensor, routing: SortedChoices) -> None:
    """Each program writes a row of `counts`: how often its share chooses each expert."""
    await_earlier_kernels()
    first, found = tl.program_id(0) * choices.share, tl.zeros((choices.bins,), tl.int32)
    for start in range(first, first + choices.share, choices.chunk):
        found += tl.histogram(_experts_of(choices, start + tl.arange(0, choices.chunk)), choices.bins)
    tl.store(counts + tl.program_id(0) * choices.bins + tl.arange(0, choices.bins), found)
    if choices.multiple > 1:
        for row in range(tl.program_id(0) * choices.chunk, choices.rows, tl.num_programs(0) * choices.chunk):
            rows = row + tl.arange(0, choices.chunk)
            tl.store(routing.tokens + rows, -1, rows < choices.rows)
            tl.store(routing.weights + rows, 0.0, rows < choices.rows)


@triton.jit
def _totals(counts: tl.tensor, bins: tl.constexpr) -> tl.tuple:
    """Each expert's choices in all programs, and in those before this one."""
    tile: tl.constexpr = (_PROGRAMS_AT_ONCE, bins)
    rows = make_tile_iterator(counts, (tl.num_programs(0), bins), (bins, 1), (0, 0), tile, 0, overhang="end,none")
    total, earlier = tl.zeros(tile, tl.int32), tl.zeros(tile, tl.int32)
    for _ in range(rows.tiles()):
        part = rows.load(other=0)
        total, earlier = total + part, earlier + tl.where(rows.indices(0) < tl.program_id(0), part, 0)
        rows = rows.next()
    return tl.sum(total, 0), tl.sum(earlier, 0)


@triton.jit
def sort_choices(choices: Choices, counts: tl.tensor, weights: View, routing: SortedChoices) -> None:
    """A counting sort, which keeps the order of an expert's choices."""
    await_earlier_kernels()
    total, earlier = _totals(counts, choices.bins)
    total = tl.cdiv(total, choices.multiple) * choices.multiple
    ends, bins, within = tl.cumsum(total), tl.arange(0, choices.bins), tl.arange(0, choices.chunk)
    if tl.program_id(0) == 0:
        tl.store(routing.offsets + bins, ends, bins < choices.experts)
    first, next_rows = tl.program_id(0) * choices.share, ends - total + earlier
    for start in range(first, first + choices.share, choices.chunk):
        numbers = start + within
        experts, inside = _experts_of(choices, numbers), numbers < choices.total
        is_ahead = (experts[None, :] == experts[:, None]) & (within[None, :] < within[:, None])
        rows = tl.gather(next_rows, experts, 0) + tl.sum(is_ahead.to(tl.int32), 1)
        tl.store(routing.positions + numbers, tl.where(experts < choices.experts, rows, -1), inside)
        tl.store(routing.tokens + rows, numbers // choices.top_k, inside)
        tl.store(routing.weights + rows, _load_choices(weights, choices, numbers, 0.0), inside)
        next_rows += tl.histogram(experts, choices.bins)


@triton.jit
def align_groups(
    offsets: View,
    groups: tl.tensor,
    length: tl.tensor,
    aligned: tl.tensor,
    rows: tl.tensor,
    multiple: tl.constexpr,
    bins: tl.constexpr,
) -> None:
    """Give each group a `multiple` of so many rows. A program lists where that many come from, or -1 for spare ones."""
    await_earlier_kernels()
    numbers = tl.arange(0, bins)
    starts, ends = group_bounds(offsets, groups, length, numbers)
    sizes = tl.where(numbers < groups, tl.cdiv(ends - starts, multiple) * multiple, 0)
    aligned_ends = tl.cumsum(sizes)
    if tl.program_id(0) == 0:
        tl.store(aligned + numbers, aligned_ends, numbers < groups)
    first, within = tl.program_id(0) * multiple, tl.arange(0, multiple)
    is_own = (aligned_ends - sizes <= first) & (first < aligned_ends)
    sources = first + tl.sum(tl.where(is_own, starts - (aligned_ends - sizes), 0)) + within
    tl.store(rows + first + within, tl.where(sources < tl.sum(tl.where(is_own, ends, 0)), sources, -1))


@triton.jit
def sum_rows(
    source: View,
    source_rows: tl.tensor,
    positions: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    stage: StoreStage,
    terms: tl.constexpr,
    tile: tl.constexpr,
    accumulator: tl.constexpr,
) -> None:
    """Row `i` of the accumulator is the sum of the source's rows `positions[i]`, but for those outside the source."""
    await_earlier_kernels()
    _, row, column = make_tile_scheduler((m, n), tile, group=1).place(tl.program_id(0))
    coordinates = tile_coordinates(row, column, m, n, tile)
    rows, total = coordinates[2], tl.zeros(tile, accumulator)
    for term in tl.range(terms, loop_unroll_factor=_ROWS_AT_ONCE):
        corner = (tl.load(positions + rows * terms + term, rows < m, -1), column * tile[1])
        tiles = make_tile_iterator(source.pointer, (source_rows, n), source.strides, corner, (1, tile[1]), 1)
        total += tiles.load().to(accumulator)
    store_tile(stage, coordinates, (total,))
