"""Operations across the columns of a tile, from which epilogues over groups of columns are built.

Each takes `like`, a row of the tile that gives the shape. Columns that one lane holds cost no instruction to cross.
"""

import triton
import triton.language as tl

from ..runtime.frontend import with_layout_of
from .reductions import reduce_axis


@triton.jit
def exchange(x: tl.tensor, like: tl.tensor, distance: tl.constexpr) -> tl.tensor:
    """One stage of a butterfly: column `c` gets column `c ^ distance`, where `distance` is a power of two."""
    x = tl.broadcast(x, like)[0]
    word: tl.constexpr = tl.int64 if x.dtype.primitive_bitwidth == 64 else tl.int32
    bits = x.to(word, bitcast=x.dtype.is_floating())
    pairs = bits.reshape(x.shape[0], x.shape[1] // (2 * distance), 2, distance)
    # Of all ways to swap, only a reduction works in every layout. The compiler cancels the arithmetic.
    partners = (tl.sum(pairs, 2, keep_dims=True) - pairs).reshape(x.shape)
    return with_layout_of(partners, x).to(x.dtype, bitcast=x.dtype.is_floating())


@triton.jit
def all_reduce(x: tl.tensor, like: tl.tensor, length: tl.constexpr, reduction: tl.constexpr) -> tl.tensor:
    """Reduce each run of `length` columns, and give the result to all of them."""
    x = tl.broadcast(x, like)[0]
    runs = x.reshape(x.shape[0], x.shape[1] // length, length)
    return with_layout_of(tl.broadcast(reduce_axis(runs, 2, reduction), runs)[0].reshape(x.shape), x)
