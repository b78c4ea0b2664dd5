"""Counts what one launch of the Hopper kernel must do, for the cost model."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ....runtime.device import Device
from ...builder import PlanBuilder
from ...store import Store
from ...strided import CACHE_LINE_BYTES, VECTOR_BYTES, Strided, ceil_div
from ..problem import Problem, partial_sums
from ..spec import K
from .config import MOST_TOKENS_TO_STAGE_SCALES, HopperConfig
from .counts import (
    Dequantizing,
    Fetching,
    Multiplying,
    Overheads,
    Requesting,
    SharedMemory,
    Storing,
    Traffic,
    Waiting,
    Workload,
)
from .memory import shared_memory
from .panels import is_k_major, sides
from .scheduling import k_tiles, stream_k_shares
from .staging import MemoryDivision

_AREA = 128 * 256
_THOUSAND_ROWS = 0.128  # megabytes
_SPECIAL_COST = 8  # in simple operations
_SPECIAL_FUNCTIONS = {"gelu", "gelu_backward", "sigmoid", "exp", "tanh", "erf", "log", "div", "pow", "sin", "cos"}


class _Schedule(NamedTuple):
    """How the tiles fall to the programs. `waves`, `steps` and `fixups` are those of the busiest."""

    tiles: int
    parts: int  # of K, that a second kernel adds
    programs: int
    waves: int
    steps: float
    fixups: int = 0
    streamed_tiles: int = 0


def full_size(tensors: Sequence[Strided]) -> list[Strided]:
    return [x for x in tensors if all(x.strides[-2:])]


def row_alignment(operand: Strided) -> int:
    return max(math.gcd(max(operand.strides[-2:]) * operand.dtype.itemsize, CACHE_LINE_BYTES), VECTOR_BYTES)


def _fetch_alignments(problem: Problem, config: HopperConfig) -> tuple[int, int]:
    """The alignment in bytes of the operand along a tile's rows, and of the one along its columns."""
    terms = sides(problem, config)
    down, across = (
        CACHE_LINE_BYTES if name in config.realigned else row_alignment(operands[0][0])
        for name, operands in zip("ba" if config.swapped else "ab", terms, strict=True)
    )
    if config.inline_ptx and not is_k_major(terms[1]):  # its tiles may start in the middle of a cache line
        across = math.gcd(across, config.columns * problem.a.dtype.itemsize)
    return down, across


def workload(device: Device, problem: Problem, config: HopperConfig) -> Workload:
    """Of a configuration without a tail."""
    schedule = _schedule(device, problem, config)
    store = partial_sums(PlanBuilder(device, 0), problem, schedule.parts) if schedule.parts > 1 else problem.store
    store = store.reshaped(Strided.transposed) if config.swapped else store
    memory = shared_memory(device, problem, store, config)

    is_whole = config.splits == 1 and not config.stream_k
    is_paired = is_whole and config.shares_columns(device, problem, schedule.programs)
    loads = _loads(problem, config, is_paired)
    fetching = _fetching(loads)
    stored_run = config.band(problem)[0] if config.swapped else memory.block_columns
    traffic = _traffic(problem, schedule, loads, stored_run)
    sharing = ceil_div(schedule.programs, device.multiprocessors)  # programs, whose waits overlap
    waits = 128 / config.step_bytes(problem) / sharing
    is_crowded = 2 * schedule.programs > device.multiprocessors or config.multicasts
    missed = traffic.read / _THOUSAND_ROWS / max(schedule.tiles * _depth(problem), 1)  # by a program, in one step
    return Workload(
        tiles=schedule.waves,
        steps=schedule.steps * sharing,
        mean_steps=schedule.tiles * _depth(problem) / device.multiprocessors,
        last_wave=_last_wave(device, config, schedule, is_paired),
        is_crowded=is_crowded,
        is_grouped=bool(problem.groups),
        is_ping_pong=config.consumers == 2,
        multiplying=_multiplying(problem, config),
        dequantizing=_dequantizing(problem, config, config.consumer_warps * sharing == 4),
        fetching=fetching,
        requesting=_requesting(device, schedule, loads, missed),
        shared_memory=SharedMemory(sum(fetching), _rows_read(problem, config)),
        waiting=_waiting(problem, waits, memory.stages, missed * (1 + is_crowded)),
        storing=_storing(problem, store, config, memory, schedule.parts),
        traffic=traffic,
        overheads=_overheads(device, problem, config, schedule),
    )


def _depth(problem: Problem) -> float:
    """In steps."""
    return problem.mean_mnk[2] * problem.a.dtype.itemsize / 128


