"""Counts what one launch of the Hopper kernel must do. The cost model has a price for each count.

A step goes 128 bytes along K. An area is in tiles of 128×256, and rows are in thousands of 128 bytes each.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ....runtime.device import Device
from ...store import Store
from ...strided import CACHE_LINE_BYTES, VECTOR_BYTES, Strided, ceil_div
from ..problem import Problem
from ..spec import K
from .config import HopperConfig
from .memory import shared_memory
from .panels import is_k_major, sides
from .scheduling import k_tiles, stream_k_shares
from .staging import MemoryDivision

_AREA = 128 * 256
_SPECIAL_FUNCTIONS = {"gelu", "gelu_backward", "sigmoid", "exp", "tanh", "erf", "log", "div", "pow", "sin", "cos"}


class Multiplying(NamedTuple):
    """In one step. Weights are dequantised in thousands of rows."""

    area: float = 0
    promoted_area: float = 0
    lone_promoted_area: float = 0  # with no other warpgroup to multiply meanwhile
    area_with_column_scales: float = 0
    int4: float = 0
    mxfp4: float = 0
    fp8: float = 0
    int4_for_warp_mma: float = 0
    mxfp4_for_warp_mma: float = 0


class Fetching(NamedTuple):
    """In one step, by the rows' alignment in bytes."""

    at_128: float = 0
    at_64: float = 0
    at_32: float = 0
    at_16: float = 0
    paired: float = 0  # which both multiprocessors of a TPC fetch
    multicast: float = 0
    multicast_at_16: float = 0


class SharedMemory(NamedTuple):
    """The rows that pass through it in one step."""

    written: float = 0
    read: float = 0


class Waiting(NamedTuple):
    """For one step, however small: its share of a stage's barriers, and of a load's latency."""

    barriers: float = 0
    latency: float = 0


class Storing(NamedTuple):
    """For one tile. All but the first are multiples of its area."""

    tiles: float = 0
    bytes: float = 0
    transposed_bytes: float = 0
    partial_sums: float = 0
    staged_bytes: float = 0
    staged_transposed_bytes: float = 0
    unstaged_bytes: float = 0
    unstaged_transposed_bytes: float = 0
    operations: float = 0
    special_functions: float = 0
    reductions_along_rows: float = 0
    reductions_down_columns: float = 0

    @property
    def moved_bytes(self) -> float:
        """Those that TMA moves."""
        return self.bytes + self.transposed_bytes + self.staged_bytes + self.staged_transposed_bytes


class Traffic(NamedTuple):
    """Megabytes, to and from memory."""

    read: float = 0
    read_again: float = 0  # stream-K's programs are at different places along K, and so share little in the L2 cache
    written: float = 0
    written_at_16: float = 0  # over the length of a stored run, in cache lines, since both its ends are part sectors


class Overheads(NamedTuple):
    """What overlaps nothing."""

    launches: float = 0
    late_starts: float = 0  # the share of programs that cannot start up beside a launch like their own
    late_reductions: float = 0
    clusters: float = 0
    tables: float = 0  # of work tiles
    fixups: float = 0
    fixup_area: float = 0
    reductions: float = 0  # of split K
    parts: float = 0
    partial_megabytes: float = 0
    copies: float = 0
    copied_megabytes: float = 0


class Workload(NamedTuple):
    """`tiles` and `steps` are those of the busiest multiprocessor, and `mean_steps` those of the average one."""

    tiles: float
    steps: float
    mean_steps: float
    last_wave: tuple[float, float]  # its share of the busiest multiprocessor's work, and of all the work
    is_crowded: float  # whether the two multiprocessors of a TPC both fetch, through the port that they share
    is_grouped: float  # so that fewer programs fetch the same tiles at the same time
    is_ping_pong: float
    multiplying: Multiplying
    fetching: Fetching
    shared_memory: SharedMemory
    waiting: Waiting
    storing: Storing
    traffic: Traffic
    overheads: Overheads


