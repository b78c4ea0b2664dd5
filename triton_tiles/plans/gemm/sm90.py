"""Launches of the Hopper GEMM kernel: its parts, its descriptors and its grid."""

import itertools
import math
from dataclasses import replace

import torch

from ...kernels.gemm import wgmma
from ...kernels.gemm.loaders import tma_a_tiles, tma_b_tiles
from ...kernels.gemm.parts import Parts
from ...kernels.gemm.pipeline import Panel
from ...kernels.gemm.schedulers import Partition, make_persistent_scheduler
from ...kernels.gemm.sm90 import Schedule, hopper_gemm
from ...runtime.plan import Int
from ..builder import PlanBuilder
from ..names import kernel_name
from ..store import store_stage
from ..strided import CACHE_LINE_BYTES, Strided, ceil_div
from .problem import Problem, split_k
from .sm90_config import HopperConfig
from .staging import divide_memory, staged, unstaged

_CORNER_STEP = 16  # elements, which keeps the alignment of any type


def launch_hopper(builder: PlanBuilder, problem: Problem, config: HopperConfig, why: str) -> None:
    """Add the launches of one configuration. TMA must be able to read the operands."""
    m, n, k = problem.mnk
    if config.tail:
        start, tail = config.tail
        launch_hopper(builder, problem.rows(0, start), config._replace(tail=None), why)
        launch_hopper(
            builder, problem.rows(start, m - start), tail, "the rows that would leave a last wave nearly empty"
        )
        return

    step_bytes = config.step_bytes(problem)
    tile = (config.rows, config.columns // len(problem.bs), step_bytes // problem.a.dtype.itemsize)
    tiles = math.prod(problem.batch) * ceil_div(m, tile[0]) * ceil_div(n, tile[1])
    panels = (*_a_panel(problem.a, config.rows, tile[2]), _b_panels(problem, config, tile[2]))
    partition, splits = _partition(problem, config, ceil_div(k, tile[2]), tiles)
    mma = wgmma.PROMOTED if problem.promotes else wgmma.PLAIN
    parts = Parts(make_persistent_scheduler, tma_a_tiles, tma_b_tiles, mma)
    programs = min(tiles * splits, builder.device.multiprocessors)
    # Small tiles wait for their fetches, and the two SMs of a TPC wait less if they fetch the same columns.
    shares_columns = config.rows == 64 and m > 64 and splits == 1
    cluster = 2 if shares_columns and programs % 2 == 0 and 2 * programs > builder.device.multiprocessors else 1

    with split_k(builder, problem, splits) as store:
        memory = divide_memory(builder.device.shared_bytes, store, config, (config.rows + config.columns) * step_bytes)
        store, staging = staged(store, memory, config.rows)
        schedule = Schedule(tile, memory.stages, config.consumers)
        options = {"num_warps": config.consumer_warps, **builder.overlap, **store.options}
        if config.consumer_warps * config.consumers == 8:
            options["maxnreg"] = 168  # an even share for three warpgroups, until the producer gives most of its up
        traits = (config.schedule, "splitk" * (splits > 1), "promoted" * problem.promotes)
        name = kernel_name("sm90_gemm", tile, *traits, program=store.program)
        with store_stage(builder, store, tile[:2]) as stage:
            sizes = (tuple(map(Int, store.shape[:-2])), Int(m), Int(n))
            arguments = (*panels, *sizes, partition, unstaged(stage, staging), staging, schedule, parts)
            builder.launch(hopper_gemm, programs, arguments, why, name=name, cluster=cluster, **options)


def _panel(operands: list[Strided], start: int, width: int, depth: int) -> Panel:
    """A panel of operands that are (*batch, M or N, K), and share the `width`."""
    share, k_major = width // len(operands), all(operand.suits_tma for operand in operands)
    descriptors = [x.descriptor(share, depth) if k_major else x.transposed().descriptor(depth, share) for x in operands]
    return Panel(tuple(replace(x, rounds_to_tf32=x.dtype == torch.float32) for x in descriptors), k_major, start, width)


def _a_panel(a: Strided, rows: int, depth: int) -> tuple[Panel, Int]:
    """The panel of A, and how many quarters of its rows are loaded."""
    panel = _panel([a], 0, rows, depth)
    quarters = min(ceil_div(4 * a.shape[-2], rows), 4) if panel.k_major else 4
    if quarters < 4:
        panel = panel._replace(descriptors=(replace(panel.descriptors[0], rows_moved=rows * quarters // 4),))
    return panel, Int(quarters)


def _b_panels(problem: Problem, config: HopperConfig, depth: int) -> tuple[Panel, ...]:
    if len(problem.bs) > 1 and len(config.panel_widths) > 1:
        raise ValueError(f"a pair of weights shares one panel, so it cannot have {config.columns} columns")
    bs, starts = [b.transposed() for b in problem.bs], itertools.accumulate(config.panel_widths, initial=0)
    return tuple(_panel(bs, start, width, depth) for start, width in zip(starts, config.panel_widths, strict=False))


def _last_corner(problem: Problem, config: HopperConfig) -> tuple[int, ...]:
    """Where the last tile starts along M and along N.

    TMA is slower over a row outside the matrix than over one inside. So the last tile moves back, and writes again
    what its neighbour writes, unless a reduction would count that twice or an argument may be `out`.
    """
    starts = []
    sides = (problem.a, -2, config.rows), (problem.bs[0].transposed(), -1, config.columns // len(problem.bs))
    for operand, axis, tile in sides:
        size, step = operand.shape[-2], _CORNER_STEP if operand.suits_tma else CACHE_LINE_BYTES // 2
        moves = not problem.in_place and all(result.strides[axis] for result in problem.store.results)
        start = (size - 1) // tile * tile
        starts.append(min(start, max(ceil_div(size - tile, step) * step, 0)) if moves else start)
    return tuple(starts)


def _partition(problem: Problem, config: HopperConfig, k_tiles: int, tiles: int) -> tuple[Partition, int]:
    """The scheduler's arguments, and the number of parts of K. The last part may run past K, where TMA reads zeros."""
    row, column = (Int(start, _CORNER_STEP) for start in _last_corner(problem, config))
    if config.uneven and k_tiles > config.uneven:
        short = k_tiles // (config.uneven + 1)
        return Partition((row, column), Int(k_tiles - short), Int(short), Int(tiles), splits_k=True), 2
    part = ceil_div(k_tiles, config.splits)
    return Partition((row, column), Int(part), Int(part), Int(0), splits_k=part < k_tiles), ceil_div(k_tiles, part)
