"""Picks a kernel and a tile for a copy, or for any map whose first argument is its main source.

Each `*_tiling` function is one kernel's rule. It gives None where the kernel does not apply.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..epilogues.ir.composition import identity
from ..epilogues.ir.primitives import computed_in
from ..epilogues.ir.program import NO_BLOCK
from ..kernels import copy as kernels
from ..runtime.plan import Int, Plan
from ..runtime.sizes import gcd
from .builder import PlanBuilder
from .column_groups.kernel import launch_groups
from .job import Job
from .names import kernel_name
from .pointwise import launch_pointwise, pointwise_tiling
from .store import Store, make_store, plan_empty, store_stage
from .strided import CACHE_LINE_BYTES, VECTOR_BYTES, Strided, ceil_div, extent, merge_axes, power_of_two, span

_WORDS = {1: torch.uint8, 2: torch.uint16, 4: torch.int32, 8: torch.int64}
_TILE_BYTES = 4096  # two 16-byte loads for each lane of four warps
_LONGEST_RUN_BYTES = 512
_MOST_CHANNELS = 8


class CopyConfig(NamedTuple):
    """A kernel, by its key in `_LAUNCHERS`, and its tile. `fold` is `transpose`'s."""

    kernel: str
    tile: tuple[int, ...]
    warps: int = 4
    fold: int = 1


def plan_copy(job: Job, config: CopyConfig | None = None) -> Plan:
    """Plan a copy. The operand is the epilogue's first argument, and the settings are the results' order in memory.

    For a program over groups of columns, the operand is (..., groups, width), like the other arguments.
    """
    builder, shape = PlanBuilder(job.device, job.slots), job.program.in_columns(job.operands[0].shape)
    store = make_store(builder, job.program, shape, job.operands + job.arguments, job.out, job.settings)
    if 0 in store.shape:
        plan_empty(builder, store)
    elif job.program.group:
        launch_groups(builder, store, f"groups of {job.operands[0].shape[-1]} columns")
    elif store.has_blocks:
        launch_groups(builder, store, f"blocks of {store.block[0]}x{store.block[1]}")
    else:
        _launch(builder, _simplified(store), "elementwise", config)
    return builder.finish()


def copy_candidates(job: Job) -> dict[str, CopyConfig]:
    """What the autotuner times: the chosen kernel with other warp counts and, if it takes any tile, larger tiles."""
    builder, shape = PlanBuilder(job.device, job.slots), job.operands[0].shape
    if 0 in shape or job.program.group or job.program.block != NO_BLOCK:
        return {}
    store = make_store(builder, job.program, shape, job.operands + job.arguments, job.out, job.settings)
    chosen = choose_copy(_simplified(store))
    configs = [chosen._replace(warps=warps) for warps in (2, 4, 8)]
    if chosen.kernel in ("transpose", "pointwise"):
        rows, columns = chosen.tile
        tiles = [(2 * rows, columns), (rows, 2 * columns), (2 * rows, 2 * columns)]
        configs += [chosen._replace(tile=tile, warps=8) for tile in tiles]
    return {f"{x.kernel} {'x'.join(map(str, x.tile))}, {x.warps} warps": x for x in configs}


def launch_copy(builder: PlanBuilder, source: Strided, target: Strided, why: str) -> None:
    """Add a copy into a workspace. If its pitch is a multiple of 16 bytes, the rows' padding may be overwritten."""
    store = Store(identity(source.dtype, target.dtype), (source,), (target,))
    store = store.reshaped(lambda tensor: tensor.broadcast_to(source.shape))
    if math.prod(source.shape[:-1]) > 1 and _is_misaligned(store):
        _launch(builder, store, why, _realign_tiling(store))
    else:
        _launch(builder, _simplified(store), why, None)


def _launch(builder: PlanBuilder, store: Store, why: str, config: CopyConfig | None) -> None:
    config = config or choose_copy(store)
    _LAUNCHERS[config.kernel](builder, store, config, why)


def _moves_bits(store: Store) -> bool:
    program, dtype = store.program, store.results[0].dtype
    return (
        len(store.arguments) == len(store.results) == 1
        and store.arguments[0].alignment > 0
        and store.arguments[0].dtype == dtype
        and program.inputs[0] in (dtype, computed_in(dtype))
        and not (program.nodes or program.outputs[0].reduction)
    )