def full_size(tensors: Sequence[Strided]) -> list[Strided]:
    return [x for x in tensors if all(x.strides[-2:])]


def row_alignment(operand: Strided) -> int:
    return max(math.gcd(max(operand.strides[-2:]) * operand.dtype.itemsize, CACHE_LINE_BYTES), VECTOR_BYTES)


def fetch_alignments(problem: Problem, config: HopperConfig) -> tuple[int, int]:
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
    tiles, depth, wave = (
        _tiles(problem, config),
        problem.mean_mnk[2] * problem.a.dtype.itemsize / 128,
        config.wave(device),
    )
    parts = 2 if config.uneven else config.splits
    waves, programs = ceil_div(tiles * config.splits, wave), min(tiles * parts, wave)
    steps: float = waves * math.ceil(depth * (config.uneven / (config.uneven + 1) if config.uneven else 1 / parts))
    fixups = streamed = 0
    if config.stream_k:
        whole, taken, clusters = stream_k_shares(device, problem, config)
        programs, steps = clusters * config.cluster, depth * (whole + taken / k_tiles(problem, config))
        fixups, streamed = 1 + (k_tiles(problem, config) - 1) // taken, tiles - whole * wave
    sharing, is_crowded = ceil_div(programs, device.multiprocessors), 2 * programs > device.multiprocessors

    store = problem.store._replace(arguments=()) if parts > 1 else problem.store
    store = store.reshaped(Strided.transposed) if config.swapped else store
    memory = shared_memory(device, problem, store, config)
    is_paired = config.splits == 1 and not config.stream_k and config.shares_columns(device, problem, programs)
    fetching, step_share = _fetching(problem, config, is_paired), 128 / config.step_bytes(problem)
    fetched = sum(fetching) - (fetching.multicast + fetching.multicast_at_16) / 2
    run = config.band(problem)[0] if config.swapped else memory.block_columns
    late = max(2 * programs - wave, 0) / programs
    overheads = _other_launches(problem, config, parts)._replace(
        launches=1,
        late_starts=late,
        late_reductions=late * (parts > 1),
        clusters=config.multicast,
        fixups=fixups,
        fixup_area=fixups * config.rows * config.compiled_columns / _AREA,
    )
    return Workload(
        tiles=waves,
        steps=steps * sharing,
        mean_steps=tiles * depth / device.multiprocessors,
        last_wave=(1, 1)
        if config.stream_k
        else _last_wave(device, tiles * config.splits, is_paired or config.multicast),
        is_crowded=is_crowded,
        is_grouped=bool(problem.groups),
        is_ping_pong=config.consumers == 2,
        multiplying=_multiplying(problem, config),
        fetching=fetching,
        shared_memory=SharedMemory(sum(fetching), _rows_read(problem, config)),
        waiting=Waiting(step_share / sharing, step_share / sharing / max(memory.stages, 1)),
        storing=_storing(problem, store, config, memory, parts),
        traffic=_traffic(problem, tiles * depth * fetched * 0.128, streamed / tiles, run),
        overheads=overheads,
    )


def _last_wave(device: Device, tiles: int, is_clustered: bool) -> tuple[float, float]:
    """Memory serves every TPC alike. So within one wave, those that have two programs are left to finish alone."""
    is_uneven = tiles < device.multiprocessors and not is_clustered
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
    if problem.mixed:
        counts[problem.mixed.name + "_for_warp_mma" * config.has_warp_mma(problem)] = config.rows / 1000
    elif problem.promotes:
        counts["lone_" * (config.consumer_warps == 4) + "promoted_area"] = area
        counts["area_with_column_scales"] = area * bool(problem.quantized and problem.quantized.block_rows == 1)
    return Multiplying(**counts)


def _rows_read(problem: Problem, config: HopperConfig) -> float:
    """Each wgmma reads 64 rows of A, unless those are dequantised weights in registers, and its panel of B."""
    panels = 0 if problem.mixed else 1 if config.inline_ptx else len(config.panel_widths)
    return config.rows // 64 * (64 * panels + config.columns) / 1000


