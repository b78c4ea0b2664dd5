"""Loaders that gather an operand's rows through an index, so that the permuted operand never exists.

TMA cannot gather on Hopper. There a whole warpgroup produces, and each of its lanes copies 16 bytes at a time.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ...language import View
from ...language.iterator import TileIterator
from ...runtime.frontend import aggregate
from ...runtime.gluon import async_load
from .loaders import masked_a_tiles, masked_b_tiles
from .pipeline import PanelBuffer
from .schedulers import WorkTile


class Gathered(NamedTuple):
    """A matrix whose slice `i` along `axis` is row `indices[i]` of a source, which has `last_row` and `columns`.

    The `view` has stride 0 along that axis. Indices outside the source are moved to its nearest row. `columns`
    may be None if no tile overhangs them.
    """

    view: View
    axis: int
    indices: Any
    row_stride: Any
    last_row: Any
    columns: Any


@triton.jit
def _source_rows(operand: Gathered, positions: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The index at these positions, unchecked. From `end` on it is 0."""
    return tl.load(operand.indices + positions, positions < end, 0)


@triton.jit
def _row_offsets(operand: Gathered, rows: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(rows, 0), operand.last_row) * operand.row_stride


@aggregate
class GatheringTileIterator:
    """The portable kernel's: `tiles` gives the masks, and the addresses within a row."""

    operand: Gathered
    tiles: TileIterator

    @triton.jit
    def whole_tiles(self) -> tl.tensor:
        return self.tiles.whole_tiles()

    @triton.jit
    def remaining(self) -> tl.tensor:
        return self.tiles.remaining()

    @triton.jit
    def load(self, whole: tl.constexpr = False) -> tl.tensor:
        positions, end = self.tiles.indices(self.operand.axis), self.tiles.block.shape[self.operand.axis]
        offsets = _row_offsets(self.operand, _source_rows(self.operand, positions, end))
        return tl.load(self.tiles.pointers() + offsets, self.tiles.get_mask(whole), 0.0)

    @triton.jit
    def next(self) -> "GatheringTileIterator":
        return GatheringTileIterator(self.operand, self.tiles.next())


@triton.jit
def gathered_a_tiles(
    a: Gathered, work: WorkTile, m: tl.tensor, tile: tl.constexpr, layout: tl.constexpr
) -> GatheringTileIterator:
    return GatheringTileIterator(a, masked_a_tiles(a.view, work, m, tile, layout))


@triton.jit
def gathered_b_tiles(
    b: Gathered, work: WorkTile, n: tl.tensor, tile: tl.constexpr, layout: tl.constexpr
) -> GatheringTileIterator:
    return GatheringTileIterator(b, masked_b_tiles(b.view, work, n, tile, layout))


@gluon.constexpr_function
def _copy_layout(warps: int) -> gl.BlockedLayout:
    """Eight lanes share a cache line of 16-bit elements, and each keeps to as few rows as it can."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def _rows_from(buffer: PanelBuffer, first: gl.tensor, end: gl.tensor) -> gl.tensor:
    """The source's rows that fill a stage."""
    steps = gl.arange(0, buffer.operands.shape[1], gl.SliceLayout(1, _copy_layout(gl.num_warps())))
    return _source_rows(buffer.panel.gathered, first + steps, end)


@gluon.jit
def _copy_rows(
    buffer: PanelBuffer,
    offsets: gl.tensor,
    wanted: gl.tensor,
    column: gl.tensor,
    stage: gl.tensor,
    full: gl.shared_memory_descriptor,
) -> None:
    """Start copying the `wanted` rows into a stage, with zeros for the rest. Each lane arrives at `full` when done."""
    steps = gl.arange(0, buffer.operands.shape[2], gl.SliceLayout(0, _copy_layout(gl.num_warps())))[None, :]
    pointers = buffer.panel.gathered.view.pointer + column + offsets[:, None] + steps
    inside = True if buffer.panel.gathered.columns is None else steps < buffer.panel.gathered.columns - column
    mask = gl.broadcast(gl.to_tensor(wanted & inside), pointers)[0]
    async_load(buffer.operands.index(stage), pointers, mask, cache_modifier=".cg")
    async_copy.mbarrier_arrive(full, increment_count=False)


@aggregate
class AlongRowsIterator:
    """Walks along K through one set of gathered rows, whose `offsets` it holds."""

    buffer: PanelBuffer
    offsets: gl.tensor
    k: gl.tensor
    remaining_tiles: gl.tensor

    @gluon.jit
    def tiles(self) -> gl.tensor:
        return self.remaining_tiles

    @gluon.jit
    def load(self, stage: gl.tensor, full: gl.shared_memory_descriptor) -> None:
        _copy_rows(self.buffer, self.offsets, True, gl.multiple_of(self.k, 8), stage, full)

    @gluon.jit
    def next(self) -> "AlongRowsIterator":
        k = self.k + self.buffer.operands.shape[2]
        return AlongRowsIterator(self.buffer, self.offsets, k, self.remaining_tiles - 1)


@aggregate
class AcrossRowsIterator:
    """Walks along a gathered K. It loads the index a step ahead, or the producer would wait for it at every step."""

    buffer: PanelBuffer
    rows: gl.tensor
    next_rows: gl.tensor
    column: gl.tensor
    k: gl.tensor
    k_end: gl.tensor
    remaining_tiles: gl.tensor

    @gluon.jit
    def tiles(self) -> gl.tensor:
        return self.remaining_tiles

    @gluon.jit
    def load(self, stage: gl.tensor, full: gl.shared_memory_descriptor) -> None:
        wanted = gl.arange(0, self.rows.shape[0], self.rows.type.layout)[:, None] < self.k_end - self.k
        offsets = _row_offsets(self.buffer.panel.gathered, self.rows)
        _copy_rows(self.buffer, offsets, wanted, gl.multiple_of(self.column, 8), stage, full)

    @gluon.jit
    def next(self) -> "AcrossRowsIterator":
        k = self.k + self.rows.shape[0]
        later = _rows_from(self.buffer, k + self.rows.shape[0], self.k_end)
        return AcrossRowsIterator(
            self.buffer, self.next_rows, later, self.column, k, self.k_end, self.remaining_tiles - 1
        )


@gluon.jit
def _across_rows(buffer: PanelBuffer, work: WorkTile, start: gl.tensor) -> AcrossRowsIterator:
    rows = _rows_from(buffer, work.k_start, work.k_end)
    later = _rows_from(buffer, work.k_start + rows.shape[0], work.k_end)
    return AcrossRowsIterator(buffer, rows, later, start + buffer.panel.start, work.k_start, work.k_end, work.k_tiles)


@gluon.jit
def copied_a_tiles(a: PanelBuffer, work: WorkTile) -> AlongRowsIterator | AcrossRowsIterator:
    if a.panel.k_major:
        offsets = _row_offsets(a.panel.gathered, _rows_from(a, work.row, work.row_end))
        return AlongRowsIterator(a, offsets, work.k_start, work.k_tiles)
    else:
        return _across_rows(a, work, work.row)


@gluon.jit
def copied_b_tiles(b: PanelBuffer, work: WorkTile) -> AcrossRowsIterator:
    return _across_rows(b, work, work.column)
