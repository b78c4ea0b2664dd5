"""The forward pass and the input gradient, with a tile of outputs in each lane's registers."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...language import StoreStage, View, store_tile
from ...language.iterator import TileIterator
from ...language.ordering import await_earlier_kernels
from ...runtime.frontend import DEALS_FIRST_AXIS_FIRST
from .direct import direct_sum, first_filter, source_channel
from .registers import Images, filled, filter_taps, image_rows, load_strip, stack, unravel, widen


class Lanes(NamedTuple):
    """How lanes divide the work: one for each tile of each `vector` channels, numbered through all the images."""

    count: Any
    batch: tuple[Any, ...]  # without the outermost size
    channel_groups: Any
    tile_rows: Any
    tile_columns: Any
    vector: int
    per_program: int
    channels_last: bool


@triton.jit
def _place(lanes: Lanes) -> tl.tuple:
    """Each lane's batch coordinates, channels, tile row and tile column.

    Neighbouring lanes are neighbours in memory. Spare lanes get a row of tiles below the last image.
    """
    lane = tl.program_id(0).to(lanes.count.dtype) * lanes.per_program + tl.arange(0, lanes.per_program)[:, None]
    index = tl.minimum(lane, lanes.count - 1)
    if lanes.channels_last:
        image, row, column, group = unravel(index, (lanes.tile_rows, lanes.tile_columns, lanes.channel_groups))
    else:
        image, group, row, column = unravel(index, (lanes.channel_groups, lanes.tile_rows, lanes.tile_columns))
    channel = group * lanes.vector + tl.arange(0, lanes.vector)[None, :]
    return unravel(image, lanes.batch), channel, tl.where(lane < lanes.count, row, lanes.tile_rows), column


@triton.jit
def _slide(sums: tl.tuple, pixels: tl.tuple, taps: TileIterator, strip: tl.constexpr) -> tl.tuple:
    """Add one filter row's share to one row of the tile."""
    for tap in tl.static_range(len(strip.pixel_of)):
        weight = widen(taps.load_halo(1, tap, whole=True))
        updated: tl.tuple = ()
        for output in tl.static_range(len(strip.pixel_of[0])):
            if strip.pixel_of[tap][output] < 0:
                updated += (sums[output],)
            else:
                updated += (tl.fma(pixels[strip.pixel_of[tap][output]], weight, sums[output]),)
        sums = updated
    return sums