def _schedule(device: Device, problem: Problem, config: HopperConfig) -> _Schedule:
    tiles, wave = _tiles(problem, config), config.wave(device)
    waves = ceil_div(tiles * config.splits, wave)
    if config.stream_k:
        whole, share, clusters = stream_k_shares(device, problem, config)
        steps = _depth(problem) * (whole + share / k_tiles(problem, config))
        fixups = ceil_div(k_tiles(problem, config), share)
        return _Schedule(tiles, 1, clusters * config.cluster_size, waves, steps, fixups, tiles - whole * wave)
    parts = 2 if config.uneven else config.splits
    longest_part = config.uneven / (config.uneven + 1) if config.uneven else 1 / parts
    at_once = config.step_bytes(problem) // 128 if problem.mixed else 1
    steps = at_once * math.ceil(_depth(problem) * longest_part / at_once)
    return _Schedule(tiles, parts, min(tiles * parts, wave), waves, waves * steps)


def _last_wave(device: Device, config: HopperConfig, schedule: _Schedule, is_paired: bool) -> tuple[float, float]:
    """Memory serves every TPC alike. So within one wave, those that have two programs are left to finish alone."""
    if config.stream_k:
        return 1, 1
    tiles = schedule.tiles * config.splits
    is_uneven = tiles < device.multiprocessors and not (is_paired or config.multicasts)
    wave = ceil_div(device.multiprocessors, 2) if is_uneven else device.multiprocessors
    earlier = (tiles - 1) // wave
    return 1 / (earlier + 1), 1 - earlier * wave / tiles


def _matrices(problem: Problem) -> float:
    """How many products of `mean_mnk` it has. An empty group of rows or columns costs nothing."""
    if not problem.groups:
        return math.prod(problem.batch)
    groups, axis = problem.groups.offsets.shape[0], problem.ragged_axis
    if axis is None or axis == K:
        return groups
    return groups * (1 - math.exp(-problem.mnk[axis] / groups))


def _tiles(problem: Problem, config: HopperConfig) -> int:
    """The number to expect, where groups differ in size: each leaves half of its last tile empty."""
    if not problem.groups:
        return config.tiles(problem)
    rows, columns = config.used_tile(problem)
    tiles = _matrices(problem)
    for axis, size in enumerate((columns, rows) if config.swapped else (rows, columns)):
        mean = problem.mean_mnk[axis]
        tiles *= max(mean / size + 0.5, 1) if axis == problem.ragged_axis else ceil_div(mean, size)
    return math.ceil(tiles)


def _weight_share(problem: Problem) -> float:
    """A weight's bytes over those of an element of `a`."""
    return problem.mixed.bits / 16 if problem.mixed else 1


def _multiplying(problem: Problem, config: HopperConfig) -> Multiplying:
    area = config.rows * config.columns / _AREA
    counts = {"area": area}
    if problem.promotes:
        kind = "scaled_area" if problem.is_block_scaled else "promoted_area"
        counts["lone_" * (config.consumer_warps == 4) + kind] = area
    return Multiplying(**counts)


def _dequantizing(problem: Problem, config: HopperConfig, is_lone: bool) -> Dequantizing:
    if not problem.mixed:
        return Dequantizing()
    rows, has_warp_mma = config.rows / 1000, config.has_warp_mma(problem)
    waits_for_scales = config.columns <= MOST_TOKENS_TO_STAGE_SCALES and not config.scale_bytes(problem)
    return Dequantizing(
        **{problem.mixed.name + "_for_warp_mma" * has_warp_mma: rows},
        unstaged_scales=rows * waits_for_scales,
        lone_rows=rows * (is_lone and not has_warp_mma),
        lone_rows_for_warp_mma=rows * (is_lone and has_warp_mma),
        area=config.rows * config.columns / _AREA,
    )


def _waiting(problem: Problem, waits: float, stages: int, missed: float) -> Waiting:
    held = waits / max(stages - 1, 1) if problem.mixed else 0
    return Waiting(barriers=waits, latency=waits / max(stages, 1), held_latency=held, misses=missed)


def _rows_read(problem: Problem, config: HopperConfig) -> float:
    """Each wgmma reads 64 rows of A, unless those are dequantised weights in registers, and its panel of B."""
    panels = 0 if problem.mixed else 1 if config.inline_ptx else len(config.panel_widths)
    return config.rows // 64 * (64 * panels + config.columns) / 1000


class _Load(NamedTuple):
    """What one step loads of an operand: so many thousands of `rows`, which so many `sharers` get by multicast."""

    rows: float
    alignment: int
    sharers: int
    is_paired: bool = False


def _loads(problem: Problem, config: HopperConfig, is_paired: bool) -> tuple[_Load, _Load]:
    """Of the operand along the tile's rows, and of the one along its columns."""
    m, rows, columns = problem.mnk[0], config.rows, config.columns
    if config.inline_ptx and not is_k_major(sides(problem, config)[1]):
        columns = config.stage_columns(problem)
    rows, columns = (rows, min(columns, m)) if config.swapped else (min(rows, m), columns)
    down, across = _fetch_alignments(problem, config)
    return (
        _Load(rows * _weight_share(problem) / 1000, down, config.cluster[1]),
        _Load(columns / 1000, across, config.cluster[0], is_paired and across == CACHE_LINE_BYTES),
    )


