"""Copies whose source and result lie differently in memory. Each shape of mismatch has a way to 16-byte accesses.

Those with a `stage` take casts and elementwise epilogues. Every tile has two axes: with three, the order in which
lanes cover them differs between versions of Triton.
"""

import triton
import triton.language as tl

from ..language import StoreStage, View, make_tile_scheduler, store_tile
from ..language.view import pointers_at, read
from .pointwise import indices, tile_coordinates
from .registers import deinterleave, interleave, shifted


@triton.jit
def transpose(
    source: View,
    batch: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    stage: StoreStage,
    tile: tl.constexpr,
    fold: tl.constexpr,
    group: tl.constexpr,
) -> None:
    """The source is contiguous down the rows, and the result along the columns.

    Each lane loads from `fold` neighbouring columns, so it can pack them before they cross shared memory.
    """
    matrix, row, column = make_tile_scheduler((m, n), tile, batch, group).place(tl.program_id(0))
    rows, columns = indices(row, m, tile[0])[:, None], indices(column, n, tile[1] // fold)[None, :] * fold
    plane = View(pointers_at(source, matrix), source.strides[-2:])
    parts: tl.tuple = ()
    for part in tl.static_range(fold):
        parts += (read(plane, (rows, columns + part), (m, n)),)
    store_tile(stage, matrix + tile_coordinates(row, column, m, n, tile), (interleave(parts),))


@triton.jit
def move_runs(
    batch: tl.tuple, layers: tl.tensor, m: tl.tensor, stage: StoreStage, tile: tl.constexpr, group: tl.constexpr
) -> None:
    """Both sides share a short contiguous run. The source's runs follow along `layers`, and the result's along `m`."""
    matrix, layer, row = make_tile_scheduler((layers, m), tile, batch, group).place(tl.program_id(0))
    runs = tl.arange(0, tile[0] * tile[1])[:, None]
    depths, rows = layer.to(layers.dtype) * tile[0] + runs // tile[1], row.to(m.dtype) * tile[1] + runs % tile[1]
    store_tile(stage, matrix + (depths, layer, row, rows, tl.arange(0, tile[2])[None, :]), ())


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
    """A few interleaved channels become planes. A lane loads `vector` whole pixels and sorts them in its registers."""
    matrix, row, block = make_tile_scheduler((1, pixels), (1, lanes * vector), batch, 1).place(tl.program_id(0))
    first = indices(block, pixels, lanes)[:, None] * vector
    pointers = pointers_at(source, matrix) + first * channels + tl.arange(0, vector)[None, :]
    elements = []
    for part in tl.static_range(channels):
        elements += deinterleave(tl.load(pointers + part * vector, first < pixels), vector)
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
    """The reverse of `split_channels`. To the store stage, the pixels and their channels are one row."""
    matrix, row, block = make_tile_scheduler((1, pixels), (1, lanes * vector), batch, 1).place(tl.program_id(0))
    first, steps = indices(block, pixels, lanes)[:, None] * vector, tl.arange(0, vector)[None, :]
    pointers = pointers_at(source, matrix) + first + steps
    planes: tl.tuple = ()
    for channel in tl.static_range(channels):
        planes += (deinterleave(tl.load(pointers + channel * source.strides[-1], first < pixels), vector),)
    elements = []
    for pixel in tl.static_range(vector):
        elements += [plane[pixel] for plane in planes]
    for part in tl.static_range(channels):
        values = interleave(elements[part * vector : (part + 1) * vector])
        store_tile(stage, matrix + (row, block, row, first * channels + part * vector + steps), (values,))


@triton.jit
def _word_pointers(addresses: tl.tensor, words: tl.tensor) -> tl.tensor:
    """A column of addresses that are multiples of 16, and a row of 32-bit words from there."""
    # The hint goes on the sum. On the addresses alone, it crashes Triton 3.6 when they turn out to be all the same.
    return tl.multiple_of(addresses.to(tl.pointer_type(tl.uint32)) + words, (4, 16))


@triton.jit
def _words_by_vectors(start: tl.tensor, words: tl.tensor, row_bytes: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """A lane loads the two aligned vectors that hold its 16 bytes, if each holds a byte of the row, and shifts."""
    skew = (start & 15).to(tl.int32)
    low = tl.load(_word_pointers(start - skew, words), inside)
    straddles = inside & (skew > 0) & (words // 4 * 16 + 16 - skew < row_bytes)
    high = tl.load(_word_pointers(start - skew + 16, words), straddles)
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
    """Rows of bytes that start anywhere go to rows of 32-bit words that start, and end, at multiples of 16 bytes.

    `tile` counts rows and vectors. Where a vector might reach past the source's last byte, the tile goes by bytes.
    """
    matrix, row, column = make_tile_scheduler((m, row_bytes), (tile[0], tile[1] * 16), batch, 1).place(tl.program_id(0))
    rows, words = indices(row, m, tile[0])[:, None], indices(column, row_bytes, tile[1] * 4)[None, :]
    starts, targets = pointers_at(source, matrix + (rows,)), pointers_at(target, matrix + (rows,))
    last_row = pointers_at(source, matrix + (tl.minimum((row.to(m.dtype) + 1) * tile[0], m) - 1,))
    end = last_row + tl.minimum((column.to(row_bytes.dtype) + 1) * (tile[1] * 16), row_bytes)
    if (end + 16).to(tl.int64) <= (source.pointer + source_bytes).to(tl.int64):
        inside = (rows < m) & (words // 4 * 16 < row_bytes)
        tl.store(targets + words, _words_by_vectors(starts.to(tl.int64), words, row_bytes, inside), inside)
    else:
        for byte in range(4):
            wanted = (rows < m) & (words * 4 + byte < row_bytes)
            place = targets.to(starts.dtype) + words * 4 + byte
            tl.store(place, tl.load(starts + words * 4 + byte, wanted), wanted)


@triton.jit
def _copy_edge(source: View, target: View, coordinates: tl.tuple) -> None:
    tl.store(pointers_at(target, coordinates), tl.load(pointers_at(source, coordinates)))


@triton.jit
def transpose_to_odd_rows(
    source: View, target: View, batch: tl.tuple, m: tl.tensor, n: tl.tensor, tile: tl.constexpr, group: tl.constexpr
) -> None:
    """A transpose of unsigned integers of up to 4 bytes, where the result's rows start anywhere.

    A lane gathers one row of the tile and one vector more, and stores the part that is aligned in the result. The
    last tiles move back inside the matrix and write some elements again, so nothing is masked.
    """
    size: tl.constexpr = source.pointer.dtype.element_ty.primitive_bitwidth // 8
    vector: tl.constexpr = 16 // size
    matrix, row, column = make_tile_scheduler((m, n - vector), tile, batch, group).place(tl.program_id(0))
    rows = tl.minimum(row.to(m.dtype) * tile[0], m - tile[0]) + tl.arange(0, tile[0])[:, None]
    last = n - vector - tile[1]
    first = tl.minimum(column.to(n.dtype) * tile[1], last)
    pointers = pointers_at(source, matrix + (rows, first))
    words: tl.tuple = ()
    for _ in tl.static_range((tile[1] + vector) * size // 4):
        word = tl.zeros(rows.shape, tl.uint32)
        for part in tl.static_range(4 // size):
            word |= tl.load(pointers).to(tl.uint32) << 8 * size * part
            pointers += source.strides[-1]
        words += (word,)

    start = pointers_at(target, matrix + (rows, first)).to(tl.int64)
    skew = (-start & 15).to(tl.int32)
    aligned = _word_pointers(start + skew, tl.arange(0, tile[1] * size // 4)[None, :])
    tl.store(aligned, interleave(shifted(words, skew)))

    # What lies before a row's first whole vector, and after its last.
    if first == 0:
        _copy_edge(source, target, matrix + (rows, tl.arange(0, vector)[None, :]))
    if first == last:
        _copy_edge(source, target, matrix + (rows, n - vector + tl.arange(0, vector)[None, :]))
