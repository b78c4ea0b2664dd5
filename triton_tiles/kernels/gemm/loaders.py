"""Loaders: iterators that walk an operand along K for one work tile. Each has `tiles`, `load` and `next`.

The portable kernel's are the predicated tile iterator, whose `load` returns the tile. TMA's `load` starts a copy into
a stage of the pipeline, and the hardware does the masking.
"""

from typing import Any

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...language import View, make_tile_iterator
from ...language.iterator import TileIterator
from ...language.view import pointers_at
from ...runtime import ptx
from ...runtime.frontend import aggregate, is_tuple, length
from ...runtime.gluon import tma_load
from .pipeline import Link, PanelBuffer
from .schedulers import WorkTile
from .shared_memory import block_at, ragged_block_at


@triton.jit
def _strides(operand: View, layout: tl.constexpr) -> tl.tuple | tl.tensor:
    """The iterator's strides. An interleaved operand has just one: from one group to the next."""
    return operand.strides[-2:] if layout is None else operand.strides[layout.strided_axis - 2]


@triton.jit
def masked_a_tiles(a: View, work: WorkTile, m: tl.tensor, tile: tl.constexpr, layout: tl.constexpr) -> TileIterator:
    start, extent, offset = pointers_at(a, work.operand_batch), (m, work.k_end), (work.row, work.k_start)
    return make_tile_iterator(start, extent, _strides(a, layout), offset, (tile[0], tile[2]), 1, layout)


@triton.jit
def masked_b_tiles(b: View, work: WorkTile, n: tl.tensor, tile: tl.constexpr, layout: tl.constexpr) -> TileIterator:
    start, extent, offset = pointers_at(b, work.operand_batch), (work.k_end, n), (work.k_start, work.column)
    return make_tile_iterator(start, extent, _strides(b, layout), offset, (tile[2], tile[1]), 0, layout)


@aggregate
class TmaTileIterator:
    """Walks a panel along K from (`start`, `k`). Like the predicated iterator, it never changes."""

    buffer: Any  # a `PanelBuffer`, or a `PackedBuffer`
    batch: gl.tuple
    start: gl.tensor
    k: gl.tensor
    remaining_tiles: gl.tensor

    @gluon.jit
    def tiles(self) -> gl.tensor:
        """How many tiles remain."""
        return self.remaining_tiles

    @gluon.jit
    def load(self, stage: gl.tensor, full: gl.shared_memory_descriptor) -> None:
        """Start copying the current tile into a stage, with zeros outside the matrix. Its bytes count at `full`."""
        for index in gl.static_range(length(self.buffer.panel.descriptors)):
            self.load_block(self.buffer.panel.descriptors[index], index, self.k, stage, full)

    @gluon.jit
    def load_block(
        self, source: gl.tensor, index: gl.constexpr, k: gl.tensor, stage: gl.tensor, full: gl.shared_memory_descriptor
    ) -> None:
        """One descriptor's part of the panel. Along a strided axis, one box may span several blocks."""
        count: gl.constexpr = self.buffer.blocks_per_stage
        own: gl.constexpr = count // length(self.buffer.panel.descriptors)
        for piece in gl.static_range(1 if self.buffer.panel.k_major else own):
            start = self.start + piece * self.buffer.blocks.shape[-1]
            row, column = (start, k) if self.buffer.panel.k_major else (k, start)
            target = self.buffer.blocks.index(stage * count + index + piece)
            if not is_tuple(source):
                tma_load(source, block_at(source, self.batch, row, column), full, target)
            else:  # a `Multicast`
                at, sharers = block_at(source.descriptor, self.batch, row, column), self.buffer.sharers
                if sharers.count == 1:
                    tma_load(source.descriptor, at, full, target)
                    ptx.sync_warp()
                elif self.remaining_tiles & (sharers.count - 1) == sharers.turn:
                    place = self.buffer.addresses_of(stage * count + index + piece, stage)
                    ptx.multicast_load(source.parameter, at, *place, sharers.mask, target)
                    ptx.sync_warp()

    @gluon.jit
    def next(self) -> "TmaTileIterator":
        depth: gl.constexpr = self.buffer.blocks.shape[-1 if self.buffer.panel.k_major else -2]
        return TmaTileIterator(self.buffer, self.batch, self.start, self.k + depth, self.remaining_tiles - 1)