def _fetching(problem: Problem, config: HopperConfig, is_paired: bool) -> Fetching:
    m, rows, columns = problem.mnk[0], config.rows, config.columns
    if config.inline_ptx and not is_k_major(sides(problem, config)[1]):
        columns = config.stage_columns(problem)
    rows, columns = (rows, min(columns, m)) if config.swapped else (min(rows, m), columns)
    down, across = fetch_alignments(problem, config)
    if config.multicast:
        kind = "multicast_at_16" if across == VECTOR_BYTES else "multicast"
    else:
        kind = "paired" if is_paired and across == CACHE_LINE_BYTES else f"at_{across}"
    counts = defaultdict[str, float](float)
    counts[f"at_{down}"] += rows * _weight_share(problem) / 1000
    counts[kind] += columns / 1000
    return Fetching(**counts)


def _storing(problem: Problem, store: Store, config: HopperConfig, memory: MemoryDivision, parts: int) -> Storing:
    area = config.rows * config.compiled_columns / _AREA
    if parts > 1:  # a second kernel runs the epilogue
        return Storing(tiles=1, partial_sums=area)
    area /= len(problem.bs)
    operations = [node.op for node in store.program.nodes if node.op not in ("const", "cast")]
    stored = area * sum(x.dtype.itemsize for x in full_size(store.results))
    staged = area * sum(store.arguments[index].dtype.itemsize for index in memory.arguments)
    unstaged = area * sum(x.dtype.itemsize for x in full_size(_unstaged(store, memory)))
    return Storing(
        tiles=1,
        bytes=stored * (not config.swapped),
        transposed_bytes=stored * config.swapped,
        staged_bytes=staged * (not config.swapped),
        staged_transposed_bytes=staged * config.swapped,
        unstaged_bytes=unstaged * (not config.swapped),
        unstaged_transposed_bytes=unstaged * config.swapped,
        operations=area * len(operations),
        special_functions=area * sum(op in _SPECIAL_FUNCTIONS for op in operations),
        reductions_along_rows=area * sum(x.strides[-1] == 0 for x in store.results),
        reductions_down_columns=area * sum(x.strides[-2] == 0 and x.strides[-1] != 0 for x in store.results),
    )


def _unstaged(store: Store, memory: MemoryDivision) -> list[Strided]:
    return [x for index, x in enumerate(store.arguments) if index not in memory.arguments and x.alignment]


def _traffic(problem: Problem, fetched_megabytes: float, streamed_share: float, run: int) -> Traffic:
    (m, n, k), store, matrices = problem.mean_mnk, problem.store, _matrices(problem) / 1e6
    operands = matrices * (m + n * len(problem.bs) * _weight_share(problem)) * k * problem.a.dtype.itemsize
    arguments = matrices * m * n * sum(x.dtype.itemsize for x in full_size(store.arguments) if not x.grouping)
    written = matrices * m * n * sum(x.dtype.itemsize for x in full_size(store.results))
    is_unaligned = row_alignment(store.results[0]) == VECTOR_BYTES
    read_again = streamed_share * max(fetched_megabytes - operands, 0)
    return Traffic(operands + arguments, read_again, written, written * is_unaligned * 64 / run)


def _other_launches(problem: Problem, config: HopperConfig, parts: int) -> Overheads:
    m, n, _ = problem.mean_mnk
    copied = [problem.a] * ("a" in config.realigned) + [*problem.bs] * ("b" in config.realigned)
    partial_sums = parts * (parts > 1)
    return Overheads(
        tables=bool(problem.groups),
        reductions=parts > 1 or bool(problem.segments),
        parts=partial_sums,
        partial_megabytes=partial_sums * _matrices(problem) * m * n * len(problem.bs) * 4 / 1e6,
        copies=len(copied),
        copied_megabytes=sum(math.prod(x.without_repeats(2).shape) * x.dtype.itemsize for x in copied) / 1e6,
    )
