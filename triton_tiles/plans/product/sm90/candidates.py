"""The Hopper kernel's configurations that are worth considering for a product, in the cost model's order."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ....runtime import ptx
from ....runtime.device import Device
from ...builder import PlanBuilder
from ...strided import VECTOR_BYTES, ceil_div, power_of_two
from ..cost_model import (
    FITTED,
    FITTED_WITH_PTX,
    FittedCosts,
    estimate,
    fetch_alignments,
    full_size,
    is_nearly_plain,
    row_alignment,
)
from ..problem import Problem
from ..ragged import has_heavy_epilogue
from ..spec import M
from .config import MOST_BATCH_AXES, WIDTH_STEP, HopperConfig
from .quantized import quantized_configs
from .staging import holds_several_blocks, obstacle_to_blocks
from .support import obstacle_to_config, realigned

# Each is one more kernel to compile as shapes vary, so there are few.
_SMALL, _MEDIUM = HopperConfig(64, 64), HopperConfig(64, 128)
_SQUARE, _PING_PONG = HopperConfig(128, 128), HopperConfig(128, 128, consumers=2)
_TWO_PANELS, _LARGE = HopperConfig(128, 192), HopperConfig(128, 256)
_WIDE = HopperConfig(64, 256)
# In a group of mean size. With so few, reading the weights sets the time, and narrow tiles share it out more evenly.
_FEW_ROWS, _SOME_ROWS = 32, 96
_LONG_K = 16384  # past which an even split of _TWO_PANELS is worth its compile
_LEADING = 4  # half of those that the tuner times
_FEW_TOKENS = HopperConfig(64, 16, swapped=True)
_MOST_STREAMING_TOKENS = 32
_MULTICAST_ALIGNMENT = 32  # bytes. Better aligned rows are fetched about as fast without multicast.


class _FinerMenu(NamedTuple):
    """The tiles in inline PTX.

    The basic tiles in `for_multicast` use it only to multicast. `swapped_widths` has the narrowest and the widest
    for a tile's rows and consumers, whose accumulators must fit in registers.
    """

    for_multicast: list[HopperConfig]
    swapped_widths: dict[tuple[int, int], tuple[int, int]]
    stream_k: list[HopperConfig]


_OTHER_WIDTH = HopperConfig(128, 224, inline_ptx=True)
# Where M counts tokens, it varies from call to call, and 200 sizes may compile only 24 kernels.
_FOR_TOKENS = _FinerMenu(
    for_multicast=[_TWO_PANELS],
    swapped_widths={(64, 1): (72, 224), (128, 1): (104, 256), (128, 2): (136, 160), (256, 1): (136, 160)},
    stream_k=[_FEW_TOKENS, HopperConfig(128, 192, swapped=True)],
)
_FOR_WEIGHT_GRADIENTS = _FinerMenu(
    for_multicast=[*_FOR_TOKENS.for_multicast, _PING_PONG, _LARGE],
    swapped_widths=_FOR_TOKENS.swapped_widths | {(128, 1): (72, 256), (256, 1): (104, 160)},
    stream_k=[*_FOR_TOKENS.stream_k, HopperConfig(128, 224, swapped=True), _TWO_PANELS, _LARGE],
)

# A plan that needs a workspace or a second launch must be clearly better.
_WORKSPACE_MARGIN, _TAIL_MARGIN = 1.025, 1.01
_PTX_MARGIN = 1.01  # and so must one that is likely to need a new compile


def hopper_configs(device: Device, problem: Problem) -> list[HopperConfig]:
    """The likeliest first. Where the epilogue has blocks, that is one whose own store stage can run it."""
    configs, store = _likeliest_first(device, problem), problem.store
    if not store.has_blocks:
        return configs

    def drawbacks(config: HopperConfig) -> tuple[bool, bool]:
        tile = config.tile(problem)
        spills = tile[1] > store.block[1] and holds_several_blocks(store)
        return config.splits == 1 and bool(obstacle_to_blocks(store, config, tile)), spills

    return sorted(configs, key=drawbacks)


def _likeliest_first(device: Device, problem: Problem) -> list[HopperConfig]:
    """The cost model knows no quantised or grouped product, so those have rules by hand."""
    if problem.quantized:
        return quantized_configs(device, problem)
    if problem.groups:
        return _grouped_configs(problem)
    # The estimates are for the operands as the kernel will find them. These copies go into no plan.
    configs = ranked_hopper_configs(device, realigned(PlanBuilder(device, 0), problem))
    return list(dict.fromkeys([*_for_streaming(device, problem), *configs]))


def _for_streaming(device: Device, problem: Problem) -> list[HopperConfig]:
    """Weights that come from memory need every multiprocessor to fetch them, and stream-K does so in one launch."""
    store, tokens = problem.store, problem.mnk[0]
    if not problem.streams_constant_weights or tokens > _MOST_STREAMING_TOKENS or problem.a.dtype.itemsize != 2:
        return []
    if len(problem.bs) > 1 or store.has_groups or store.has_blocks or store.program.is_bit_sensitive:
        return []
    config = HopperConfig(64, power_of_two(tokens, 8, _MOST_STREAMING_TOKENS), swapped=True, stream_k=True)
    return [config] if config.tiles(problem) < device.multiprocessors else []


def _grouped_configs(problem: Problem) -> list[HopperConfig]:
    store, (m, n, _) = problem.store, problem.mean_mnk
    if m <= _FEW_ROWS:
        best = _MEDIUM
    elif has_heavy_epilogue(problem):  # only this tile has room to stage its arguments
        best = _SQUARE
    elif (problem.ragged_axis == M and m <= _SOME_ROWS) or n * store.accumulators <= 128:
        best = _SQUARE if store.has_blocks else _PING_PONG
    else:
        best = _LARGE
    menu = dict.fromkeys([best, _LARGE, _PING_PONG, _SQUARE, _WIDE, _MEDIUM])
    return [config for config in menu if config.columns >= store.group * store.accumulators]


def ranked_hopper_configs(device: Device, problem: Problem) -> list[HopperConfig]:
    """Every candidate, the fastest by estimate first.

    The finer ones were timed only on plain products. After any other epilogue they are for the tuner alone to choose.
    """
    basic = list(_candidates(device, problem))
    if not ptx.AVAILABLE or problem.a.dtype.itemsize != 2:
        return ranked(device, problem, basic)
    finer = [x for x in _finer_candidates(device, problem) if not obstacle_to_config(problem, x)]
    leading = [] if is_nearly_plain(problem) else ranked(device, problem, basic)[:_LEADING]
    # A basic tile gives way to the same with multicast, which saves a compile.
    replaced = {x._replace(inline_ptx=False, multicast=False) for x in finer if x.multicast and not x.stream_k}
    basic = [x for x in basic if x not in replaced]
    by_name: dict[str, HopperConfig] = {}  # widths that share a kernel share a name, which the tuner stores
    for config in (*leading, *ranked(device, problem, basic + finer, FITTED_WITH_PTX)):
        by_name.setdefault(config.name, config)
    return list(by_name.values())


def ranked(
    device: Device, problem: Problem, configs: Iterable[HopperConfig], costs: FittedCosts = FITTED
) -> list[HopperConfig]:
    return sorted(dict.fromkeys(configs), key=lambda config: estimate(device, problem, config, costs) * _margin(config))


def _margin(config: HopperConfig) -> float:
    workspaces = (config.splits > 1 or config.uneven > 0 or config.stream_k) + bool(config.realigned)
    return _WORKSPACE_MARGIN**workspaces * _TAIL_MARGIN ** bool(config.tail) * _PTX_MARGIN**config.inline_ptx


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
    is_wide = max(problem.store.group, *problem.store.block) >= 64
    if is_wide or (len(full_size(problem.store.tensors)) >= 5 and problem.mnk[2] < 1536):
        menu[menu.index(_PING_PONG)] = _SQUARE
    return menu


def _candidates(device: Device, problem: Problem) -> Iterator[HopperConfig]:
    for config in _whole_k(problem):
        tilings = [config, *_with_k_split(device, problem, config)]
        if config == _LARGE:
            tilings += _with_a_tail(device, problem, config)
        yield from (tiling._replace(realigned=names) for tiling in tilings for names in _realignments(problem))


def _realignments(problem: Problem) -> list[str]:
    """The sets of operands that may be worth a copy: rows at odd multiples of 16 bytes are fetched half as fast."""
    a, b = (row_alignment(x) == VECTOR_BYTES and min(x.shape[-2:]) > 1 for x in (problem.a, problem.bs[0]))
    return list(dict.fromkeys(["", "a" * a, "b" * b, "a" * a + "b" * b]))


def _with_k_split(device: Device, problem: Problem, config: HopperConfig) -> Iterator[HopperConfig]:
    tiles, programs, k = config.tiles(problem), device.multiprocessors, problem.mnk[2]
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
    m, tiles, programs = problem.mnk[0], config.tiles(problem), device.multiprocessors
    start = tiles // programs * programs // (tiles // ceil_div(m, config.rows)) * config.rows
    reduces = problem.store.has_blocks or any(output.reduction for output in problem.store.program.outputs)
    if 0 < start < m and not problem.batch and not reduces:
        yield from (config._replace(tail=(start, tail)) for tail in _whole_k(problem)[-2:])


def _finer_candidates(device: Device, problem: Problem) -> Iterator[HopperConfig]:
    """Those with other widths, swapped operands, multicast or stream-K. Some may have an obstacle."""
    menu = _FOR_TOKENS if problem.a.suits_tma else _FOR_WEIGHT_GRADIENTS
    for tile in _finer_tiles(device, problem, menu):
        kind = tile._replace(columns=tile.compiled_columns, inline_ptx=False)
        may_multicast = tile.inline_ptx and device.multiprocessors > 1  # a cluster takes two
        # The shared rows' alignment does not depend on the number of tokens, so this choice adds no compile.
        multicast = may_multicast and fetch_alignments(problem, tile)[1] <= _MULTICAST_ALIGNMENT
        if multicast or kind not in menu.for_multicast:
            yield tile._replace(multicast=multicast)
        if tile == _FEW_TOKENS:
            yield from _with_k_split(device, problem, tile)
        if kind in menu.stream_k and not problem.store.program.is_bit_sensitive:
            # Its programs are at different places along K, so they share no fetch unless they multicast.
            streaming = tile._replace(stream_k=True, multicast=may_multicast)
            if streaming.tiles(problem) % streaming.wave(device):
                yield streaming


def _finer_tiles(device: Device, problem: Problem, menu: _FinerMenu) -> Iterator[HopperConfig]:
    yield from (x._replace(inline_ptx=True) for x in _whole_k(problem) if x in menu.for_multicast)
    if not problem.store.has_groups:
        yield from [_FEW_TOKENS] if problem.mnk[0] <= _FEW_TOKENS.columns else _swapped_tiles(device, problem, menu)
        yield _OTHER_WIDTH


def _swapped_tiles(device: Device, problem: Problem, menu: _FinerMenu) -> Iterator[HopperConfig]:
    """The widths at which M just fills the fewest waves, or one or two more."""
    m, n, _ = problem.mnk
    # Where M is contiguous, a rounder width starts its tiles at better aligned addresses.
    steps = [WIDTH_STEP] if problem.a.suits_tma else [WIDTH_STEP, 2 * WIDTH_STEP, 4 * WIDTH_STEP]
    for (rows, consumers), (narrowest, widest) in menu.swapped_widths.items():
        per_column = math.prod(problem.batch) * ceil_div(n * len(problem.bs), rows)
        fewest = ceil_div(m, widest)
        waves = ceil_div(fewest * per_column, device.multiprocessors)
        counts = [fewest, *((waves + more) * device.multiprocessors // per_column for more in range(3))]
        for width in dict.fromkeys(ceil_div(m, count * step) * step for count in counts for step in steps):
            config = HopperConfig(rows, width, consumers, swapped=True, inline_ptx=True)
            # In one wave a ping-pong has no second tile to overlap. Over several, tiles of 64 rows fetch too much.
            pays = consumers == 1 if config.tiles(problem) <= device.multiprocessors else rows > 64
            if width >= narrowest and pays:
                yield config
