"""The store stage on its own: copies, an epilogue's backward pass, and the end of a split-K product."""

import triton
import triton.language as tl

from ..language import StoreStage, View, make_tile_iterator, make_tile_scheduler, store_tile
from ..language.ordering import await_earlier_kernels
from ..language.reductions import combine, identity
from ..language.store_stage import Result, run_epilogue, store_result
from ..language.view import mask_at, pointers_at
from ..runtime.frontend import length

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
    parts = make_tile_iterator(pointers_at(first, coordinates), (splits,), (split_stride,), (0,), (), 0, overhang="end")
    parts = parts.clear_mask(mask_at(coordinates, extent, first.strides) == 0)
    total = parts.load(whole=True, other=None)
    for start in range(1, splits, _SPLITS_AT_ONCE):
        for split in tl.static_range(_SPLITS_AT_ONCE):
            total += parts.advance(start + split).load()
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
    _store_one_tile(partials, (splits, split_stride), stage, tl.program_id(0), batch, (m, n), tile)


@triton.jit
def _store_one_tile(
    partials: tl.tuple,
    splits: tl.tuple,
    stage: StoreStage,
    index: tl.tensor,
    batch: tl.tuple,
    extent: tl.tuple,
    tile: tl.constexpr,
) -> None:
    matrix, row, column = make_tile_scheduler(extent, tile, batch, group=1).place(index)
    coordinates = matrix + tile_coordinates(row, column, *extent, tile)
    store_tile(stage, coordinates, [_sum_partials(view, *splits, coordinates, stage.extent) for view in partials])


@triton.jit
def pointwise_each(
    partials: tl.tuple,
    splits: tl.tensor,
    split_stride: tl.tensor,
    stages: tl.tuple,
    batches: tl.tuple,
    starts: tl.tuple,
    tiles: tl.constexpr,
) -> None:
    """Several small store stages in one launch. Stage `i` has the programs from `starts[i]` to `starts[i + 1]`.

    If there are `partials`, each stage has one for its accumulator.
    """
    await_earlier_kernels()
    program = tl.program_id(0)
    for part in tl.static_range(length(stages)):
        if (starts[part] <= program) & (program < starts[part + 1]):
            _store_one_tile(
                partials[part : part + 1],
                (splits, split_stride),
                stages[part],
                program - starts[part],
                batches[part],
                (stages[part].extent[-2], stages[part].extent[-1]),
                tiles[part],
            )


@triton.jit
def _start_total(result: Result, tile: tl.constexpr) -> tl.tensor:
    if result.reduction is not None and result.view.strides[-2] is None:
        neutral = identity(result.reduction, result.view.pointer.dtype.element_ty)
        return tl.full(tile, neutral, neutral.dtype)
    else:
        return tl.zeros((), tl.int32)


@triton.jit
def pointwise_down_rows(
    batch: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    steps: tl.tensor,
    stage: StoreStage,
    tile: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """A program takes `steps` tiles, one below the other, and carries the reductions over rows in its registers.

    Tiles that hold whole rows are flat, and each would otherwise leave partial results nearly as large as itself.
    """
    await_earlier_kernels()
    scheduler = make_tile_scheduler(((m - 1) // steps + 1, n), tile, batch, group=1)
    matrix, row, column = scheduler.place(tl.program_id(0))
    place, columns = matrix + (row, column), indices(column, n, tile[1])[None, :]
    totals: tl.tuple = ()
    for index in tl.static_range(length(stage.results)):
        totals += (_start_total(stage.results[index], tile),)
    for step in tl.range(steps, num_stages=stages):
        rows = indices(row * steps + step, m, tile[0])[:, None]
        values = run_epilogue(stage, place + (rows, columns), ())
        carried: tl.tuple = ()
        for index in tl.static_range(length(stage.results)):
            total = totals[index]
            if len(total.shape) > 0:
                total = tl.where(rows < m, combine(total, values[index], stage.results[index].reduction), total)
            else:
                store_result(stage.results[index], place + (rows, columns), stage.extent, values[index])
            carried += (total,)
        totals = carried
    first_rows = indices(row * steps, m, tile[0])[:, None]
    for index in tl.static_range(length(stage.results)):
        if len(totals[index].shape) > 0:
            store_result(stage.results[index], place + (first_rows, columns), stage.extent, totals[index])