def _simplified(store: Store) -> Store:
    """Merge axes where possible, and put the results' contiguous axis last, after the arguments' if that differs."""
    fullest = max(store.results + store.arguments, key=lambda tensor: sum(map(bool, tensor.strides)))
    order = sorted(range(len(store.shape)), key=lambda axis: -fullest.strides[axis])
    store = store.with_tensors(merge_axes([tensor.select(order) for tensor in store.tensors]))
    if _moves_bits(store):
        store = _in_words(store)
    store = _with_two_axes(store)
    crosswise = [x.strides.index(1) for x in store.arguments if x.strides[-1] > 1 and 1 in x.strides]
    return _with_axis_at(store, crosswise[0], -2) if crosswise else store


def _with_two_axes(store: Store) -> Store:
    while len(store.shape) < 2:
        store = store.reshaped(lambda tensor: tensor.inserted(0, 1))
    return store


def _with_axis_at(store: Store, axis: int, position: int) -> Store:
    order = [other for other in range(len(store.shape)) if other != axis]
    order.insert(len(store.shape) + position, axis)
    return store.reshaped(lambda tensor: tensor.select(order))


def _row_alignment(tensor: Strided, axis: int = -1) -> int:
    """The bytes that divide the address of every run along `axis`."""
    others = [stride for other, stride in enumerate(tensor.strides) if other != axis % len(tensor.shape)]
    return gcd(tensor.alignment, *(stride * tensor.dtype.itemsize for stride in others))


