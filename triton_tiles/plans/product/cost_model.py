"""Estimates the time of a configuration of the Hopper kernel, from waves, tiles and alignment."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...runtime.device import Device
from ..store import Store
from ..strided import CACHE_LINE_BYTES, Strided, ceil_div
from .problem import Problem
from .sm90.config import HopperConfig
from .sm90.panels import is_k_major, sides
from .sm90.scheduling import k_tiles, stream_k_shares
from .spec import K


class FittedCosts(NamedTuple):
    """A least-squares fit to sustained timings. `python -m bench.cost_model` fits them again."""

    # Microseconds, for:
    launch: float = 2.57
    second_launch: float = 0.563
    extra_part: float = 0.298  # of K
    shared_kib: float = 0.00348  # through a multiprocessor's shared memory, which bounds wgmma before its arithmetic
    shortest_step: float = 0.165
    stored_kilo_element: float = 0.0254
    kilo_operation: float = 0.00701  # of an epilogue
    kilo_rows_at_128: float = 0.606  # fetched rows of 128 bytes each, by their alignment
    kilo_rows_at_64: float = 0.859
    kilo_rows_at_32: float = 0.909
    kilo_rows_at_16: float = 1.23
    memory_megabyte: float = 0.41
    copy_launch: float = 0.428
    copied_megabyte: float = 0.718
    partial_megabyte: float = 0.515
    gigaflop: float = 1.4  # at the power limit

    shared_port: float = 1.59  # how much slower an SM fetches while the other in its TPC does: they share a port
    l2_saturated_by: float = 64.0  # multiprocessors that fetch at full speed
    idle_bandwidth: float = 0.1  # what memory loses for an idle multiprocessor, as a share of that one's part
    idle_power: float = 0.495  # what an idle multiprocessor draws, as a share of a busy one's power
    overlap: float = 4.0  # the limits blend as a norm of this order

    # Only `FITTED_WITH_PTX` has measured these. Microseconds, for:
    cluster_start: float = 0.3
    fixup: float = 1.0  # each partial sum of stream-K that a program writes or reads
    fixup_kilo_element: float = 0.05
    kilo_rows_multicast: float = 0.5  # the least that multicast brings `kilo_rows_at_…` down to
    # And factors on:
    ptx_step: float = 1.0
    ping_pong: float = 1.0
    swapped_store: float = 1.0
    multicast_fetch: float = 0.5  # of the operand that is shared
    shared_fetch: float = 1.0  # of the columns that both SMs of a TPC fetch
    stream_k_fetch: float = 1.0  # without multicast: its programs are at different places along K

    # The rest have not been fitted. An epilogue's operations that each is worth:
    special_function: float = 8.0
    moved_tensor: float = 4.0
    column_reduction: float = 10.0
    prefetched_byte: float = 10.0
    # These are first guesses, and no default depends on them. Microseconds, for:
    kilo_weights_int4: float = 0.012  # dequantised for wgmma
    kilo_weights_mxfp4: float = 0.016
    kilo_weights_fp8: float = 0.012
    kilo_weights_warp_mma: float = 0.01
    kilo_weights_warp_mma_mxfp4: float = 0.014
    promoted_kilo_element: float = 0.004  # of block fp8, at each step
    grouped_tile: float = 0.3  # to read it from the table
    # And factors on:
    lockstep_fetch: float = 0.95
    shared_multiprocessor: float = 1.6  # the step of a program that has half of one


FITTED = FittedCosts()  # to products with and without epilogues, under Triton 3.6 on an H100 and an H200
FITTED_WITH_PTX = FittedCosts(  # to plain products, under Triton 3.9 on an H200
    launch=1.88,
    second_launch=1.12,
    extra_part=0.0903,
    shared_kib=0.0032,
    shortest_step=0.13,
    stored_kilo_element=0.0805,
    kilo_operation=0.00701,
    kilo_rows_at_128=0.757,
    kilo_rows_at_64=0.867,
    kilo_rows_at_32=0.895,
    kilo_rows_at_16=1.4,
    memory_megabyte=0.258,
    copy_launch=1.02,
    copied_megabyte=0.692,
    partial_megabyte=0.25,
    gigaflop=1.49,
    shared_port=1.37,
    l2_saturated_by=98.8,
    idle_bandwidth=0.116,
    idle_power=0.409,
    overlap=4.46,
    cluster_start=0.259,
    fixup=0.28,
    fixup_kilo_element=0.052,
    kilo_rows_multicast=0.67,
    ptx_step=1.05,
    ping_pong=0.977,
    swapped_store=1.15,
    multicast_fetch=0.618,
    shared_fetch=0.67,
    stream_k_fetch=1.11,
)

_FEW_OPERATIONS = 6
_SPECIAL_FUNCTIONS = {"gelu", "gelu_backward", "sigmoid", "exp", "tanh", "erf", "log", "div", "pow", "sin", "cos"}


def full_size(tensors: Sequence[Strided]) -> list[Strided]:
    return [x for x in tensors if all(x.strides[-2:])]


def row_alignment(operand: Strided) -> int:
    return max(math.gcd(max(operand.strides[-2:]) * operand.dtype.itemsize, CACHE_LINE_BYTES), 16)


def estimate(device: Device, problem: Problem, config: HopperConfig, costs: FittedCosts = FITTED) -> float:
    """Microseconds, for all of the configuration's launches."""
    time, (m, _, _) = 0.0, problem.mnk
    for name, operands in (("a", (problem.a,)), ("b", problem.bs)):
        for operand in operands if name in config.realigned else ():
            megabytes = math.prod(operand.without_repeats(2).shape) * operand.dtype.itemsize / 1e6
            time += costs.copy_launch + costs.copied_megabyte * megabytes
    if not config.tail:
        return time + _product_time(device, problem, config, costs)
    start, tail = config.tail
    time += _product_time(device, problem.rows(0, start), config, costs)
    return time + _product_time(
        device, problem.rows(start, m - start), tail._replace(realigned=config.realigned), costs
    )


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