@triton.jit
def _add_filter_row(
    sums: tl.tuple,
    pixels: tl.tuple,
    taps: TileIterator,
    reach: tl.tensor,
    window: tl.constexpr,
    strip: tl.constexpr,
) -> tl.tuple:
    """Add the filter row that lies `reach` rows into the dilated filter, if there is one."""
    if (reach >= 0) & (reach < window.rows.span) & (reach % window.rows.dilation == 0):
        sums = _slide(sums, pixels, taps.advance(reach // window.rows.dilation), strip)
    return sums


@triton.jit
def _add_source_row(
    sums: tl.tuple,
    rows: TileIterator,
    taps: TileIterator,
    index: tl.tensor,
    window: tl.constexpr,
    sweep: tl.constexpr,
    strip: tl.constexpr,
) -> tl.tuple:
    """Load source row `index` of the sweep, and add it to each row of the tile whose filter covers it."""
    pixels = load_strip(rows.advance(index * sweep.pitch), strip)
    updated: tl.tuple = ()
    for row in tl.static_range(len(sums)):
        line = _add_filter_row(sums[row], pixels, taps, sweep.reach[row] + index * sweep.reach_step, window, strip)
        updated += (line,)
    return updated


@triton.jit
def _per_lane(block: tl.tensor) -> tl.tensor:
    return block[:, None, None, :] if DEALS_FIRST_AXIS_FIRST else block[None, None, :, :]


@triton.jit
def _per_pixel(block: tl.tensor) -> tl.tensor:
    return block[None, :, :, None] if DEALS_FIRST_AXIS_FIRST else block[:, :, None, None]


@triton.jit
def _store(
    stage: StoreStage, plane: tl.tuple, row: tl.tensor, column: tl.tensor, sums: tl.tuple, width: tl.constexpr
) -> None:
    """Pass the lanes' tiles to the store stage as one block, so that the epilogue and its loads appear once.

    The lanes lie along the axis that Triton spreads over threads. The other axes are the tile's rows, its runs of
    `width` columns, and a lane's vector of channels or columns.
    """
    tile: tl.constexpr = (len(sums), len(sums[0]))
    height: tl.constexpr = triton.next_power_of_2(tile[0])
    runs: tl.constexpr = triton.next_power_of_2(tile[1]) // width
    values: tl.tuple = ()
    for i in tl.static_range(height):
        for j in tl.static_range(runs * width):
            values += (sums[i % tile[0]][j % tile[1]],)
    block = stack(values).reshape(row.shape[0], sums[0][0].shape[1], height, runs, width).permute(0, 2, 3, 1, 4)
    block = block.reshape(row.shape[0], height, runs, sums[0][0].shape[1] * width)

    down, across = _per_pixel(tl.arange(0, height)[:, None]), _per_pixel(tl.arange(0, runs)[None, :]) * width
    rows, columns = _per_lane(row) * tile[0] + down, _per_lane(column) * tile[1] + across
    if height > tile[0]:
        rows = tl.where(down < tile[0], rows, stage.extent[-2])
    if runs * width > tile[1]:
        columns = tl.where(across < tile[1], columns, stage.extent[-1])
    coordinates: tl.tuple = ()
    for axis in tl.static_range(len(plane)):
        coordinates += (_per_lane(plane[axis]),)
    coordinates += (_per_lane(row), _per_lane(column), rows, columns + tl.arange(0, width))
    store_tile(stage, coordinates, (block if DEALS_FIRST_AXIS_FIRST else block.permute(1, 2, 0, 3),))


@triton.jit
def tiled_convolution(
    source: Images,
    weight: View,
    stage: StoreStage,
    lanes: Lanes,
    window: tl.constexpr,
    sweep: tl.constexpr,
    strip: tl.constexpr,
    store_width: tl.constexpr,
    accumulator: tl.constexpr,
) -> None:
    """Convolve one tile in each lane. Each source row is loaded once, and added to every tile row that needs it."""
    batch, channel, tile_row, tile_column = _place(lanes)
    top, left = tile_row * sweep.step + sweep.first, tile_column * strip.step

    await_earlier_kernels()
    sums = filled(tl.zeros(channel.shape, accumulator), sweep.outputs, strip.outputs)
    for member in range(window.summed_channels):
        rows = image_rows(source, batch + (source_channel(channel, member, window),), top, left)
        taps = filter_taps(weight, batch + (first_filter(channel, window) + member,), (0, 0), window, "none")
        if sweep.unrolled:  # on Triton 3.6, `loop_unroll_factor` leaves dead branches that crash the compiler
            for index in tl.static_range(tl.constexpr(sweep.count)):
                sums = _add_source_row(sums, rows, taps, index, window, sweep, strip)
        else:
            for index in range(sweep.count):
                sums = _add_source_row(sums, rows, taps, index, window, sweep, strip)

    _store(stage, batch + (channel,), tile_row, tile_column, sums, store_width)


@triton.jit
def direct_convolution(
    source: Images, weight: View, stage: StoreStage, lanes: Lanes, window: tl.constexpr, accumulator: tl.constexpr
) -> None:
    """Compute one output in each lane, for an input gradient whose stride is too long for a tile to span."""
    batch, channel, row, column = _place(lanes)
    total = direct_sum(source, weight, batch, channel, row, column, tl.zeros(channel.shape, accumulator), window)
    store_tile(stage, batch + (channel, row, column, row, column), (total,))
