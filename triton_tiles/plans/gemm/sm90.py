"""Launches of the Hopper GEMM kernel: its parts, its descriptors and its grid."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...kernels.gemm import wgmma
from ...kernels.gemm.loaders import chained_a_tiles, chained_b_tiles, tma_a_tiles, tma_b_tiles
from ...kernels.gemm.parts import Parts
from ...kernels.gemm.pipeline import Link, Panel
from ...kernels.gemm.schedulers import Partition, make_persistent_scheduler
from ...kernels.gemm.sm90 import Schedule, hopper_gemm
from ...runtime.plan import Descriptor, Int
from ..builder import PlanBuilder
from ..names import kernel_name
from ..store import store_stage
from ..strided import CACHE_LINE_BYTES, Strided, ceil_div
from .problem import Problem, split_k
from .sm90_config import HopperConfig
from .staging import divide_memory, staged, unstaged

_CORNER_STEP = 16  # elements, which keeps the alignment of any type


class MainLoop(NamedTuple):
    """What the kernel needs besides its store stage. `partition` goes to the scheduler, and `traits` into its name."""

    parts: Parts
    partition: Any
    a: Panel
    a_quarters: Int | None
    bs: tuple[Panel, ...]
    programs: int
    traits: tuple[str, ...]
    cluster: int = 1
    ragged_rows: bool = False


def launch_hopper(builder: PlanBuilder, problem: Problem, config: HopperConfig, why: str) -> None:
    """Add the launches of one configuration. TMA must be able to read the operands."""
    m, n, _ = problem.mnk
    if config.tail:
        start, tail = config.tail
        launch_hopper(builder, problem.rows(0, start), config._replace(tail=None), why)
        launch_hopper(
            builder, problem.rows(start, m - start), tail, "the rows that would leave a last wave nearly empty"
        )
        return

    tile = config.tile(problem)
    tiles = math.prod(problem.batch) * ceil_div(m, tile[0]) * ceil_div(n, tile[1])
    partition, splits = _partition(problem, config, _k_ends(problem, tile[2])[-1] // tile[2], tiles)
    mma = wgmma.PROMOTED if problem.promotes else wgmma.PLAIN
    loaders = (chained_a_tiles, chained_b_tiles) if problem.later else (tma_a_tiles, tma_b_tiles)
    programs = min(tiles * splits, builder.device.multiprocessors)
    # Small tiles wait for their fetches, and the two SMs of a TPC wait less if they fetch the same columns.
    shares_columns = config.rows == 64 and m > 64 and splits == 1
    cluster = 2 if shares_columns and programs % 2 == 0 and 2 * programs > builder.device.multiprocessors else 1
    main_loop = MainLoop(
        Parts(make_persistent_scheduler, *loaders, mma),
        partition,
        *make_panels(problem, config),
        programs,
        ("splitk" * (splits > 1), "promoted" * problem.promotes, "chained" * bool(problem.later)),
        cluster,
    )
    with split_k(builder, problem, splits) as store:
        launch_main_loop(builder, problem._replace(store=store), config, main_loop, why)


def launch_main_loop(builder: PlanBuilder, problem: Problem, config: HopperConfig, loop: MainLoop, why: str) -> None:
    """Give a main loop its store stage and its shared memory, and launch the kernel."""
    tile, stage_bytes = config.tile(problem), (config.rows + config.columns) * config.step_bytes(problem)
    memory = divide_memory(builder.device.shared_bytes, problem.store, config, stage_bytes)
    store, staging = staged(problem.store, memory, config, loop.ragged_rows)
    gathers = any(panel.gathered for panel in (loop.a, *loop.bs))
    schedule = Schedule(tile, memory.stages, config.consumers, producer_warps=4 if gathers else 1)
    options = {"num_warps": config.consumer_warps, **builder.overlap, **store.options}
    if config.consumer_warps * config.consumers == 8:
        options["maxnreg"] = 168  # an even share for three warpgroups, until the producer gives most of its up
    name = kernel_name("sm90_gemm", tile, config.schedule, *loop.traits, program=store.program)
    with store_stage(builder, store, tile[:2]) as stage:
        sizes = (tuple(map(Int, store.shape[:-2])), *map(Int, problem.mnk[:2]))
        operands, store_stages = (loop.a, loop.a_quarters, loop.bs), (unstaged(stage, staging), staging)
        arguments = (*operands, *sizes, loop.partition, *store_stages, schedule, loop.parts)
        builder.launch(hopper_gemm, loop.programs, arguments, why, name=name, cluster=loop.cluster, **options)


def make_panels(problem: Problem, config: HopperConfig) -> tuple[Panel, Int, tuple[Panel, ...]]:
    """The panel of A, how many quarters of its rows are loaded, and the panels of B."""
    depth = config.tile(problem)[2]
    return *_a_panel(problem, config.rows, depth), _b_panels(problem, config, depth)


def _k_ends(problem: Problem, depth: int) -> list[int]:
    """Where each term ends along K. The next one starts with a new step."""
    return list(itertools.accumulate(ceil_div(k, depth) * depth for k in problem.depths))


def _panel(
    terms: Sequence[Sequence[Any]], k_ends: list[int], start: int, width: int, depth: int, rows_moved: int = 0
) -> Panel:
    """A panel of each term's operands, which are (*batch, M or N, K) or absent, and share the `width`."""
    share, k_major = width // len(terms[0]), all(operand.suits_tma for operand in terms[0])

    def described(x: Strided) -> Descriptor:
        descriptor = x.descriptor(share, depth) if k_major else x.transposed().descriptor(depth, share)
        return replace(descriptor, rounds_to_tf32=x.dtype == torch.float32, rows_moved=rows_moved or None)

    first, *later = (tuple(described(x or next(filter(None, term))) for x in term) for term in terms)
    links = zip(k_ends, later, (tuple(x is None for x in term) for term in terms[1:]), strict=False)
    return Panel(first, k_major, start, width, tuple(Link(Int(k, 16), blocks, absent) for k, blocks, absent in links))


def _a_panel(problem: Problem, rows: int, depth: int) -> tuple[Panel, Int]:
    """The panel of A, and how many quarters of its rows are loaded."""
    quarters = min(ceil_div(4 * problem.a.shape[-2], rows), 4) if problem.a.suits_tma else 4
    terms = [[problem.a], *([term.a] for term in problem.later)]
    return _panel(terms, _k_ends(problem, depth), 0, rows, depth, rows * (quarters % 4) // 4), Int(quarters)


def _b_panels(problem: Problem, config: HopperConfig, depth: int) -> tuple[Panel, ...]:
    if len(problem.bs) > 1 and len(config.panel_widths) > 1:
        raise ValueError(f"a pair of weights shares one panel, so it cannot have {config.columns} columns")
    terms = [[b and b.transposed() for b in bs] for bs in (problem.bs, *(term.bs for term in problem.later))]
    spans = zip(itertools.accumulate(config.panel_widths, initial=0), config.panel_widths, strict=False)
    return tuple(_panel(terms, _k_ends(problem, depth), start, width, depth) for start, width in spans)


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
