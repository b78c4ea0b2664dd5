"""Plans the store stage on its own."""

import math
from collections.abc import Sequence
from typing import Any

from ..epilogues.ir.splitting import block_programs
from ..kernels.pointwise import pointwise, pointwise_down_rows, pointwise_each
from ..language import View
from ..runtime.plan import Int
from ..runtime.sizes import at_longest
from .builder import PlanBuilder
from .names import kernel_name
from .store import Store, store_stage, store_stages
from .strided import Strided, ceil_div, power_of_two
from .tile_views import by_tile

Tiling = tuple[tuple[int, int], int]

_BLOCK_TILE = 8192  # elements
_TALL_TILE, _TALL_TILE_COLUMNS, _TALL_TILE_WARPS = 8192, 64, 8  # for reductions over rows
_PREFETCH_BYTES = 64 * 1024  # of shared memory, for the next two tiles' arguments
_RESIDENT_WARPS = 16  # on a multiprocessor: enough loads in flight, and few enough programs for few partial results
_WARP_ELEMENTS = 256  # a 16-bit vector for each lane
_REGISTERS = 2048  # that a multiprocessor has for each lane of a warp


def pointwise_tiling(store: Store, sums_partials: bool = False) -> Tiling:
    """The tile and the number of warps. A tall tile leaves few partial column sums."""
    if store.has_blocks:
        return _block_tiling(store)
    m, n = at_longest(store.shape[-2:])
    transposes = any(tensor.strides[-2] == 1 and tensor.strides[-1] > 1 for tensor in store.tensors)
    reduces_rows = m > 1 and any(result.strides[-2] == 0 for result in store.results)
    itemsize = max((tensor.dtype.itemsize for tensor in store.tensors if tensor.strides[-1]), default=4)
    flat = 1024 if sums_partials else min(8192 // itemsize, 4096)
    elements, warps = (_TALL_TILE, _TALL_TILE_WARPS) if reduces_rows else (flat, 4)
    if store.group > 1:
        columns = max(power_of_two(n, 1, 512), store.group)
        if columns >= 2048 and not (reduces_rows or sums_partials):  # more for each lane, as some only hold padding
            return (max(4096 // columns, 1), columns), power_of_two(columns // 1024, 4, 16)
        if not sums_partials and (warps_for_heads := _warps_for_a_rotation(store, columns, reduces_rows)):
            return (2, columns), warps_for_heads
        rows = max((1024 if sums_partials else 2048) // columns, 1)
        return (rows, columns), power_of_two(columns // 512, 4, 16)
    widest = _TALL_TILE_COLUMNS if transposes or reduces_rows else 512
    most_rows = elements // power_of_two(n, 1, widest)
    rows = most_rows if sums_partials else power_of_two(m, 1, most_rows)  # a product's M varies from call to call
    return (rows, power_of_two(n, 1, elements // rows)), warps


def _warps_for_a_rotation(store: Store, columns: int, reduces_rows: bool) -> int | None:
    """So few that a head lies within one warp. Across warps, a norm and a rotation take three times as long.

    With more lanes than a vector such as the norm's gain has loads, Triton computes in that vector's layout.
    """
    if columns not in (_WARP_ELEMENTS, 2 * _WARP_ELEMENTS) or all(x.op != "exchange" for x in store.program.nodes):
        return None
    if store.group > _WARP_ELEMENTS:
        return 1
    has_a_vector = any(x.alignment and x.strides[-1] and not x.strides[-2] for x in store.arguments)
    return columns // _WARP_ELEMENTS if has_a_vector and not reduces_rows else None


def _block_tiling(store: Store) -> Tiling:
    """One block, or several side by side along an axis on which a block has one element."""
    rows, columns = store.block
    if rows == 1 and any(x.strides[-1] and not x.strides[-2] for x in store.arguments):
        # With a lane for each element of a vector, as of a norm's weight, Triton computes in that vector's layout.
        warps = power_of_two(columns // 16, 4, 16)
        return (max(1024 * warps // columns, 1), columns), warps
    if rows == 1:
        rows = max(_BLOCK_TILE // 2 // columns, 1)
    elif columns == 1:
        columns = max(store.group, power_of_two(store.shape[-1], 1, min(_BLOCK_TILE // rows, 512)))
    # Every lane that holds a part of a column finds its scale again, so fewer lanes do less work.
    # They have the registers for that only where the program reads nothing else.
    has_columns = any(part.program.block[1] == 1 for part in block_programs(store.program))
    per_lane = 128 if has_columns and len(store.program.inputs) == 1 else 64
    return (rows, columns), power_of_two(rows * columns // (32 * per_lane), 4 if rows * columns > 2048 else 1, 16)


def launch_pointwise(
    builder: PlanBuilder, store: Store, why: str, partials: Sequence[Strided] = (), tiling: Tiling | None = None
) -> None:
    """Each of `partials` has one more axis in front, over which it is summed to an accumulator."""
    *batch, m, n = store.shape
    tile, warps = tiling or pointwise_tiling(store, bool(partials))
    views, splits = tuple(map(_first_part, partials)), _splits(partials)
    with store_stage(builder, store, tile) as stage:
        arguments = (views, *splits, tuple(map(Int, batch)), *stage.extent[-2:], stage, tile)
        programs = math.prod(batch) * ceil_div(m, tile[0]) * ceil_div(n, tile[1])
        options = store.options | _options(builder, [store], partials, warps)
        name = kernel_name("split_k_reduction" if partials else "pointwise", tile, program=store.program)
        builder.launch(pointwise, programs, arguments, why, name=name, **options)


def launch_down_rows(builder: PlanBuilder, store: Store, why: str) -> None:
    """For a store that reduces over rows, and whose tiles are flat. Its programs make exactly one wave."""
    (*batch, m, n), ((tile, warps), resident) = store.shape, _tiling_down_rows(store)
    strips = math.prod(batch) * ceil_div(n, tile[1])
    steps = ceil_div(m, tile[0] * max(builder.device.multiprocessors * resident // (warps * strips), 1))
    loaded = math.prod(tile) * sum(x.dtype.itemsize for x in store.arguments if x.strides[-2])
    stages = 3 if 2 * loaded <= min(_PREFETCH_BYTES, builder.device.shared_bytes // 2) else 1
    options = {"num_warps": warps, **store.options, **builder.overlap}
    if builder.device.capability:
        options["maxnreg"] = min(_REGISTERS // resident, 255)
    with store_stage(builder, store, (tile[0] * steps, tile[1])) as stage:
        arguments = (tuple(map(Int, batch)), *stage.extent[-2:], Int(steps), stage, tile, stages)
        name = kernel_name("pointwise_down_rows", tile, program=store.program)
        builder.launch(pointwise_down_rows, strips * ceil_div(m, tile[0] * steps), arguments, why, name=name, **options)


def _tiling_down_rows(store: Store) -> tuple[Tiling, int]:
    """With the warps that a multiprocessor holds. Several totals take so many registers that it has fewer elements."""
    (rows, columns), warps = pointwise_tiling(store)
    if sum(not result.strides[-2] for result in store.results) == 1:
        return ((rows, columns), warps), _RESIDENT_WARPS
    if columns > 4 * _WARP_ELEMENTS:
        return ((rows, columns), warps), max(_RESIDENT_WARPS // 2, warps)
    return ((ceil_div(_WARP_ELEMENTS, columns), columns), ceil_div(columns, _WARP_ELEMENTS)), _RESIDENT_WARPS


def _first_part(partials: Strided) -> View:
    return by_tile(partials.select(range(1, len(partials.shape)))).view()


def _splits(partials: Sequence[Strided]) -> tuple[Any, Any]:
    """How many parts each has, and the stride between them."""
    return (Int(partials[0].shape[0]), partials[0].view((0,)).strides[0]) if partials else (None, None)


def _options(builder: PlanBuilder, stores: Sequence[Store], partials: Sequence[Strided], warps: int) -> dict[str, Any]:
    """Limit the registers where the assembler chooses badly.

    It would load partials one at a time, to stay within 32. For a block it would leave no room for a further program,
    which loads while this one computes. But the casts of more than one value need all that there are.
    """
    options = {"num_warps": warps, **builder.overlap}
    casts = max(len(block_programs(store.program)) for store in stores)
    if builder.device.arch.startswith("sm_") and (partials or 0 < casts <= 2):
        is_large = warps == 4 and any(math.prod(store.block) > _BLOCK_TILE for store in stores)
        options["maxnreg"] = 168 if is_large else 128  # three programs of four warps, or two of eight
    return options


def launch_each(builder: PlanBuilder, stores: Sequence[Store], why: str, partials: Sequence[Strided] = ()) -> None:
    """Run stores side by side, in one launch. Each may have one of `partials`."""
    tiles, warps = zip(*_tilings_side_by_side(stores, bool(partials)), strict=True)
    batches, starts = [], [0]
    for store, tile in zip(stores, tiles, strict=True):
        *batch, m, n = store.shape
        batches.append(tuple(map(Int, batch)))
        starts.append(starts[-1] + math.prod(batch) * ceil_div(m, tile[0]) * ceil_div(n, tile[1]))
    options = _options(builder, stores, partials, max(warps))
    options["enable_fp_fusion"] = all(store.options["enable_fp_fusion"] for store in stores)
    name = kernel_name(f"pointwise_each_of_{len(stores)}", program=stores[0].program)
    with store_stages(builder, stores, tiles) as stages:
        sums = (tuple(map(_first_part, partials)), *_splits(partials))
        arguments = (*sums, stages, tuple(batches), tuple(map(Int, starts)), tiles)
        builder.launch(pointwise_each, starts[-1], arguments, why, name=name, **options)


def _tilings_side_by_side(stores: Sequence[Store], sums_partials: bool) -> list[Tiling]:
    """No program goes down the rows here, so those that reduce rows take one tall tile, whatever their groups."""
    columns = max(_TALL_TILE_COLUMNS, *(store.group for store in stores))
    tall = (max(_TALL_TILE // columns, 1), columns), _TALL_TILE_WARPS
    return [tall if store.reduces else pointwise_tiling(store, sums_partials) for store in stores]
