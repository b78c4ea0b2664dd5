"""Launches of the Hopper GEMM kernel: its parts, its descriptors and its grid."""

from typing import Any

from ....kernels.gemm import ptx_wgmma, wgmma
from ....kernels.gemm.block_scaled import BLOCK_SCALED
from ....kernels.gemm.gathering import copied_a_tiles, copied_b_tiles
from ....kernels.gemm.loaders import (
    chained_a_tiles,
    chained_b_tiles,
    ragged_a_tiles,
    ragged_b_tiles,
    tma_a_tiles,
    tma_b_tiles,
)
from ....kernels.gemm.mixed_input import MIXED_INPUT
from ....kernels.gemm.packed_loaders import packed_a_tiles
from ....kernels.gemm.parts import Parts
from ....kernels.gemm.pipeline import KernelSchedule
from ....kernels.gemm.scaled_loaders import scaled_a_tiles, scaled_b_tiles
from ....kernels.gemm.sm90 import hopper_gemm
from ....kernels.gemm.warp_mma import WARP_MMA
from ....runtime.plan import Int
from ...builder import PlanBuilder
from ...names import kernel_name
from ...store import Store, store_stage
from ...strided import Strided
from ..problem import Problem, Scheduling, second_kernel, split_k
from ..ragged import with_biases
from ..spec import K, M, N
from .config import HopperConfig
from .memory import shared_memory
from .panels import make_panels, make_segments, multicast, pipeline_maker
from .scheduling import kernel_cluster, plan_scheduler
from .staging import obstacle_to_blocks, stage_tile, staged, unstaged
from .support import obstacle_to_config, realigned

_REGISTERS = 512  # that a multiprocessor has for each of a warpgroup's threads


def launch_hopper(builder: PlanBuilder, problem: Problem, config: HopperConfig, why: str) -> None:
    """Add the launches of one configuration."""
    problem = realigned(builder, realigned(builder, problem), config.realigned)
    trimmed = f", {config.columns} columns in use" * (config.columns != config.compiled_columns)
    cluster = ", clusters of {}x{}".format(*config.cluster) * config.multicasts
    why = f"Hopper kernel, {config.name}{trimmed}{cluster}{', by mma.sync' * config.has_warp_mma(problem)}: {why}"
    if config.tail and config.tail[0] < problem.mnk[0]:  # it may have been chosen for more rows
        start, tail = config.tail
        _launch_tiles(builder, problem.rows(0, start), config._replace(tail=None), why)
        problem, config = problem.rows(start, problem.mnk[0] - start), tail
        why = "the rows that would leave a last wave nearly empty"
    _launch_tiles(builder, problem, config, why)


def _launch_tiles(builder: PlanBuilder, problem: Problem, config: HopperConfig, why: str) -> None:
    """The kernel in one tile size, with whatever must schedule it and finish its results."""
    if why_not := obstacle_to_config(problem, config):
        raise ValueError(f"the Hopper kernel cannot run this product as {config.name}: {why_not}")
    scheduling = plan_scheduler(builder, problem, config)
    with split_k(builder, problem, scheduling.splits) as store:
        why_later = "a swapped tile has its groups across warps" if config.swapped and store.has_groups else None
        why_later = why_later or obstacle_to_blocks(store, config, config.tile(problem))
        with second_kernel(builder, store, problem.ragged_axis, why_later) as store:
            store = with_biases(store, problem, scheduling.partition)
            # TMA cuts a block off only along an axis that is not the contiguous one, so it stores only whole columns.
            if problem.ragged_axis == N:
                store = store.reshaped(lambda x: x._replace(alignment=min(x.alignment, x.dtype.itemsize)))
            _launch_kernel(builder, problem, store, config, scheduling, why)


def _loaders(problem: Problem) -> tuple[Any, Any]:
    """For the operands along the tile's rows, and for those along its columns."""
    if problem.is_block_scaled:
        return scaled_a_tiles, scaled_b_tiles
    if problem.later:
        return chained_a_tiles, chained_b_tiles
    if problem.mixed:
        return packed_a_tiles, tma_b_tiles
    a, b = (ragged_a_tiles, ragged_b_tiles) if problem.ragged_axis == K else (tma_a_tiles, tma_b_tiles)
    return copied_a_tiles if problem.gathered_side == "a" else a, copied_b_tiles if problem.gathered_side == "b" else b


def _mma(problem: Problem, config: HopperConfig) -> wgmma.Mma:
    if config.has_warp_mma(problem):
        return WARP_MMA
    if problem.quantized:
        return MIXED_INPUT if problem.mixed else BLOCK_SCALED
    return ptx_wgmma.ANY_WIDTH if config.inline_ptx else wgmma.PROMOTED if problem.promotes else wgmma.PLAIN


def _launch_kernel(
    builder: PlanBuilder, problem: Problem, store: Store, config: HopperConfig, scheduling: Scheduling, why: str
) -> None:
    make_scheduler, partition, programs, splits = scheduling
    parts = Parts(make_scheduler, *_loaders(problem), _mma(problem, config), pipeline_maker(problem, config))
    tile, (a, loaded, bs) = config.tile(problem), make_panels(problem, config)
    a, bs = multicast((a, bs)) if config.takes_a_cluster(problem) else (a, bs)
    segments = make_segments(problem, config)
    store = store.reshaped(Strided.transposed) if config.swapped else store
    memory, band = shared_memory(builder.device, problem, store, config), config.band(problem)
    store, staging = staged(store, memory, config, band, problem.ragged_axis == M, bs[0].trimmed_width)

    producer_warps = 4 if problem.gathered_side else 1
    is_early = config.loads_early(problem)
    constant = ((0,) if config.swapped else tuple(range(1, 1 + len(bs)))) if is_early else ()
    schedule = KernelSchedule(
        tile,
        memory.stages,
        config.consumers,
        producer_warps,
        kernel_cluster(problem, config),
        constant,
        config.bands,
        config.epilogue_warps,
    )
    cluster = 2 if splits == 1 and config.shares_columns(builder.device, problem, programs) else config.cluster_size
    options = {"num_warps": config.consumer_warps, **builder.overlap, **store.options}
    if (warpgroups := config.occupancy * (config.consumer_warps * config.storers // 4 + 1)) > 2:
        options["maxnreg"] = _REGISTERS // warpgroups // 8 * 8  # an even share, until the producer gives most of its up
    elif is_early:
        options["maxnreg"] = _REGISTERS // 4  # which leaves half to the small kernels that it starts up behind

    traits = "splitk" * (splits > 1), "promoted" * (problem.promotes and not problem.groups), *problem.traits
    traits += ("early",) * is_early
    name = kernel_name("sm90_gemm", tile, *config.traits, *traits, program=store.program)
    with store_stage(builder, store, stage_tile(store, (band[0], config.used_tile(problem)[1]))) as stage:
        sizes = (tuple(map(Int, store.shape[:-2])), *map(Int, config.extent(problem)))
        arguments = (a, loaded, bs, segments, *sizes, partition, unstaged(stage, staging), staging, schedule, parts)
        builder.launch(hopper_gemm, programs, arguments, why, name=name, cluster=cluster, **options)
