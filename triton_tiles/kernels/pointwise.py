"""The store stage on its own: copies, an epilogue's backward pass, and the end of a split-K product."""

import triton
import triton.language as tl

from ..language import StoreStage, View, make_tile_scheduler, store_tile
from ..language.ordering import await_earlier_kernels
from ..language.view import mask_at, pointers_at

_SPLITS_AT_ONCE = tl.constexpr(4)  # loads in flight. A small result waits for their latency and nothing else.


@triton.jit
def indices(tile: tl.tensor, extent: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Those of the `size` elements of a tile along one axis, in a type that holds the extent."""
    return tile.to(extent.dtype) * size + tl.arange(0, size)


@triton.jit
def tile_coordinates(row: tl.tensor, column: tl.tensor, m: tl.tensor, n: tl.tensor, tile: tl.constexpr) -> tl.tuple:
    """The tile's own row and column, which index partial reductions, and then those of its elements."""
    return row, column, indices(row, m, tile[0])[:, None], indices(column, n, tile[1])[None, :]


@triton.jit
def _sum_partials(
    first: View, splits: tl.tensor, split_stride: tl.tensor, coordinates: tl.tuple, extent: tl.tuple
) -> tl.tensor:
    pointers, inside = pointers_at(first, coordinates), mask_at(coordinates, extent, first.strides)
    total = tl.load(pointers, inside)
    for start in range(1, splits, _SPLITS_AT_ONCE):
        for split in tl.static_range(_SPLITS_AT_ONCE):
            total += tl.load(pointers + (start + split) * split_stride, inside & (start + split < splits), 0)
    return total


@triton.jit
def pointwise(
    partials: tl.tuple,
    splits: tl.tensor,
    split_stride: tl.tensor,
    batch: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    stage: StoreStage,
    tile: tl.constexpr,
) -> None:
    """Each of `partials`, summed in order over its `splits` copies, is an accumulator. A copy has none."""
    await_earlier_kernels()
    matrix, row, column = make_tile_scheduler((m, n), tile, batch, group=1).place(tl.program_id(0))
    coordinates = matrix + tile_coordinates(row, column, m, n, tile)
    accumulators = [_sum_partials(view, splits, split_stride, coordinates, stage.extent) for view in partials]
    store_tile(stage, coordinates, accumulators)
