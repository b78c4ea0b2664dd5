"""Picks the Hopper kernel's configuration by estimating each candidate's time from waves, tiles and alignment.

The constants are a least-squares fit to sustained timings on an H100 and an H200. Only their ratios matter.
"""

import math
from collections.abc import Iterator

from ...runtime.device import Device
from ..strided import CACHE_LINE_BYTES, VECTOR_BYTES, Strided, ceil_div
from .problem import Product
from .sm90 import MOST_BATCH_AXES, HopperConfig

# Each is one more kernel to compile as shapes vary, so there are few.
_SMALL, _MEDIUM = HopperConfig(64, 64), HopperConfig(64, 128)
_SQUARE, _TWO_TEAMS = HopperConfig(128, 128), HopperConfig(128, 128, teams=2)
_TWO_PANELS, _LARGE = HopperConfig(128, 192), HopperConfig(128, 256)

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

_SHARED_PORT = 1.59  # how much slower a multiprocessor fetches while its twin does, as the two share a port
_L2_SATURATED_BY = 64.0  # multiprocessors that fetch at full speed
_IDLE_BANDWIDTH = 0.1  # what memory loses for an idle multiprocessor, as a share of that one's part
_IDLE_POWER = 0.495  # what an idle multiprocessor draws, as a share of a busy one's power
_OVERLAP = 4.0  # the limits blend as a norm of this order

# A plan that needs a workspace or a second launch must be clearly better.
_WORKSPACE_MARGIN, _TAIL_MARGIN = 1.025, 1.01
_SPECIAL_FUNCTIONS = {"gelu", "gelu_backward", "sigmoid", "exp", "tanh", "erf", "log", "div", "pow", "sin", "cos"}


def choose_hopper(device: Device, product: Product) -> HopperConfig:
    return ranked_hopper_configs(device, product)[0]


def ranked_hopper_configs(device: Device, product: Product) -> list[HopperConfig]:
    candidates = dict.fromkeys(_candidates(device, product))
    return sorted(candidates, key=lambda config: estimate(device, product, config) * _margin(config))


def _margin(config: HopperConfig) -> float:
    workspaces = (config.splits > 1 or config.lead > 0) + bool(config.realigned)
    return _WORKSPACE_MARGIN**workspaces * (_TAIL_MARGIN if config.tail else 1)


def _tiles(product: Product, config: HopperConfig) -> int:
    m, n, _ = product.mnk
    return math.prod(product.batch) * ceil_div(m, config.rows) * ceil_div(n * len(product.bs), config.columns)


def _whole_k(product: Product) -> list[HopperConfig]:
    gated = len(product.bs) > 1
    if product.promotes:  # two accumulators must fit in registers
        return [_SQUARE, _MEDIUM] if gated or product.store.program.is_bit_sensitive else [_SQUARE, _MEDIUM, _SMALL]
    # A gated pair shares one panel.
    return [_LARGE, _TWO_TEAMS, _MEDIUM] if gated else [_LARGE, _TWO_PANELS, _TWO_TEAMS, _MEDIUM, _SMALL]


def _candidates(device: Device, product: Product) -> Iterator[HopperConfig]:
    for config in _whole_k(product):
        tilings = [config, *_with_k_split(device, product, config)]
        if config == _LARGE:
            tilings += _with_a_tail(device, product, config)
        yield from (tiling._replace(realigned=names) for tiling in tilings for names in _realignments(product))


def _realignments(product: Product) -> list[str]:
    """Rows at odd multiples of 16 bytes are fetched half as fast, so an operand that is read often is worth a copy."""
    a, b = (_row_alignment(x) == VECTOR_BYTES and min(x.shape[-2:]) > 1 for x in (product.a, product.bs[0]))
    return list(dict.fromkeys(["", "a" * a, "b" * b, "a" * a + "b" * b]))


