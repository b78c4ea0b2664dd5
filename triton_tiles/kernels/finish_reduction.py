"""Combines the tiles' partial reductions in a fixed order, so that results repeat to the bit."""

import triton
import triton.language as tl

from ..language import make_tile_iterator, math
from ..language.ordering import await_earlier_kernels
from ..language.reductions import combine, identity, reduce_axis


@triton.jit
def finish_reduction(
    partials: tl.tensor,
    result: tl.tensor,
    parts: tl.tensor,
    size: tl.tensor,
    divisor: tl.tensor,
    reduction: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Reduce a row-major (parts, size) matrix to one row. A mean has a `divisor`."""
    await_earlier_kernels()
    offset, strides = (0, tl.program_id(0).to(size.dtype) * tile[1]), (size.to(parts.dtype), 1)
    tiles = make_tile_iterator(partials, (parts, size), strides, offset, tile, 0, overhang="end")
    neutral = identity(reduction, partials.dtype.element_ty)
    total = tl.full((1, tile[1]), neutral, neutral.dtype)
    for row in range(0, parts, tile[0]):
        total = combine(total, reduce_axis(tiles.advance(row).load(other=neutral), 0, reduction), reduction)
    if divisor is not None:
        total = math.divide(total, divisor.to(total.dtype))
    columns = tiles.indices(1)
    tl.store(result + columns, math.convert(total, result.dtype.element_ty), columns < size)
