"""Picks the Hopper kernel's configuration by estimating each candidate's time from waves, tiles and alignment.

The constants are a least-squares fit to sustained timings on an H100 and an H200. Only their ratios matter.
"""

import math
from collections.abc import Iterator, Sequence

from ...runtime.device import Device
from ..strided import CACHE_LINE_BYTES, VECTOR_BYTES, Strided, ceil_div
from .problem import Problem
from .sm90_config import MOST_BATCH_AXES, HopperConfig

# Each is one more kernel to compile as shapes vary, so there are few.
_SMALL, _MEDIUM = HopperConfig(64, 64), HopperConfig(64, 128)
_SQUARE, _PING_PONG = HopperConfig(128, 128), HopperConfig(128, 128, consumers=2)
_TWO_PANELS, _LARGE = HopperConfig(128, 192), HopperConfig(128, 256)
_LONG_K = 16384  # past which an even split of _TWO_PANELS is worth its compile

# Microseconds, for:
_LAUNCH = 2.57
_SECOND_LAUNCH = 0.563
_EXTRA_PART = 0.298  # of K
_SHARED_KIB = 0.00348  # through a multiprocessor's shared memory, which bounds wgmma before its arithmetic does
_SHORTEST_STEP = 0.165
_STORED_KILO_ELEMENT = 0.0254
_KILO_OPERATION = 0.00701  # of an epilogue
_FETCHED_KILO_ROWS = {128: 0.606, 64: 0.859, 32: 0.909, 16: 1.23}  # of 128 bytes each, by their alignment
_MEMORY_MEGABYTE = 0.41
_COPY_LAUNCH = 0.428
_COPIED_MEGABYTE = 0.718
_PARTIAL_MEGABYTE = 0.515
_GIGAFLOP = 1.4  # at the power limit

_COLUMN_REDUCTION, _PREFETCHED_BYTE = 10, 10  # an epilogue's operations that each is worth
_SHARED_PORT = 1.59  # how much slower an SM fetches while the other in its TPC does: they share a port
_L2_SATURATED_BY = 64.0  # multiprocessors that fetch at full speed
_IDLE_BANDWIDTH = 0.1  # what memory loses for an idle multiprocessor, as a share of that one's part
_IDLE_POWER = 0.495  # what an idle multiprocessor draws, as a share of a busy one's power
_OVERLAP = 4.0  # the limits blend as a norm of this order

# A plan that needs a workspace or a second launch must be clearly better.
_WORKSPACE_MARGIN, _TAIL_MARGIN = 1.025, 1.01
_SPECIAL_FUNCTIONS = {"gelu", "gelu_backward", "sigmoid", "exp", "tanh", "erf", "log", "div", "pow", "sin", "cos"}


def ranked_hopper_configs(device: Device, problem: Problem) -> list[HopperConfig]:
    """Every candidate, the fastest by estimate first."""
    candidates = dict.fromkeys(_candidates(device, problem))
    return sorted(candidates, key=lambda config: estimate(device, problem, config) * _margin(config))


def _margin(config: HopperConfig) -> float:
    workspaces = (config.splits > 1 or config.uneven > 0) + bool(config.realigned)
    return _WORKSPACE_MARGIN**workspaces * (_TAIL_MARGIN if config.tail else 1)


def _tiles(problem: Problem, config: HopperConfig) -> int:
    m, n, _ = problem.mnk
    return math.prod(problem.batch) * ceil_div(m, config.rows) * ceil_div(n * len(problem.bs), config.columns)


def _whole_k(problem: Problem) -> list[HopperConfig]:
    """The tiles whose every panel holds whole groups of columns."""
    return [config for config in _menu(problem) if config.panel_widths[-1] >= problem.store.group * len(problem.bs)]


def _menu(problem: Problem) -> list[HopperConfig]:
    gated = len(problem.bs) > 1
    if problem.promotes:  # two accumulators must fit in registers
        return [_SQUARE, _MEDIUM] if gated or problem.store.program.is_bit_sensitive else [_SQUARE, _MEDIUM, _SMALL]
    # A gated pair shares one panel.
    menu = [_LARGE, _PING_PONG, _MEDIUM] if gated else [_LARGE, _TWO_PANELS, _PING_PONG, _MEDIUM, _SMALL]
    # A lone warpgroup spills on a wide group, and a short main loop cannot hide its work on five tensors.
    if problem.store.group >= 64 or (len(_full_size(problem.store.tensors)) >= 5 and problem.mnk[2] < 1536):
        menu[menu.index(_PING_PONG)] = _SQUARE
    return menu


def _full_size(tensors: Sequence[Strided]) -> list[Strided]:
    return [x for x in tensors if all(x.strides[-2:])]


def _candidates(device: Device, problem: Problem) -> Iterator[HopperConfig]:
    for config in _whole_k(problem):
        tilings = [config, *_with_k_split(device, problem, config)]
        if config == _LARGE:
            tilings += _with_a_tail(device, problem, config)
        yield from (tiling._replace(realigned=names) for tiling in tilings for names in _realignments(problem))


def _realignments(problem: Problem) -> list[str]:
    """The sets of operands that may be worth a copy: rows at odd multiples of 16 bytes are fetched half as fast."""
    a, b = (_row_alignment(x) == VECTOR_BYTES and min(x.shape[-2:]) > 1 for x in (problem.a, problem.bs[0]))
    return list(dict.fromkeys(["", "a" * a, "b" * b, "a" * a + "b" * b]))