def _step_time(problem: Problem, config: HopperConfig, costs: FittedCosts) -> float:
    """Microseconds for a tile to multiply 128 bytes along K."""
    rows = config.rows if config.swapped else min(config.rows, problem.mnk[0])
    widths = [config.columns] if config.inline_ptx else config.panel_widths
    kib = (config.rows // 64 * sum(64 + width for width in widths) + rows + config.columns) / 8
    if config.has_warp_mma(problem):
        per_kilo = costs.kilo_weights_warp_mma_mxfp4 if config.warp_mma else costs.kilo_weights_warp_mma
        busy = per_kilo * config.rows * 64 / 1000
    elif problem.mixed:  # wgmma takes the weights from registers
        busy = costs.shared_kib * (config.rows // 64 + 1) * config.columns / 8
        busy += getattr(costs, f"kilo_weights_{problem.mixed.name}") * config.rows * 64 / 1000
    else:
        busy = costs.shared_kib * kib
    if problem.is_block_scaled:
        busy += costs.promoted_kilo_element * config.rows * config.columns / 1000
    step = max(busy, costs.shortest_step * 128 / config.step_bytes(problem))
    step *= costs.shared_multiprocessor if config.occupancy > 1 else 1
    return step * (costs.ptx_step if config.inline_ptx else 1)


def _weight_share(problem: Problem) -> float:
    """A weight's bytes over those of an element of `a`."""
    return problem.mixed.bits / 16 if problem.mixed else 1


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


def _fetch_time(device: Device, problem: Problem, config: HopperConfig, costs: FittedCosts) -> float:
    """Microseconds for a tile to fetch 128 bytes along K."""
    m, alignments = problem.mnk[0], fetch_alignments(problem, config)
    rows, columns = config.rows, config.columns
    if config.inline_ptx and not is_k_major(sides(problem, config)[1]):
        columns = config.stage_columns(problem)
    rows, columns = (rows, min(columns, m)) if config.swapped else (min(rows, m), columns)
    down, across = (getattr(costs, f"kilo_rows_at_{alignment}") for alignment in alignments)
    programs = min(_tiles(problem, config), device.multiprocessors)
    if config.cluster > 1:
        shared = [max(x * costs.multicast_fetch, costs.kilo_rows_multicast) for x in (down, across)]
        down, across = shared[0] if config.multicast_rows else down, shared[1] if config.multicast else across
    elif config.stream_k:
        down, across = down * costs.stream_k_fetch, across * costs.stream_k_fetch
    elif alignments[1] == CACHE_LINE_BYTES and config.splits == 1 and config.shares_columns(device, problem, programs):
        across *= costs.shared_fetch
    if config.lockstep > 1:
        down, across = down * costs.lockstep_fetch, across * costs.lockstep_fetch
    return config.occupancy * (rows * down * _weight_share(problem) + columns * across) / 1000


def _arithmetic(store: Store, costs: FittedCosts = FITTED) -> float:
    operations = [node.op for node in store.program.nodes if node.op != "const"]
    return sum(costs.special_function if op in _SPECIAL_FUNCTIONS else 1 for op in operations)


def is_nearly_plain(problem: Problem) -> bool:
    """Whether it is one weight's product, after which comes no more than a bias and a scale would cost."""
    store = problem.store
    if len(problem.bs) > 1 or len(store.results) > 1 or store.program.outputs[0].reduction or store.has_groups:
        return False
    return not full_size(store.arguments) and _arithmetic(store) <= _FEW_OPERATIONS


def _store_time(problem: Problem, config: HopperConfig, costs: FittedCosts) -> float:
    """For one tile. With K split, a second kernel runs the epilogue."""
    store, operations = problem.store, _arithmetic(problem.store, costs)
    operations += costs.moved_tensor * (len(full_size(store.tensors)) + len(store.results) - 2)
    operations += costs.column_reduction * sum(x.strides[-2] == 0 and x.strides[-1] != 0 for x in store.results)
    if (config.rows, config.columns, config.consumers) != (128, 128, 1):  # which alone can stage four bytes an element
        loaded = sum(x.dtype.itemsize for x in full_size(store.arguments) if x.alignment and not x.grouping)
        operations += costs.prefetched_byte * max(loaded - 2, 0)
    if config.splits > 1 or config.uneven:
        operations = 0
    stored = costs.stored_kilo_element * (costs.swapped_store if config.swapped else 1)
    return config.rows * config.columns / 1000 * (stored + costs.kilo_operation * max(operations, 0))


def _product_time(device: Device, problem: Problem, config: HopperConfig, costs: FittedCosts) -> float:
    """Microseconds for one launch, which its slowest program, the L2 cache, memory or the card's power bounds."""
    (m, n, k), itemsize, sms = problem.mean_mnk, problem.a.dtype.itemsize, device.multiprocessors * config.occupancy
    tiles, steps = _tiles(problem, config), k * itemsize / 128
    parts = 2 if config.uneven else config.splits
    wave = config.wave(device)
    waves, in_use = ceil_div(tiles * config.splits, wave), min(tiles * parts, wave) / sms
    share = config.uneven / (config.uneven + 1) if config.uneven else 1 / parts  # of K, for a program's mean tile
    fixups = 0
    if config.stream_k:
        whole, taken, programs = stream_k_shares(device, problem, config)
        share, in_use = (whole + taken / k_tiles(problem, config)) / waves, programs / sms
        fixups = 1 + (k_tiles(problem, config) - 1) // taken

    step, storing = _step_time(problem, config, costs), _store_time(problem, config, costs)
    storing += costs.grouped_tile * bool(problem.groups)
    fetch = _fetch_time(device, problem, config, costs)
    main_loop = math.ceil(steps * share) * max(step, fetch * (costs.shared_port if in_use > 0.5 else 1))
    program = waves * (main_loop + storing)
    if config.consumers == 2:
        program = costs.ping_pong * ((waves - 1) * max(main_loop, (main_loop + storing) / 2) + main_loop + storing)

    l2 = tiles * steps * fetch / config.occupancy / costs.l2_saturated_by
    batches, stored_bytes = _matrices(problem), sum(x.dtype.itemsize for x in full_size(problem.store.tensors))
    moved = batches * ((m + n * len(problem.bs) * _weight_share(problem)) * k * itemsize + m * n * stored_bytes)
    memory = costs.memory_megabyte * moved / 1e6 * (1 + costs.idle_bandwidth * (1 - in_use))
    gigaflops, busy = tiles * steps * config.rows * config.columns * 128 / 1e9, tiles / (waves * share * sms)
    power = costs.gigaflop * gigaflops * (1 + costs.idle_power * (1 / busy - 1))
    time = costs.launch + sum(limit**costs.overlap for limit in (program, l2, memory, power)) ** (1 / costs.overlap)
    time += costs.cluster_start * (config.multicast + config.multicast_rows)
    time += fixups * (costs.fixup + costs.fixup_kilo_element * config.rows * config.columns / 1000)
    if parts > 1:
        partials = parts * batches * m * n * len(problem.bs) * 4 / 1e6
        time += costs.second_launch + costs.extra_part * (parts - 1) + costs.partial_megabyte * partials
    return time
