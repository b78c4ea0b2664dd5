"""Large filters on tensor cores, for images whose rows are contiguous and a column stride of 1.

Sliding a filter row along image rows is multiplying those rows by a banded matrix. The weight gradient is the
transposed product: the matrix that the band would receive, summed along each diagonal.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...language import StoreStage, View, make_tile_iterator, store_tile
from ...language.iterator import TileIterator, view_iterator
from ...language.view import pointers_at
from .direct import direct_sum, source_channel
from .registers import Images, filter_taps, repeated, unravel

# A band's columns are shifts of one another. With this many stored, each is one of them moved by whole vectors.
SHIFTS = tl.constexpr(8)


class Planes(NamedTuple):
    """How programs divide the work. The rows of one channel in all `images` images count as one tall matrix."""

    outer: tuple[Any, ...]  # the batch axes before the images'
    channels: Any
    images: Any
    row_tiles: Any
    column_tiles: Any


@triton.jit
def shift_filters(weight: View, sizes: tl.tuple, shifts: tl.tensor, window: tl.constexpr, band: tl.constexpr) -> None:
    """Fill (filters, filter rows, SHIFTS, band.length) with zero-padded filter rows, each copy one step further."""
    program = tl.program_id(0).to(tl.int64)
    shift, position = tl.arange(0, SHIFTS)[:, None], tl.arange(0, triton.next_power_of_2(band.length))[None, :]
    distance = band.first + position - (band.columns - SHIFTS) - shift
    reach = window.columns.before + (-distance if window.transposed else distance)
    taps = filter_taps(weight, unravel(program, sizes), (0, reach // window.columns.dilation), window, "none, both")
    taps = taps.clear_mask(reach % window.columns.dilation != 0)
    for row in tl.range(window.rows.taps, loop_unroll_factor=4):
        target = shifts + ((program * window.rows.taps + row) * SHIFTS + shift) * band.length + position
        tl.store(target, taps.advance(row).load(), position < band.length)


@triton.jit
def _gather_rows(
    images: Images, plane: tl.tuple, offset: tl.tuple, width: tl.constexpr, skipped: tl.tensor
) -> tl.tensor:
    """Load `width` pixels of each row, with 0 outside its image and in the `skipped` rows."""
    rows = view_iterator(images.view, plane, (images.height, images.width), offset, (1, width), 0, "both")
    return rows.clear_mask(skipped).load()


@triton.jit
def _band_iterator(shifts: tl.tensor, window: tl.constexpr, band: tl.constexpr) -> TileIterator:
    """An iterator down one filter's bands. Each column of a band starts at its own place in one of the shifts."""
    across = tl.arange(0, band.columns)[None, :]
    starts = across % SHIFTS * band.length + (band.columns // SHIFTS - 1 - across // SHIFTS) * SHIFTS
    extent = (window.rows.taps * SHIFTS * band.length, across.shape[1])
    tile: tl.constexpr = (tl.constexpr(band.depth), 1)
    return make_tile_iterator(shifts + starts, extent, (1, 0), (0, 0), tile, 0, overhang="none")


@triton.jit
def banded_convolution(
    source: Images,
    weight: View,
    shifts: tl.tensor,
    stage: StoreStage,
    planes: Planes,
    window: tl.constexpr,
    band: tl.constexpr,
) -> None:
    """Convolve one tile of one channel: a product with a banded matrix for each filter row."""
    filter_index, tile_row, tile_column = unravel(tl.program_id(0), (planes.row_tiles, planes.column_tiles))
    place = unravel(filter_index, planes.outer + (planes.channels,))
    image, rows = unravel(tile_row * band.rows + tl.arange(0, band.rows)[:, None], (stage.extent[-2],))
    spare = image >= planes.images
    batch, channel = place[1:-1] + (tl.minimum(image, planes.images - 1),), place[-1]
    columns = tile_column * band.columns + tl.arange(0, band.columns)[None, :]

    plane = batch + (source_channel(channel, 0, window),)
    bands = _band_iterator(shifts + filter_index.to(tl.int64) * (window.rows.taps * SHIFTS * band.length), window, band)
    total = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    for step in range(window.rows.taps * band.steps):
        tap, start = step // band.steps, step % band.steps * band.depth
        reach = tap * window.rows.dilation - window.rows.before
        source_rows = rows - reach if window.transposed else rows * window.rows.stride + reach
        offset = (source_rows, tile_column * band.columns + band.first + start)
        pixels = _gather_rows(source, plane, offset, band.depth, spare)
        total = tl.dot(pixels, bands.advance(tap * SHIFTS * band.length + start).load(), total)

    # The band's zeros turn a NaN or Inf into a whole row of NaN, so such a tile is computed again without them.
    if tl.sum(total * 0.0) != 0.0:
        total = direct_sum(source, weight, batch, channel, rows, columns, tl.zeros_like(total), window)
    rows = tl.where(spare, stage.extent[-2], rows)
    store_tile(stage, batch + (channel, rows, tile_column, rows, columns), (total,))


@triton.jit
def banded_weight_gradient(
    source: Images,
    gradient: Images,
    partials: View,
    planes: Planes,
    rows_per_part: tl.tensor,
    window: tl.constexpr,
    band: tl.constexpr,
    filter_rows: tl.constexpr,
) -> None:
    """Write partial sums of the weight gradient, `filter_rows` filter rows for each program.

    Only entries within the band are summed, so a NaN or Inf reaches no tap that it should not.
    """
    row_groups: tl.constexpr = (window.rows.taps + filter_rows - 1) // filter_rows
    sizes = planes.outer + (planes.channels, planes.row_tiles, planes.column_tiles, row_groups)
    place = unravel(tl.program_id(0), sizes)
    outer, channel, part, tile_column, first_tap = place[1:-4], place[-4], place[-3], place[-2], place[-1] * filter_rows
    across = tl.arange(0, band.columns)[None, :]
    left = tile_column * band.columns

    products = repeated(tl.zeros((tl.constexpr(band.depth), across.shape[1]), tl.float32), filter_rows)
    for start in range(0, rows_per_part, band.rows):
        image, rows = unravel(part * rows_per_part + start + tl.arange(0, band.rows)[:, None], (gradient.height,))
        spare = image >= planes.images
        gradients = _gather_rows(gradient, outer + (image, channel), (rows, left), band.columns, spare)
        plane = outer + (image, channel // window.multiplier)
        updated: tl.tuple = ()
        for tap in tl.static_range(filter_rows):
            source_rows = rows * window.rows.stride + (first_tap + tap) * window.rows.dilation - window.rows.before
            pixels = _gather_rows(source, plane, (source_rows, left + band.first), band.depth, spare)
            updated += (tl.dot(pixels.T, gradients, products[tap]),)
        products = updated

    taps = tl.arange(0, triton.next_power_of_2(window.columns.taps))[:, None]
    along = across + taps * window.columns.dilation - (window.columns.before + band.first)
    on_diagonal = (along >= 0) & (along < band.depth) & (left + across < gradient.width)
    for tap in tl.static_range(filter_rows):
        diagonals = tl.where(on_diagonal, tl.gather(products[tap], tl.where(on_diagonal, along, 0), 0), 0.0)
        row = (part * planes.column_tiles + tile_column,) + outer + (channel, first_tap + tap)
        inside = (taps < window.columns.taps) & (first_tap + tap < window.rows.taps)
        tl.store(pointers_at(partials, row) + taps, tl.sum(diagonals, 1, keep_dims=True), inside)
