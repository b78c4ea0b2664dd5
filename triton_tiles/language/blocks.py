"""Reductions over blocks of a matrix, such as 128 rows of one column. Along a block's axes, a tile is one block."""

import triton
import triton.language as tl

from .reductions import identity, reduce_axis


@triton.jit
def reduce(x: tl.tensor, indices: tl.tensor, end: tl.tensor, axis: tl.constexpr, reduction: tl.constexpr) -> tl.tensor:
    """Reduce an axis of the tile to size 1, without the elements whose `indices` reach `end`, if there is one."""
    x = tl.broadcast(x, indices)[0]
    if end is not None:
        x = tl.where(indices < end, x, identity(reduction, x.dtype))
    return reduce_axis(x, axis, reduction)
