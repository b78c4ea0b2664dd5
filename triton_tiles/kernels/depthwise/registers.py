"""A lane's registers as tuples of blocks, so that a filter can slide over them at compile time.

A block has a row for each lane, which is what that lane moves with one load.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...language import View
from ...runtime.frontend import compiling_for_nvidia
from ..registers import deinterleave, log2


class Images(NamedTuple):
    """The two strides of an image come apart from the view, which reaches as far as the channel."""

    planes: View
    row_stride: Any
    column_stride: Any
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
    """A power of two of blocks as one, along new axes of size 2 at the end. No value leaves its lane."""
    for _ in tl.static_range(log2(len(blocks))):
        joined: tl.tuple = ()
        for index in tl.static_range(len(blocks) // 2):
            joined += (tl.join(blocks[index], blocks[index + len(blocks) // 2]),)
        blocks = joined
    return blocks[0]


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    if compiling_for_nvidia() and values.dtype == tl.bfloat16 and values.numel > 1 and values.shape[-1] > 1:
        # Triton's own conversion takes three instructions for a pair.
        pair: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return tl.inline_asm_elementwise(pair, "=r,=r,r", [values], tl.float32, True, 2)
    else:
        return values if values.dtype == tl.float64 else values.to(tl.float32)


@triton.jit
def load_strip(images: Images, origin: tl.tensor, row: tl.tensor, column: tl.tensor, strip: tl.constexpr) -> tl.tuple:
    """What `strip.reads` lists of one row, a block per pixel, with 0 outside the image.

    `origin` points to `column` in row 0. Where the column stride is a constant, each address is an immediate offset.
    """
    pointers = origin + row * images.row_stride
    row_inside = (row >= 0) & (row < images.height)
    pixels: tl.tuple = ()
    for index in tl.static_range(len(strip.reads)):
        inside = row_inside
        if strip.reads[index].offset < 0:
            inside &= column >= -strip.reads[index].offset
        if strip.reads[index].may_overhang:
            inside &= column < images.width - strip.reads[index].offset
        first = pointers + strip.reads[index].offset * images.column_stride
        if strip.reads[index].width == 1:
            pixels += (widen(tl.load(first, inside, 0.0)),)
        else:
            run = widen(tl.load(first + tl.arange(0, strip.reads[index].width), inside, 0.0))
            apart = deinterleave(run, run.shape[1])
            for pixel in tl.static_range(len(apart)):
                pixels += (apart[pixel],)
    return pixels