def _with_k_split(device: Device, product: Product, config: HopperConfig) -> Iterator[HopperConfig]:
    tiles, programs, k = _tiles(product, config), device.multiprocessors, product.mnk[2]
    # A bit-sensitive program must sum K in the same order however its backward pass is cut into chunks.
    if tiles >= programs or product.store.program.is_bit_sensitive or len(product.batch) == MOST_BATCH_AXES:
        return
    if 2 * tiles > programs and k >= 4096 and config in (_LARGE, _TWO_PANELS):
        yield config._replace(lead=ceil_div(tiles, programs - tiles))
    elif (splits := min(programs // tiles, k // 512)) > 1 and config not in (_SMALL, _TWO_PANELS):
        yield config._replace(splits=splits)


def _with_a_tail(device: Device, product: Product, config: HopperConfig) -> Iterator[HopperConfig]:
    """The rows that fill whole waves, and then smaller tiles. Reductions would need partial results of two shapes."""
    m, tiles, programs = product.mnk[0], _tiles(product, config), device.multiprocessors
    start = tiles // programs * programs // (tiles // ceil_div(m, config.rows)) * config.rows
    if 0 < start < m and not product.batch and not any(output.reduction for output in product.store.program.outputs):
        yield from (config._replace(tail=(start, tail)) for tail in _whole_k(product)[-2:])


def _row_alignment(operand: Strided) -> int:
    pitch = max(operand.strides[-2:]) * operand.dtype.itemsize
    return max(alignment for alignment in _FETCHED_KILO_ROWS if pitch % alignment == 0 or alignment == 16)


def estimate(device: Device, product: Product, config: HopperConfig) -> float:
    """Microseconds, for all of the configuration's launches."""
    time, (m, _, _) = 0.0, product.mnk
    for name, operands in (("a", (product.a,)), ("b", product.bs)):
        for operand in operands if name in config.realigned else ():
            megabytes = math.prod(operand.without_repeats(2).shape) * operand.dtype.itemsize / 1e6
            time += _COPY_LAUNCH + _COPIED_MEGABYTE * megabytes
    if not config.tail:
        return time + _product_time(device, product, config)
    start, tail = config.tail
    time += _product_time(device, product.rows(0, start), config)
    return time + _product_time(device, product.rows(start, m - start), tail._replace(realigned=config.realigned))


def _product_time(device: Device, product: Product, config: HopperConfig) -> float:
    """A launch is bound by its slowest program, the L2 cache, memory, or the card's power."""
    (m, n, k), store, itemsize = product.mnk, product.store, product.a.dtype.itemsize
    tiles, steps = _tiles(product, config), k * itemsize / 128
    parts = 2 if config.lead else config.splits
    waves = ceil_div(tiles * config.splits, device.multiprocessors)
    share = config.lead / (config.lead + 1) if config.lead else 1 / parts
    in_use = min(tiles * parts / device.multiprocessors, 1)

    a_rows = min(config.rows, m)
    read_by_wgmma = config.rows // 64 * sum(64 + width for width in config.panel_widths)
    step = max(
        _SHARED_KIB * (read_by_wgmma + a_rows + config.columns) / 8, _SHORTEST_STEP * 128 / config.step_bytes(product)
    )
    fetch = sum(
        rows / 1000 * _FETCHED_KILO_ROWS[CACHE_LINE_BYTES if name in config.realigned else _row_alignment(operand)]
        for name, operand, rows in (("a", product.a, a_rows), ("b", product.bs[0], config.columns))
    )
    main_loop = math.ceil(steps * share) * max(step, fetch * (_SHARED_PORT if in_use > 0.5 else 1))
    operations = sum(8 if node.op in _SPECIAL_FUNCTIONS else node.op != "const" for node in store.program.nodes)
    full_size = [x for x in store.tensors if all(x.strides[-2:])]
    operations += 4 * (len(full_size) + len(store.results) - 2)
    elements = config.rows * config.columns / 1000
    storing = elements * (_STORED_KILO_ELEMENT + _KILO_OPERATION * max(operations, 0) * (parts == 1))
    program = waves * (main_loop + storing)
    if config.teams == 2:
        program = (waves - 1) * max(main_loop, (main_loop + storing) / 2) + main_loop + storing

    l2 = tiles * steps * fetch / _L2_SATURATED_BY
    batches = math.prod(product.batch)
    moved = batches * ((m + n * len(product.bs)) * k * itemsize + m * n * sum(x.dtype.itemsize for x in full_size))
    memory = _MEMORY_MEGABYTE * moved / 1e6 * (1 + _IDLE_BANDWIDTH * (1 - in_use))
    gigaflops = tiles * steps * config.rows * config.columns * 128 / 1e9
    busy = tiles / (waves * share * device.multiprocessors)
    power = _GIGAFLOP * gigaflops * (1 + _IDLE_POWER * (1 / busy - 1))
    time = _LAUNCH + sum(limit**_OVERLAP for limit in (program, l2, memory, power)) ** (1 / _OVERLAP)
    if parts > 1:
        partials = parts * batches * m * n * len(product.bs) * 4 / 1e6
        time += _SECOND_LAUNCH + _EXTRA_PART * (parts - 1) + _PARTIAL_MEGABYTE * partials
    return time
