"""Kernels for copies whose source and result have different layouts. Each keeps its accesses 16 bytes wide.

Those with a `stage` take casts and elementwise epilogues. Every tile has two axes: with three, the order in which
lanes cover them differs between versions of Triton.
"""

import triton
import triton.language as tl

from ..language import StoreStage, View, make_tile_iterator, make_tile_scheduler, store_tile
from ..language.iterator import view_iterator
from ..language.view import pointers_at
from .pointwise import indices, tile_coordinates
from .registers import deinterleave, interleave, shifted


@triton.jit
def transpose(
    source: View, batch: tl.tuple, m: tl.tensor, n: tl.tensor, stage: StoreStage, tile: tl.constexpr, fold: tl.constexpr
) -> None:
    """Copy a source that is contiguous down the rows to a result that is contiguous along the columns.

    Each lane loads from `fold` neighbouring columns, so it can pack them before they cross shared memory.
    """
    matrix, row, column = make_tile_scheduler((m, n), tile, batch, 1).place(tl.program_id(0))
    offset = (row.to(m.dtype) * tile[0], indices(column, n, tile[1] // fold)[None, :] * fold)
    tiles = view_iterator(source, matrix, (m, n), offset, (tile[0], 1), 1, "end")
    parts: tl.tuple = ()
    for part in tl.static_range(fold):
        parts += (tiles.load_halo(1, part, other=None),)
    store_tile(stage, matrix + tile_coordinates(row, column, m, n, tile), (interleave(parts),))


@triton.jit
def move_runs(
    source: View, batch: tl.tuple, layers: tl.tensor, m: tl.tensor, stage: StoreStage, tile: tl.constexpr
) -> None:
    """Reorder short contiguous runs. In the source they are adjacent along `layers`, and in the result along `m`."""
    matrix, layer, row = make_tile_scheduler((layers, m), tile, batch, 1).place(tl.program_id(0))
    runs = tl.arange(0, tile[0] * tile[1])[:, None]
    depths, rows = layer.to(layers.dtype) * tile[0] + runs // tile[1], row.to(m.dtype) * tile[1] + runs % tile[1]
    extent = (stage.extent[-5], stage.extent[-2], stage.extent[-1])  # the stage's, so that one mask serves both
    tiles = view_iterator(source, matrix, extent, (depths, rows, 0), (1, tile[2]), 2, "end")
    store_tile(stage, matrix + (depths, layer, row, rows, tiles.indices(2)), (tiles.load(other=None),))


@triton.jit
def split_channels(
    source: View,
    batch: tl.tuple,
    pixels: tl.tensor,
    stage: StoreStage,
    channels: tl.constexpr,
    lanes: tl.constexpr,
    vector: tl.constexpr,
) -> None:
    """Deinterleave a few channels into planes. A lane loads `vector` whole pixels and sorts them in its registers."""
    matrix, row, block = make_tile_scheduler((1, pixels), (1, lanes * vector), batch, 1).place(tl.program_id(0))
    first = indices(block, pixels, lanes)[:, None] * vector
    extent, strides = (pixels, channels * vector), (channels, 1)  # a row is `vector` pixels, from any pixel on
    tiles = make_tile_iterator(pointers_at(source, matrix), extent, strides, (first, 0), (1, vector), 1, overhang="end")
    elements = []
    for _ in tl.static_range(channels):
        elements += deinterleave(tiles.load(whole=True, other=None), vector)
        tiles = tiles.next()
    columns = indices(block, pixels, lanes * vector)
    for channel in tl.static_range(channels):
        plane = interleave(elements[channel::channels]).reshape(lanes * vector)
        store_tile(stage, matrix + (row, block, row + channel, columns), (plane,))


@triton.jit
def merge_channels(
    source: View,
    batch: tl.tuple,
    pixels: tl.tensor,
    stage: StoreStage,
    channels: tl.constexpr,
    lanes: tl.constexpr,
    vector: tl.constexpr,
) -> None:
    """Interleave a few planes, the reverse of `split_channels`. To the store stage, an image is one row."""
    matrix, row, block = make_tile_scheduler((1, pixels), (1, lanes * vector), batch, 1).place(tl.program_id(0))
    first, steps = indices(block, pixels, lanes)[:, None] * vector, tl.arange(0, vector)[None, :]
    tiles = view_iterator(source, matrix, (channels, pixels), (0, first), (1, vector), 0, "end")
    planes: tl.tuple = ()
    for _ in tl.static_range(channels):
        planes += (deinterleave(tiles.load(whole=True, other=None), vector),)
        tiles = tiles.next()
    elements = []
    for pixel in tl.static_range(vector):
        elements += [plane[pixel] for plane in planes]
    for part in tl.static_range(channels):
        values = interleave(elements[part * vector : (part + 1) * vector])
        store_tile(stage, matrix + (row, block, row, first * channels + part * vector + steps), (values,))


@triton.jit
def _load_unaligned(
    base: tl.tensor, starts: tl.tensor, extent: tl.tuple, offset: tl.tuple, words: tl.constexpr
) -> tl.tensor:
    """Load words of rows that start at any byte. A lane loads the two aligned vectors that hold its 16 bytes."""
    # Counted in words from an aligned origin, so that the compiler can tell that every row's address is aligned.
    origin = base.to(tl.int64) & -16
    distance = starts.to(tl.int64) - origin
    skew = (distance & 15).to(tl.int32)
    aligned = tl.multiple_of(origin.to(tl.pointer_type(tl.uint32)), 16) + (distance >> 4 << 2)
    covering = (skew + extent[1] + 15) >> 4 << 2  # the words of the vectors that hold a byte of the row
    vectors = make_tile_iterator(aligned, (extent[0], covering), (0, 1), offset, (1, words), 0, overhang="end")
    low, high = vectors.load(other=None), vectors.clear_mask(skew == 0).load_halo(1, 4, other=None)
    return interleave(shifted(deinterleave(low, 4) + deinterleave(high, 4), skew))


@triton.jit
def realign(
    source: View,
    source_bytes: tl.tensor,
    target: View,
    batch: tl.tuple,
    m: tl.tensor,
    row_bytes: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Copy rows of bytes that start anywhere to rows of 32-bit words that start, and end, at multiples of 16 bytes.

    `tile` counts rows and vectors. Where a vector might reach past the source's last byte, the tile goes by bytes.
    """
    matrix, row, column = make_tile_scheduler((m, row_bytes), (tile[0], tile[1] * 16), batch, 1).place(tl.program_id(0))
    rows, words = indices(row, m, tile[0])[:, None], indices(column, row_bytes, tile[1] * 4)[None, :]
    starts, targets = pointers_at(source, matrix + (rows,)), pointers_at(target, matrix + (rows,))
    last_row = pointers_at(source, matrix + (tl.minimum((row.to(m.dtype) + 1) * tile[0], m) - 1,))
    end = last_row + tl.minimum((column.to(row_bytes.dtype) + 1) * (tile[1] * 16), row_bytes)
    if (end + 16).to(tl.int64) <= (source.pointer + source_bytes).to(tl.int64):
        offset = (rows, column.to(row_bytes.dtype) * (tile[1] * 4))
        values = _load_unaligned(source.pointer, starts, (m, row_bytes), offset, tile[1] * 4)
        tl.store(targets + words, values, (rows < m) & (words // 4 * 16 < row_bytes))
    else:
        for byte in range(4):
            tiles = view_iterator(source, matrix, (m, row_bytes - byte), (rows, words * 4), (), 1, "end")
            place = targets.to(starts.dtype) + words * 4 + byte
            tl.store(place, tiles.add_pointer_offset(byte).load(other=None), tiles.get_mask())


@triton.jit
def _copy_edge(source: View, target: View, matrix: tl.tuple, extent: tl.tuple, place: tl.tuple) -> None:
    tl.store(pointers_at(target, matrix + place), view_iterator(source, matrix, extent, place, (), 1, "none").load())


@triton.jit
def transpose_to_odd_rows(
    source: View, target: View, batch: tl.tuple, m: tl.tensor, n: tl.tensor, tile: tl.constexpr
) -> None:
    """Transpose unsigned integers of up to 4 bytes, where the result's rows start anywhere.

    A lane gathers one row of the tile and one vector more, and stores the part that is aligned in the result. The
    last tiles move back inside the matrix and write some elements again, so nothing is masked.
    """
    size: tl.constexpr = source.pointer.dtype.element_ty.primitive_bitwidth // 8
    vector: tl.constexpr = 16 // size
    matrix, row, column = make_tile_scheduler((m, n - vector), tile, batch, 1).place(tl.program_id(0))
    rows = tl.minimum(row.to(m.dtype) * tile[0], m - tile[0]) + tl.arange(0, tile[0])[:, None]
    last = n - vector - tile[1]
    first = tl.minimum(column.to(n.dtype) * tile[1], last)
    columns = view_iterator(source, matrix, (m, n), (rows, first), (), 1, "none")
    words: tl.tuple = ()
    for _ in tl.static_range((tile[1] + vector) * size // 4):
        word = tl.zeros(rows.shape, tl.uint32)
        for part in tl.static_range(4 // size):
            word |= columns.load().to(tl.uint32) << 8 * size * part
            columns = columns.add_pointer_offset(source.strides[-1])  # `next` would multiply out each address
        words += (word,)

    start = pointers_at(target, matrix + (rows, first)).to(tl.int64)
    skew = (-start & 15).to(tl.int32)
    aligned = (start + skew).to(tl.pointer_type(tl.uint32)) + tl.arange(0, tile[1] * size // 4)[None, :]
    # The hint goes on the sum. On the addresses alone, it crashes Triton 3.6 when they turn out to be all the same.
    tl.store(tl.multiple_of(aligned, (4, 16)), interleave(shifted(words, skew)))

    # What lies before a row's first whole vector, and after its last.
    if first == 0:
        _copy_edge(source, target, matrix, (m, n), (rows, tl.arange(0, vector)[None, :]))
    if first == last:
        _copy_edge(source, target, matrix, (m, n), (rows, n - vector + tl.arange(0, vector)[None, :]))
