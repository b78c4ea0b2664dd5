"""Combines the tiles' partial reductions in a fixed order, so that results repeat to the bit."""

import triton
import triton.language as tl

from ..language import make_tile_iterator, math
from ..language.ordering import await_earlier_kernels
from ..language.reductions import combine, identity, reduce_axis


@triton.jit
def finish_reduction(
    partials: tl.tuple,
    results: tl.tuple,
    parts: tl.tensor,
    size: tl.tensor,
    divisor: tl.tensor,
    reduction: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Reduce each of `partials`, a row-major (parts, size) matrix, to one row. A mean has a `divisor`."""
    await_earlier_kernels()
    count: tl.constexpr = len(partials)
    for index in tl.static_range(count):
        if tl.program_id(0) % count == index:
            strip = tl.program_id(0) // count
            _finish_strip(partials[index], results[index], strip, parts, size, divisor, reduction, tile)


@triton.jit
def _finish_strip(
    partials: tl.tensor,
    result: tl.tensor,
    strip: tl.tensor,
    parts: tl.tensor,
    size: tl.tensor,
    divisor: tl.tensor,
    reduction: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    offset, strides = (0, strip.to(size.dtype) * tile[1]), (size.to(parts.dtype), 1)
    tiles = make_tile_iterator(partials, (parts, size), strides, offset, tile, 0, overhang="end")
    neutral = identity(reduction, partials.dtype.element_ty)
    totals = tiles.load(other=neutral)
    for row in range(tile[0], parts, tile[0]):
        totals = combine(totals, tiles.advance(row).load(other=neutral), reduction)
    total = reduce_axis(totals, 0, reduction)
    if divisor is not None:
        total = math.divide(total, divisor.to(total.dtype))
    columns = tiles.indices(1)
    tl.store(result + columns, math.convert(total, result.dtype.element_ty), columns < size)
