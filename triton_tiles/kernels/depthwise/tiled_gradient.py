"""The weight gradient, with some rows of a filter's gradient in each lane's registers."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...language import View
from ...language.view import pointers_at
from .registers import Images, filled, image_rows, load_strip, repeated, stack, unravel

_NO_ROW = tl.constexpr(-(2**30))  # far above any image, so that an idle lane loads only zeros


class LaneGroups(NamedTuple):
    """How lanes divide the work. A lane group is `size` lanes that reduce together, for `vector` channels.

    The tiles of those channels are split among `parts` lane groups, each of which writes one partial sum.
    """

    count: Any
    parts: Any
    outer: tuple[Any, ...]  # batch axes that are not summed
    channel_groups: Any
    tiles: Any
    tile_rows: Any
    tile_columns: Any
    vector: int
    size: int
    per_program: int


@triton.jit
def _correlate(
    sums: tl.tuple, pixels: tl.tuple, gradients: tl.tuple, exists: tl.tuple, strip: tl.constexpr
) -> tl.tuple:
    """Add one row of a tile to one filter row. Past the last output, a gradient of 0 must not meet a pixel's NaN."""
    for output in tl.static_range(len(strip.pixel_of[0])):
        updated: tl.tuple = ()
        for tap in tl.static_range(len(sums)):
            total = tl.fma(pixels[strip.pixel_of[tap][output]], gradients[output], sums[tap])
            updated += (tl.where(exists[output], total, sums[tap]) if len(exists) else total,)
        sums = updated
    return sums


@triton.jit
def _store_row(pointers: tl.tensor, sums: tl.tuple, wanted: tl.tensor, groups: LaneGroups) -> None:
    """Reduce one filter row over each lane group and store it. A whole row, since each reduction costs barriers."""
    padded: tl.constexpr = triton.next_power_of_2(len(sums))
    block = stack(sums + repeated(sums[0], padded - len(sums)))
    total = tl.sum(block.reshape(groups.size, groups.per_program, groups.vector, padded), 0)
    taps = tl.arange(0, padded)
    tl.store(pointers[:, :, None] + taps, total, wanted[:, :, None] & (taps < len(sums)))


@triton.jit
def _place(group: tl.tensor, groups: LaneGroups) -> tl.tuple:
    """A lane group's part, outer batch coordinates and channels. Spare groups repeat the last one's work."""
    place = unravel(tl.minimum(group, groups.count - 1), groups.outer + (groups.channel_groups,))
    return place[0], place[1:-1], place[-1] * groups.vector + tl.arange(0, groups.vector)[None, :]


@triton.jit
def tiled_weight_gradient(
    source: Images,
    gradient: Images,
    partials: View,
    groups: LaneGroups,
    window: tl.constexpr,
    sweep: tl.constexpr,
    strip: tl.constexpr,
    gradient_strip: tl.constexpr,
    filter_rows: tl.constexpr,
    ragged: tl.constexpr,
) -> None:
    """Write partial sums of the weight gradient, `filter_rows` filter rows for each program.

    Neighbouring lanes are in different lane groups. `ragged` tiles overhang the right edge; none overhangs the bottom.
    """
    row_groups: tl.constexpr = (window.rows.taps + filter_rows - 1) // filter_rows
    program = tl.program_id(0).to(groups.tiles.dtype)
    first_tap = program % row_groups * filter_rows
    first_group = program // row_groups * groups.per_program
    lane = tl.arange(0, groups.size * groups.per_program)[:, None]
    part, outer, channel = _place(first_group + lane % groups.per_program, groups)
    source_channel = channel if window.multiplier == 1 else channel // window.multiplier
    worker = part * groups.size + lane // groups.per_program

    sums = filled(tl.zeros(channel.shape, partials.pointer.dtype.element_ty), filter_rows, window.columns.taps)
    for first in range(0, groups.tiles, groups.parts * groups.size):
        image, tile_row, tile_column = unravel(first + worker, (groups.tile_rows, groups.tile_columns))
        idle = first + worker >= groups.tiles
        row, column = tl.where(idle, _NO_ROW, tile_row * sweep.outputs), tile_column * strip.outputs
        gradient_rows = image_rows(gradient, outer + (image, channel), row, column)
        gradients: tl.tuple = ()
        exists: tl.tuple = ()
        for output in tl.static_range(len(sweep.reach)):
            gradients += (load_strip(gradient_rows.advance(output), gradient_strip),)
        for output in tl.static_range(len(gradients[0]) if ragged else 0):
            exists += (column < gradient.width - output,)

        top = tl.where(idle, _NO_ROW, tile_row * sweep.step + sweep.first + first_tap * window.rows.dilation)
        source_rows = image_rows(source, outer + (image, source_channel), top, tile_column * strip.step)
        for index in tl.static_range(tl.constexpr(sweep.count)):
            pixels = load_strip(source_rows.advance(index * sweep.pitch), strip)
            updated: tl.tuple = ()
            for tap in tl.static_range(filter_rows):
                line = sums[tap]
                for output in tl.static_range(len(sweep.reach)):
                    if sweep.reach[output] + index * sweep.reach_step == tap * window.rows.dilation:
                        line = _correlate(line, pixels, gradients[output], exists, strip)
                updated += (line,)
            sums = updated

    group = first_group + tl.arange(0, groups.per_program)[:, None]
    part, outer, channel = _place(group, groups)
    for tap in tl.static_range(filter_rows):
        pointers = pointers_at(partials, (part,) + outer + (channel, first_tap + tap))
        _store_row(pointers, sums[tap], (group < groups.count) & (first_tap + tap < window.rows.taps), groups)
