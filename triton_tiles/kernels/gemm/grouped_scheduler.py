"""The scheduler of a grouped product, and the kernel that lists its work tiles.

Offsets on the device cut one axis of the product, the ragged axis, into groups. A small kernel turns them into a table
with an entry for each work tile, so that the product's own warps neither search nor divide.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...language import View
from ...language.ordering import await_earlier_kernels
from ...language.scheduler import TileScheduler
from ...runtime.frontend import aggregate
from .schedulers import WorkTile

M, N, K = map(tl.constexpr, range(3))
ENTRY_SIZE = tl.constexpr(8)  # int32s, of which a work tile has five
_GROUP, _TILE_ROW, _TILE_COLUMN, _START, _END = map(tl.constexpr, range(5))
_COUNT, LAST_OFFSET = tl.constexpr(0), tl.constexpr(1)  # in the table's first entry, which is its header

_TALLEST_BAND = tl.constexpr(16)  # rows of tiles, as in the persistent scheduler
_ENTRIES_AT_ONCE = tl.constexpr(256)


class WorkTable(NamedTuple):
    """The table of a product of shape `mnk`. Group number `groups` is what lies past the last offset.

    Every offset is a multiple of `multiple_of`.
    """

    entries: Any
    groups: Any
    mnk: tuple[Any, Any, Any]
    ragged_axis: int
    multiple_of: int = 1


@triton.jit
def _larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)


@triton.jit
def _element(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0))


@triton.jit
def group_bounds(offsets: View, groups: tl.tensor, length: tl.tensor, numbers: tl.tensor) -> tl.tuple:
    """Each group's start and end. An offset that falls gives an empty group, and one past the end is cut back."""
    pointers = offsets.pointer + numbers * offsets.strides[0]
    before = tl.load(pointers - offsets.strides[0], (numbers > 0) & (numbers <= groups), 0)
    starts = tl.minimum(tl.associative_scan(before, 0, _larger), length)
    given = tl.load(pointers, numbers < groups, length)
    return starts, tl.maximum(starts, tl.minimum(given, length))


@triton.jit
def _tile_counts(table: WorkTable, size: tl.tensor, tile: tl.constexpr) -> tl.tuple:
    """The rows and the columns of tiles in a group of this size."""
    rows = size if table.ragged_axis == M else table.mnk[M]
    columns = size if table.ragged_axis == N else table.mnk[N]
    return tl.cdiv(rows, tile[0]), tl.cdiv(columns, tile[1])


@triton.jit
def _back_and_forth(position: tl.tensor, count: tl.tensor, wave: tl.tensor) -> tl.tensor:
    """Reverse every other whole wave, so that the program with the longest tile of one has the shortest of the next."""
    first = position // wave * wave
    return tl.where((position // wave % 2 == 1) & (first + wave <= count), 2 * first + wave - 1 - position, position)


@triton.jit
def list_work_tiles(offsets: View, table: WorkTable, wave: tl.tensor, tile: tl.constexpr, block: tl.constexpr) -> None:
    """Program `g` writes the entries of group `g`. `block` exceeds the number of groups.

    Where K is ragged, tiles differ in length, and the longest go first: programs then finish together, and meanwhile
    stay in step, which keeps their operands in the L2 cache. `wave` programs take them in turn.
    """
    await_earlier_kernels()
    group, numbers = tl.program_id(0), tl.arange(0, block)
    starts, ends = group_bounds(offsets, table.groups, table.mnk[table.ragged_axis], numbers)
    start, end, sizes = _element(starts, group), _element(ends, group), ends - starts
    all_rows, all_columns = _tile_counts(table, sizes, tile)
    all_tiles = tl.where(numbers < tl.num_programs(0), all_rows * all_columns, 0)
    is_earlier = numbers < group
    if table.ragged_axis == K:
        is_earlier = (sizes > end - start) | (is_earlier & (sizes == end - start))
    first, count = tl.sum(tl.where(is_earlier, all_tiles, 0)), tl.sum(all_tiles)
    if group == 0:
        tl.store(table.entries + _COUNT, count)
        tl.store(table.entries + LAST_OFFSET, _element(starts, table.groups))

    rows, columns = _tile_counts(table, end - start, tile)
    for done in range(0, rows * columns, _ENTRIES_AT_ONCE):
        # Bands are of even height, since a flat last one would read all of the weight again for a few rows.
        order = TileScheduler((), rows, columns, tl.cdiv(rows, tl.cdiv(rows, _TALLEST_BAND)))
        index = tl.minimum(done + tl.arange(0, _ENTRIES_AT_ONCE), rows * columns - 1)
        _, tile_row, tile_column = order.place(index)
        position = _back_and_forth(first + index, count, wave) if table.ragged_axis == K else first + index
        fields = (group, tile_row, tile_column, start, end)
        for field in tl.static_range(len(fields)):
            tl.store(table.entries + (position + 1) * ENTRY_SIZE + field, fields[field])


@aggregate
class GroupedScheduler:
    """Reads work tiles from the table. Their one batch coordinate is the group. Past the table's end they are empty."""

    table: WorkTable
    start: tl.tensor
    stride: tl.tensor
    tile: tl.constexpr

    @triton.jit
    def end(self) -> tl.tensor:
        return tl.load(self.table.entries + _COUNT)

    @triton.jit
    def k_tiles(self, index: tl.tensor) -> tl.tensor:
        return self.work_tile(index).k_tiles

    @triton.jit
    def work_tile(self, index: tl.tensor) -> WorkTile:
        entry, is_listed = self.table.entries + (index + 1) * ENTRY_SIZE, index < self.end()
        group = tl.load(entry + _GROUP, is_listed, self.table.groups)
        tile_row, tile_column = tl.load(entry + _TILE_ROW, is_listed, 0), tl.load(entry + _TILE_COLUMN, is_listed, 0)
        start, end = tl.load(entry + _START, is_listed, 0), tl.load(entry + _END, is_listed, 0)
        if self.table.ragged_axis == M and self.table.multiple_of > 1:
            # It changes no value, but without it a transposed result is stored an element at a time.
            step: tl.constexpr = self.table.multiple_of
            start, end = start // step * step, end // step * step
        row, column = tile_row * self.tile[0], tile_column * self.tile[1]
        if self.table.ragged_axis == K:
            k_start, k_end = start, end
        else:
            # What belongs to no group sums nothing: its range of K is empty, and lies where TMA reads zeros.
            outside = (self.table.mnk[K] + self.tile[2] - 1) // self.tile[2] * self.tile[2]
            k_start = tl.where(group < self.table.groups, 0, outside)
            k_end = tl.where(group < self.table.groups, self.table.mnk[K], outside)
        k_tiles = tl.maximum((k_end - k_start + self.tile[2] - 1) // self.tile[2], 1)
        batch = (tl.minimum(group, self.table.groups - 1),)
        return WorkTile(
            batch,
            batch,
            tile_row,
            tile_column,
            row + start if self.table.ragged_axis == M else row,
            column + start if self.table.ragged_axis == N else column,
            k_start,
            k_end,
            k_tiles,
            end if self.table.ragged_axis == M else None,
            end if self.table.ragged_axis == N else None,
        )


@triton.jit
def make_grouped_scheduler(batch: tl.tuple, extent: tl.tuple, table: WorkTable, tile: tl.constexpr) -> GroupedScheduler:
    await_earlier_kernels()  # one of which writes the table
    return GroupedScheduler(table, tl.program_id(0), tl.num_programs(0), tile)