@gluon.jit
def tma_a_tiles(a: PanelBuffer, work: WorkTile) -> TmaTileIterator:
    return TmaTileIterator(a, work.operand_batch, work.row + a.panel.start, work.k_start, work.k_tiles)


@gluon.jit
def tma_b_tiles(b: PanelBuffer, work: WorkTile) -> TmaTileIterator:
    return TmaTileIterator(b, work.operand_batch, work.column + b.panel.start, work.k_start, work.k_tiles)


_OUTSIDE = gl.constexpr(-256)  # along K, by more than any block's depth


@aggregate
class ChainedTileIterator:
    """Walks along K through a panel's own operand, and then through each of its links."""

    first: TmaTileIterator

    @gluon.jit
    def tiles(self) -> gl.tensor:
        return self.first.tiles()

    @gluon.jit
    def load(self, stage: gl.tensor, full: gl.shared_memory_descriptor) -> None:
        if self.first.k < self.first.buffer.panel.links[0].k_start:
            self.first.load(stage, full)
        else:
            self.load_link(0, stage, full)

    @gluon.jit
    def load_link(self, number: gl.constexpr, stage: gl.tensor, full: gl.shared_memory_descriptor) -> None:
        """From link `number`, or a later one."""
        if number + 1 == length(self.first.buffer.panel.links):  # noqa: SIM114 - this one is decided when compiling
            self.load_blocks(self.first.buffer.panel.links[number], stage, full)
        elif self.first.k < self.first.buffer.panel.links[number + 1].k_start:
            self.load_blocks(self.first.buffer.panel.links[number], stage, full)
        else:
            self.load_link(number + 1, stage, full)

    @gluon.jit
    def load_blocks(self, link: Link, stage: gl.tensor, full: gl.shared_memory_descriptor) -> None:
        for index in gl.static_range(length(link.descriptors)):
            k = gl.to_tensor(_OUTSIDE) if link.absent[index] else self.first.k - link.k_start
            self.first.load_block(link.descriptors[index], index, k, stage, full)

    @gluon.jit
    def next(self) -> "ChainedTileIterator":
        return ChainedTileIterator(self.first.next())


@gluon.jit
def chained_a_tiles(a: PanelBuffer, work: WorkTile) -> ChainedTileIterator:
    return ChainedTileIterator(tma_a_tiles(a, work))


@gluon.jit
def chained_b_tiles(b: PanelBuffer, work: WorkTile) -> ChainedTileIterator:
    return ChainedTileIterator(tma_b_tiles(b, work))


@aggregate
class RaggedTileIterator:
    """Walks along one group's part of K, and reads zeros from `k_end` on."""

    whole: TmaTileIterator
    k_end: gl.tensor

    @gluon.jit
    def tiles(self) -> gl.tensor:
        return self.whole.tiles()

    @gluon.jit
    def load(self, stage: gl.tensor, full: gl.shared_memory_descriptor) -> None:
        sources = self.whole.buffer.panel.descriptors
        for index in gl.static_range(len(sources)):
            at = ragged_block_at(sources[index], self.whole.k, self.k_end, self.whole.start)
            tma_load(sources[index], at, full, self.whole.buffer.blocks.index(stage * len(sources) + index))

    @gluon.jit
    def next(self) -> "RaggedTileIterator":
        return RaggedTileIterator(self.whole.next(), self.k_end)


@gluon.jit
def ragged_a_tiles(a: PanelBuffer, work: WorkTile) -> RaggedTileIterator:
    return RaggedTileIterator(tma_a_tiles(a, work), work.k_end)


@gluon.jit
def ragged_b_tiles(b: PanelBuffer, work: WorkTile) -> RaggedTileIterator:
    return RaggedTileIterator(tma_b_tiles(b, work), work.k_end)