def _fetching(loads: Sequence[_Load]) -> Fetching:
    counts = defaultdict[str, float](float)
    for rows, alignment, sharers, is_paired in loads:
        if sharers == 1:
            counts["paired" if is_paired else f"at_{alignment}"] += rows
        elif sharers == 2:
            counts[f"multicast_at_{alignment}" if alignment <= 32 else "multicast"] += rows
        else:
            counts["multicast_to_4"] += rows
    return Fetching(**counts)


def _requesting(device: Device, schedule: _Schedule, loads: Sequence[_Load], missed: float) -> Requesting:
    busy, counts = min(schedule.programs / device.multiprocessors, 1), defaultdict[str, float](float)
    for rows, alignment, sharers, is_paired in loads:
        counts[f"at_{alignment}"] += busy * rows / (2 if is_paired else sharers)
    streamed = schedule.streamed_tiles / schedule.tiles * sum(counts.values())
    return Requesting(**counts, missed=busy * missed, streamed=streamed)


def _storing(problem: Problem, store: Store, config: HopperConfig, memory: MemoryDivision, parts: int) -> Storing:
    area = config.rows * config.compiled_columns / _AREA
    if parts > 1:  # a second kernel runs the epilogue
        return Storing(tiles=1, partial_sums=area)
    area /= len(problem.bs)
    operations = [node.op for node in store.program.nodes if node.op not in ("const", "cast")]
    computed = area * sum(_SPECIAL_COST if op in _SPECIAL_FUNCTIONS else 1 for op in operations)
    stored = area * sum(x.dtype.itemsize for x in full_size(store.results))
    staged = area * sum(store.arguments[index].dtype.itemsize for index in memory.arguments)
    unstaged = area * sum(x.dtype.itemsize for x in full_size(_unstaged(store, memory)))
    return Storing(
        tiles=1,
        bytes=stored * (not config.swapped),
        transposed_bytes=stored * config.swapped,
        narrow_bytes=stored * (not config.swapped and memory.block_columns < 64),
        staged_bytes=staged * (not config.swapped),
        staged_transposed_bytes=staged * config.swapped,
        unstaged_bytes=unstaged * (not config.swapped),
        unstaged_transposed_bytes=unstaged * config.swapped,
        operations=computed * (not config.swapped),
        transposed_operations=computed * config.swapped,
        reductions_along_rows=area * sum(x.strides[-1] == 0 for x in store.results),
        reductions_down_columns=area * sum(x.strides[-2] == 0 and x.strides[-1] != 0 for x in store.results),
    )


def _unstaged(store: Store, memory: MemoryDivision) -> list[Strided]:
    return [x for index, x in enumerate(store.arguments) if index not in memory.arguments and x.alignment]


def _traffic(problem: Problem, schedule: _Schedule, loads: Sequence[_Load], stored_run: int) -> Traffic:
    (m, n, k), store, matrices = problem.mean_mnk, problem.store, _matrices(problem) / 1e6
    operands = matrices * (m + n * len(problem.bs) * _weight_share(problem)) * k * problem.a.dtype.itemsize
    arguments = matrices * m * n * sum(x.dtype.itemsize for x in full_size(store.arguments) if not x.grouping)
    written = matrices * m * n * sum(x.dtype.itemsize for x in full_size(store.results))
    is_unaligned = row_alignment(store.results[0]) == VECTOR_BYTES
    fetched = schedule.tiles * _depth(problem) * sum(x.rows / x.sharers for x in loads) * _THOUSAND_ROWS
    read_again = schedule.streamed_tiles / schedule.tiles * max(fetched - operands, 0)
    return Traffic(operands + arguments, read_again, written, written * is_unaligned * 64 / stored_run)


def _overheads(device: Device, problem: Problem, config: HopperConfig, schedule: _Schedule) -> Overheads:
    m, n, _ = problem.mean_mnk
    copied = [problem.a] * ("a" in config.realigned) + [*problem.bs] * ("b" in config.realigned)
    parts = schedule.parts * (schedule.parts > 1)
    late = max(2 * schedule.programs - config.wave(device), 0) / schedule.programs
    return Overheads(
        launches=1,
        late_starts=late,
        late_reductions=late * (schedule.parts > 1),
        clusters=config.multicasts,
        ragged_turns=schedule.waves * (config.consumers == 2 and problem.ragged_axis == K),
        stalls=bool(problem.mixed) * config.stream_k / config.occupancy,
        fixups=schedule.fixups,
        fixup_area=schedule.fixups * config.rows * config.compiled_columns / _AREA,
        tables=bool(problem.groups),
        reductions=schedule.parts > 1 or bool(problem.segments),
        parts=parts,
        partial_megabytes=parts * _matrices(problem) * m * n * len(problem.bs) * 4 / 1e6,
        copies=len(copied),
        copied_megabytes=sum(math.prod(x.without_repeats(2).shape) * x.dtype.itemsize for x in copied) / 1e6,
    )