def _with_k_split(device: Device, problem: Problem, config: HopperConfig) -> Iterator[HopperConfig]:
    tiles, programs, k = _tiles(problem, config), device.multiprocessors, problem.mnk[2]
    # A bit-sensitive program must sum K in the same order however its backward pass is cut into chunks.
    if tiles >= programs or problem.store.program.is_bit_sensitive or len(problem.batch) == MOST_BATCH_AXES:
        return
    if 2 * tiles > programs and k >= 4096 and config in (_LARGE, _TWO_PANELS):
        yield config._replace(uneven=ceil_div(tiles, programs - tiles))
    elif (
        (splits := min(programs // tiles, k // 512)) > 1 and config != _SMALL and (config != _TWO_PANELS or k > _LONG_K)
    ):
        yield config._replace(splits=splits)


def _with_a_tail(device: Device, problem: Problem, config: HopperConfig) -> Iterator[HopperConfig]:
    """Large tiles for the rows that fill whole waves, and smaller ones for the rest.

    Not with a reduction, which would need partial results of two shapes.
    """
    m, tiles, programs = problem.mnk[0], _tiles(problem, config), device.multiprocessors
    start = tiles // programs * programs // (tiles // ceil_div(m, config.rows)) * config.rows
    if 0 < start < m and not problem.batch and not any(output.reduction for output in problem.store.program.outputs):
        yield from (config._replace(tail=(start, tail)) for tail in _whole_k(problem)[-2:])


def _row_alignment(operand: Strided) -> int:
    pitch = max(operand.strides[-2:]) * operand.dtype.itemsize
    return max(alignment for alignment in _FETCHED_KILO_ROWS if pitch % alignment == 0 or alignment == 16)


def estimate(device: Device, problem: Problem, config: HopperConfig) -> float:
    """Microseconds, for all of the configuration's launches."""
    time, (m, _, _) = 0.0, problem.mnk
    for name, operands in (("a", (problem.a,)), ("b", problem.bs)):
        for operand in operands if name in config.realigned else ():
            megabytes = math.prod(operand.without_repeats(2).shape) * operand.dtype.itemsize / 1e6
            time += _COPY_LAUNCH + _COPIED_MEGABYTE * megabytes
    if not config.tail:
        return time + _product_time(device, problem, config)
    start, tail = config.tail
    time += _product_time(device, problem.rows(0, start), config)
    return time + _product_time(device, problem.rows(start, m - start), tail._replace(realigned=config.realigned))


def _product_time(device: Device, problem: Problem, config: HopperConfig) -> float:
    """Microseconds for one launch, which its slowest program, the L2 cache, memory or the card's power bounds."""
    (m, n, k), store, itemsize = problem.mnk, problem.store, problem.a.dtype.itemsize
    tiles, steps = _tiles(problem, config), k * itemsize / 128
    parts = 2 if config.uneven else config.splits
    waves = ceil_div(tiles * config.splits, device.multiprocessors)
    share = config.uneven / (config.uneven + 1) if config.uneven else 1 / parts
    in_use = min(tiles * parts / device.multiprocessors, 1)

    a_rows = min(config.rows, m)
    read_by_wgmma = config.rows // 64 * sum(64 + width for width in config.panel_widths)
    step = max(
        _SHARED_KIB * (read_by_wgmma + a_rows + config.columns) / 8, _SHORTEST_STEP * 128 / config.step_bytes(problem)
    )
    fetch = sum(
        rows / 1000 * _FETCHED_KILO_ROWS[CACHE_LINE_BYTES if name in config.realigned else _row_alignment(operand)]
        for name, operand, rows in (("a", problem.a, a_rows), ("b", problem.bs[0], config.columns))
    )
    main_loop = math.ceil(steps * share) * max(step, fetch * (_SHARED_PORT if in_use > 0.5 else 1))
    operations = sum(8 if node.op in _SPECIAL_FUNCTIONS else node.op != "const" for node in store.program.nodes)
    full_size = _full_size(store.tensors)
    operations += 4 * (len(full_size) + len(store.results) - 2)
    operations += _COLUMN_REDUCTION * sum(x.strides[-2] == 0 and x.strides[-1] != 0 for x in store.results)
    if config != _SQUARE:  # which alone has room to stage four bytes for each element
        loaded = sum(x.dtype.itemsize for x in _full_size(store.arguments) if x.alignment and not x.grouping)
        operations += _PREFETCHED_BYTE * max(loaded - 2, 0)
    elements = config.rows * config.columns / 1000
    storing = elements * (_STORED_KILO_ELEMENT + _KILO_OPERATION * max(operations, 0) * (parts == 1))
    program = waves * (main_loop + storing)
    if config.consumers == 2:
        program = (waves - 1) * max(main_loop, (main_loop + storing) / 2) + main_loop + storing

    l2 = tiles * steps * fetch / _L2_SATURATED_BY
    batches = math.prod(problem.batch)
    moved = batches * ((m + n * len(problem.bs)) * k * itemsize + m * n * sum(x.dtype.itemsize for x in full_size))
    memory = _MEMORY_MEGABYTE * moved / 1e6 * (1 + _IDLE_BANDWIDTH * (1 - in_use))
    gigaflops = tiles * steps * config.rows * config.columns * 128 / 1e9
    busy = tiles / (waves * share * device.multiprocessors)
    power = _GIGAFLOP * gigaflops * (1 + _IDLE_POWER * (1 / busy - 1))
    time = _LAUNCH + sum(limit**_OVERLAP for limit in (program, l2, memory, power)) ** (1 / _OVERLAP)
    if parts > 1:
        partials = parts * batches * m * n * len(problem.bs) * 4 / 1e6
        time += _SECOND_LAUNCH + _EXTRA_PART * (parts - 1) + _PARTIAL_MEGABYTE * partials
    return time