def _retyped(tensor: Strided, size: int) -> Strided:
    """The same bytes as integers of `size` bytes. Unless that is its own size, its last axis is contiguous."""
    itemsize = tensor.dtype.itemsize
    if size == itemsize:
        return tensor._replace(dtype=_WORDS[size])
    shape = (*tensor.shape[:-1], ceil_div(tensor.shape[-1] * itemsize, size))
    strides = (*(stride * itemsize // size for stride in tensor.strides[:-1]), 1)
    return tensor._replace(dtype=_WORDS[size], shape=shape, strides=strides)


def _in_words(store: Store) -> Store:
    """Retype a plain copy as integers, so that every bit survives and types share kernels. Short runs become words."""
    size = store.results[0].dtype.itemsize
    if store.shape and all(tensor.strides[-1] == 1 for tensor in store.tensors):
        run = store.shape[-1] * size
        size = max(size, gcd(8 if run == 8 else 4, run, *map(_row_alignment, store.tensors)))
    source, target = merge_axes([_retyped(tensor, size) for tensor in store.tensors])
    return Store(identity(source.dtype, source.dtype), (source,), (target,))


def choose_copy(store: Store) -> CopyConfig:
    config = None
    # These kernels load the first argument through an iterator, so it must be in memory.
    in_memory = store.arguments and store.arguments[0].alignment
    if in_memory and not any(output.reduction for output in store.program.outputs):
        config = _channels_tiling(store) or _odd_rows_tiling(store) or _transpose_tiling(store) or _runs_tiling(store)
        if not config and _is_misaligned(store) and store.shape[-1] * store.results[0].dtype.itemsize % 16 == 0:
            config = _realign_tiling(store)
    return config or CopyConfig("pointwise", *pointwise_tiling(store))


def _widest(store: Store) -> int:
    """The bytes in an element of the widest tensor that is as large as the tile."""
    return max((tensor.dtype.itemsize for tensor in store.tensors if all(tensor.strides[-2:])), default=4)


def _crosses(store: Store) -> bool:
    source = store.arguments[0]
    return source.strides[-2] == 1 and source.strides[-1] > 1 and store.results[0].strides[-1] == 1


def _channels_tiling(store: Store) -> CopyConfig | None:
    if not _crosses(store):
        return None
    source, (m, n) = store.arguments[0], store.shape[-2:]
    vector, channels, pixels = VECTOR_BYTES // source.dtype.itemsize, min(m, n), max(m, n)
    if channels > _MOST_CHANNELS or channels % vector == 0 or pixels % vector or pixels < 256:
        return None
    if m < n:
        fits = source.strides[-1] == m and _row_alignment(source.select(range(len(store.shape) - 1))) == VECTOR_BYTES
        return CopyConfig("split_channels", (128, vector)) if fits else None
    fits = _row_alignment(source, -2) == VECTOR_BYTES and all(
        tensor.strides[-2] == n * tensor.strides[-1] for tensor in store.tensors[1:]
    )
    return CopyConfig("merge_channels", (128, vector)) if fits else None


def _odd_rows_tiling(store: Store) -> CopyConfig | None:
    """The tile for narrow types in unaligned rows. The matrix must hold a tile and one vector more."""
    (m, n), target = store.shape[-2:], store.results[0]
    rows, columns = (64, 128) if n >= 1024 else (128, 64)
    if not (_moves_bits(store) and _crosses(store)) or target.dtype.itemsize > 2 or m < rows or n < 2 * columns:
        return None
    if _row_alignment(target) == _row_alignment(store.arguments[0], -2) == VECTOR_BYTES:
        return None
    return CopyConfig("transpose_to_odd_rows", (rows, columns), warps=rows // 32)


def _transpose_tiling(store: Store) -> CopyConfig | None:
    """A tile of whole cache lines on both sides. If one axis is too short, the other grows."""
    if not _crosses(store):
        return None
    source, (m, n), itemsize = store.arguments[0], store.shape[-2:], _widest(store)
    side = max(CACHE_LINE_BYTES // itemsize, 64 if itemsize <= 4 else 32)
    rows = power_of_two(m, 1, side * side // power_of_two(n, 1, side))
    columns = power_of_two(n, 1, side * side // rows)
    aligned = min(_row_alignment(source, -2), _row_alignment(store.results[0])) == VECTOR_BYTES
    fold = min(4 // source.dtype.itemsize, columns) if aligned and source.dtype.itemsize == 1 else 1
    return CopyConfig("transpose", (rows, columns), warps=8 if side * side * itemsize > _TILE_BYTES else 4, fold=fold)


def _layer_axis(store: Store) -> int:
    """The axis along which the source's runs lie closest together."""
    strides = store.arguments[0].strides
    return min(range(len(strides) - 1), key=lambda axis: (strides[axis] or math.inf, -axis))


def _runs_tiling(store: Store) -> CopyConfig | None:
    """A tile with enough rows to fill a cache line of the result, and then layers that are adjacent in the source."""
    run, layer = power_of_two(store.shape[-1], 1, 2**62), _layer_axis(store)
    run_bytes = run * _widest(store)
    if store.arguments[0].strides[-1] != 1 or run_bytes > _LONGEST_RUN_BYTES or layer == len(store.shape) - 2:
        return None
    runs = _TILE_BYTES // run_bytes
    layers = power_of_two(store.shape[layer], 1, runs // power_of_two(store.shape[-2], 1, max(4, 128 // run_bytes)))
    return CopyConfig("move_runs", (layers, power_of_two(store.shape[-2], 1, runs // layers), run))


def _is_misaligned(store: Store) -> bool:
    """Whether a plain copy of contiguous rows has its target's aligned, and not its source's."""
    return (
        _moves_bits(store)
        and all(tensor.strides[-1] == 1 for tensor in store.tensors)
        and _row_alignment(store.arguments[0]) < _row_alignment(store.results[0]) == VECTOR_BYTES
    )


def _realign_tiling(store: Store) -> CopyConfig:
    vectors, most = ceil_div(store.shape[-1] * store.results[0].dtype.itemsize, VECTOR_BYTES), _TILE_BYTES // 16
    rows = power_of_two(store.shape[-2], 1, most // power_of_two(vectors, 1, 32))
    return CopyConfig("realign", (rows, power_of_two(vectors, 1, most // rows)))


def _start(
    builder: PlanBuilder, store: Store, config: CopyConfig, tiles: Sequence[int], arguments: Sequence[Any], why: str
) -> None:
    """Launch the config's kernel with one program for each tile."""
    kernel = getattr(kernels, config.kernel)
    name = kernel_name(f"copy_{config.kernel}", config.tile, program=store.program)
    builder.launch(kernel, math.prod(tiles), arguments, why, name=name, num_warps=config.warps, **store.options)


def _apart_from_source(store: Store) -> tuple[Strided, Store]:
    """Split off the first argument, which the kernel loads itself and hands to the store stage as an accumulator."""
    return store.arguments[0], store._replace(arguments=store.arguments[1:])


def _launch_transpose(builder: PlanBuilder, store: Store, config: CopyConfig, why: str) -> None:
    (source, rest), (*batch, m, n), (rows, columns) = _apart_from_source(store), store.shape, config.tile
    extents = (extent(store.shape[axis], [(tensor, axis) for tensor in store.tensors]) for axis in (-2, -1))
    with store_stage(builder, rest, (rows, columns)) as stage:
        sizes = (tuple(map(Int, batch)), *extents)
        arguments = (source.view(spanning=(-2, -1)), *sizes, stage, config.tile, config.fold)
        tiles = (*batch, ceil_div(m, rows), ceil_div(n, columns))
        _start(builder, store, config, tiles, arguments, f"{why}, transposed")


def _launch_odd_rows(builder: PlanBuilder, store: Store, config: CopyConfig, why: str) -> None:
    (*batch, m, n), (rows, columns) = store.shape, config.tile
    views = (tensor.view() for tensor in store.tensors)
    arguments = (*views, tuple(map(Int, batch)), Int(m), Int(n), config.tile)
    tiles = (*batch, ceil_div(m, rows), ceil_div(n - VECTOR_BYTES // store.results[0].dtype.itemsize, columns))
    _start(builder, store, config, tiles, arguments, f"{why}, transposed to unaligned rows")


def _launch_runs(builder: PlanBuilder, store: Store, config: CopyConfig, why: str) -> None:
    store = _with_axis_at(store, _layer_axis(store), -3)
    (*batch, layers, m, _), (depth, rows, run) = store.shape, config.tile
    source, rest = _apart_from_source(store)
    with store_stage(builder, rest, (rows, run)) as stage:
        length = extent(store.shape[-1], [(tensor, -1) for tensor in store.tensors])
        stage = stage._replace(extent=(*stage.extent[:-5], Int(layers), *stage.extent[-4:-1], length))
        sizes = (tuple(map(Int, batch)), Int(layers), Int(m))
        arguments = (source.view(spanning=(-3, -2, -1)), *sizes, stage, config.tile)
        tiles = (*batch, ceil_div(layers, depth), ceil_div(m, rows))
        _start(builder, store, config, tiles, arguments, f"{why}, in short runs")


def _launch_channels(builder: PlanBuilder, store: Store, config: CopyConfig, why: str) -> None:
    (source, store), (*batch, m, n), (lanes, vector) = _apart_from_source(store), store.shape, config.tile
    channels, pixels = min(m, n), max(m, n)
    if config.kernel == "merge_channels":
        source, row = source.transposed(), (*batch, 1, m * n)
        store = store.reshaped(lambda x: x._replace(shape=row, strides=(*x.strides[:-2], 0, x.strides[-1])))
    count = Int(pixels, vector, wide=(pixels + lanes * vector) * channels >= 2**31)
    with store_stage(builder, store, (1, lanes * vector)) as stage:
        arguments = (source.view(), tuple(map(Int, batch)), count, stage, channels, lanes, vector)
        tiles, why = (*batch, ceil_div(pixels, lanes * vector)), f"{why}, {channels} channels sorted in registers"
        _start(builder, store, config, tiles, arguments, why)


def _launch_realign(builder: PlanBuilder, store: Store, config: CopyConfig, why: str) -> None:
    source, target = _retyped(store.arguments[0], 1), _retyped(store.results[0], 4)
    (*batch, m, row_bytes), (rows, vectors) = source.shape, config.tile
    length = Int(row_bytes, wide=row_bytes + (vectors + 1) * VECTOR_BYTES >= 2**31)
    source_view, target_view = (tensor.view(spanning=(-2,)) for tensor in (source, target))
    source_bytes = Int(span(source.shape, source.strides))
    tiles = (*batch, ceil_div(m, rows), ceil_div(row_bytes, vectors * VECTOR_BYTES))
    arguments = (source_view, source_bytes, target_view, tuple(map(Int, batch)), Int(m), length, config.tile)
    _start(builder, store, config, tiles, arguments, f"{why}, shifted to 16-byte boundaries")


def _launch_pointwise(builder: PlanBuilder, store: Store, config: CopyConfig, why: str) -> None:
    launch_pointwise(builder, store, why, tiling=((config.tile[0], config.tile[1]), config.warps))


_LAUNCHERS = {
    "pointwise": _launch_pointwise,
    "transpose": _launch_transpose,
    "transpose_to_odd_rows": _launch_odd_rows,
    "move_runs": _launch_runs,
    "split_channels": _launch_channels,
    "merge_channels": _launch_channels,
    "realign": _launch_realign,
}
