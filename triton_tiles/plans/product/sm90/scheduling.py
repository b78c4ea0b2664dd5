"""Plans the Hopper kernel's scheduler: where edge tiles start, how K is divided, and how many programs run."""

import torch

from ....kernels.gemm.cluster import Cluster
from ....kernels.gemm.grouped_scheduler import make_grouped_scheduler
from ....kernels.gemm.schedulers import PersistentPartition, make_persistent_scheduler
from ....kernels.gemm.stream_k import MOST_SHARES, StreamK, make_stream_k_scheduler
from ....runtime.device import Device
from ....runtime.plan import Int
from ....runtime.sizes import greatest, least
from ...builder import PlanBuilder
from ...strided import CACHE_LINE_BYTES, ceil_div
from ..problem import Problem, Scheduling
from ..ragged import launch_table, most_tiles
from .config import HopperConfig
from .panels import k_ends, sides, trimmed_width

_CORNER_STEP = 16  # elements, which keeps the alignment of any type


def kernel_cluster(problem: Problem, config: HopperConfig) -> Cluster | None:
    logarithms = (Int(size.bit_length() - 1) for size in config.cluster)
    return Cluster(*logarithms) if config.takes_a_cluster(problem) else None


def k_tiles(problem: Problem, config: HopperConfig) -> int:
    depth = config.tile(problem)[2]
    return k_ends(problem, depth)[-1] // depth


def stream_k_shares(device: Device, problem: Problem, config: HopperConfig) -> tuple[int, int, int]:
    """The whole waves, the steps that each cluster then takes, and how many clusters there are."""
    clusters, depth = config.wave(device) // config.cluster_size, k_tiles(problem, config)
    waves, left = divmod(config.tiles(problem) // config.cluster_size, clusters)
    share = max(ceil_div(left * depth, clusters), ceil_div(depth, MOST_SHARES.value))
    return waves, share, clusters if waves else ceil_div(left * depth, share)


def plan_scheduler(builder: PlanBuilder, problem: Problem, config: HopperConfig) -> Scheduling:
    """The last part of K may run past its end, where TMA reads zeros."""
    if problem.groups:
        rows, columns, step = config.tile(problem)
        tile = (columns, rows, step) if config.swapped else (rows, columns, step)
        programs = least(most_tiles(problem, tile), builder.device.multiprocessors)
        table = launch_table(builder, problem, tile, programs, config.swapped)
        return Scheduling(make_grouped_scheduler, table, programs)
    depth, tiles = k_tiles(problem, config), config.tiles(problem)
    row, column = (Int(start, _CORNER_STEP) for start in _last_corner(problem, config))
    if width := trimmed_width(problem, config):
        column = Int(column.value, width.multiple_of)
    cluster = kernel_cluster(problem, config)
    whole = PersistentPartition((row, column), Int(depth), Int(depth), Int(0), False, cluster, width)
    if config.stream_k:
        waves, share, clusters = stream_k_shares(builder.device, problem, config)
        programs = clusters * config.cluster_size
        partials = builder.workspace((programs, config.rows * config.compiled_columns), problem.accumulator)
        flags = builder.workspace((programs,), torch.int64)
        stream = StreamK(whole, Int(waves), Int(share), partials.pointer(), flags.pointer())
        return Scheduling(make_stream_k_scheduler, stream, programs)
    if config.uneven and depth > config.uneven:
        other = depth // (config.uneven + 1)
        first, long_programs, splits = depth - other, tiles, 2
    else:
        first = other = ceil_div(depth, config.splits)
        long_programs, splits = 0, ceil_div(depth, first)
    partition = whole._replace(
        first_k_tiles=Int(first), k_tiles=Int(other), long_programs=Int(long_programs), splits_k=splits > 1
    )
    programs = least(tiles * splits, config.wave(builder.device))
    return Scheduling(make_persistent_scheduler, partition, programs, splits)


def _last_corner(problem: Problem, config: HopperConfig) -> tuple[int, ...]:
    """Where the last tile starts along the tile's rows and along its columns.

    TMA is slower over a row outside the matrix than over one inside. So the last tile moves back, and writes again
    what its neighbour writes, unless a reduction would count that twice or an argument may be `out`. In stream-K
    the two would cut K in different places, and so race to store sums that are rounded differently.
    """
    starts, axes = [], (-1, -2) if config.swapped else (-2, -1)
    for ((operand, *_), *_), axis, tile in zip(sides(problem, config), axes, config.used_tile(problem), strict=True):
        size, step = operand.shape[-2], _CORNER_STEP if operand.suits_tma else CACHE_LINE_BYTES // 2
        moves = not (problem.in_place or config.stream_k) and all(
            result.strides[axis] for result in problem.store.results
        )
        start = (size - 1) // tile * tile
        moves &= not (problem.quantized and axis == -1)  # it would straddle two blocks of scales
        moves &= problem.store.block[axis] == 1  # or two of the epilogue's
        moves &= not (problem.store.is_padded and axis == -1)  # or start inside a group
        starts.append(least(start, greatest(ceil_div(size - tile, step) * step, 0)) if moves else start)
    return tuple(starts)
