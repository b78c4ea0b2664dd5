"""A lane's registers as tuples of blocks, so that a filter can slide over them at compile time.

A block has one row for each lane, and the lane moves that row with one load.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...language import View
from ...language.iterator import TileIterator, view_iterator
from ...runtime.frontend import compiling_for_nvidia
from ..registers import deinterleave, log2


class Images(NamedTuple):
    """A batch of images: a view whose last axes are the channel, the row and the column, and one image's size."""

    view: View
    height: Any
    width: Any


@triton.jit
def unravel(index: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """The coordinates of `index`, the last varying fastest. The first is not wrapped, so it has no size here."""
    coordinates: tl.tuple = ()
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        outer = index // sizes[axis]
        coordinates = (index - outer * sizes[axis],) + coordinates
        index = outer
    return (index,) + coordinates


@triton.jit
def repeated(value: tl.tensor, count: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for _ in tl.static_range(count):
        values += (value,)
    return values


@triton.jit
def filled(value: tl.tensor, rows: tl.constexpr, columns: tl.constexpr) -> tl.tuple:
    # Not `repeated` twice: Triton 3.6 confuses a function's version for a value with that for a tuple of one.
    values: tl.tuple = ()
    for _ in tl.static_range(rows):
        values += (repeated(value, columns),)
    return values


@triton.jit
def stack(blocks: tl.tuple) -> tl.tensor:
    """Stack a power of two of blocks along new trailing axes of size 2. No value leaves its lane."""
    for _ in tl.static_range(log2(len(blocks))):
        joined: tl.tuple = ()
        for index in tl.static_range(len(blocks) // 2):
            joined += (tl.join(blocks[index], blocks[index + len(blocks) // 2]),)
        blocks = joined
    return blocks[0]


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """Convert to the accumulator's type: fp32, or fp64 for fp64."""
    if compiling_for_nvidia() and values.dtype == tl.bfloat16 and values.numel > 1 and values.shape[-1] > 1:
        # Triton's own conversion takes three instructions for a pair.
        pair: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return tl.inline_asm_elementwise(pair, "=r,=r,r", [values], tl.float32, True, 2)
    else:
        return values if values.dtype == tl.float64 else values.to(tl.float32)


@triton.jit
def image_rows(images: Images, plane: tl.tuple, row: tl.tensor, column: tl.tensor) -> TileIterator:
    """An iterator that takes each lane down its image from its own pixel. Only the row may lie outside."""
    return view_iterator(images.view, plane, (images.height, images.width), (row, column), (), 0, "both, none")


@triton.jit
def filter_taps(
    weight: View, place: tl.tuple, offset: tl.tuple, window: tl.constexpr, overhang: tl.constexpr
) -> TileIterator:
    """An iterator down the rows of the filter at `place`, from the tap at `offset`."""
    extent = (tl.constexpr(window.rows.taps), tl.constexpr(window.columns.taps))
    return view_iterator(weight, place, extent, offset, (), 0, overhang)


@triton.jit
def load_strip(row: TileIterator, strip: tl.constexpr) -> tl.tuple:
    """Load the pixels that `strip.reads` lists around each lane's own: a block for each, with 0 outside the image."""
    pixels = []  # type: ignore[var-annotated]
    for index in tl.static_range(len(strip.reads)):
        run = row.load_halo(
            1, strip.reads[index].offset, not strip.reads[index].may_overhang, access_size=strip.reads[index].width
        )
        pixels += [widen(run)] if strip.reads[index].width == 1 else deinterleave(widen(run), run.shape[1])
    return pixels
