"""The Hopper kernel's configurations that are worth considering for a product, in the cost model's order."""

import math
from collections.abc import Iterable, Iterator

from ...runtime.device import Device
from ..strided import VECTOR_BYTES, ceil_div
from .cost_model import FITTED, Costs, estimate, full_size, row_alignment
from .problem import Problem
from .sm90 import obstacle
from .sm90_config import MOST_BATCH_AXES, WIDTH_STEP, HopperConfig

# Each is one more kernel to compile as shapes vary, so there are few.
_SMALL, _MEDIUM = HopperConfig(64, 64), HopperConfig(64, 128)
_SQUARE, _PING_PONG = HopperConfig(128, 128), HopperConfig(128, 128, consumers=2)
_TWO_PANELS, _LARGE = HopperConfig(128, 192), HopperConfig(128, 256)
_LONG_K = 16384  # past which an even split of _TWO_PANELS is worth its compile
_WIDEST = {128: 256, 256: 160}  # columns, by the rows of a swapped tile: its accumulators must fit in registers

# A plan that needs a workspace or a second launch must be clearly better.
_WORKSPACE_MARGIN, _TAIL_MARGIN = 1.025, 1.01


def ranked_hopper_configs(device: Device, problem: Problem) -> list[HopperConfig]:
    """Every candidate, the fastest by estimate first."""
    return ranked(device, problem, _candidates(device, problem))


def ranked(
    device: Device, problem: Problem, configs: Iterable[HopperConfig], costs: Costs = FITTED
) -> list[HopperConfig]:
    return sorted(dict.fromkeys(configs), key=lambda config: estimate(device, problem, config, costs) * _margin(config))


def _margin(config: HopperConfig) -> float:
    workspaces = (config.splits > 1 or config.uneven > 0 or config.stream_k) + bool(config.realigned)
    return _WORKSPACE_MARGIN**workspaces * (_TAIL_MARGIN if config.tail else 1)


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
    if problem.store.group >= 64 or (len(full_size(problem.store.tensors)) >= 5 and problem.mnk[2] < 1536):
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
    if 0 < start < m and not problem.batch and not any(output.reduction for output in problem.store.program.outputs):
        yield from (config._replace(tail=(start, tail)) for tail in _whole_k(problem)[-2:])


def unfitted_configs(device: Device, problem: Problem) -> list[HopperConfig]:
    """Those with swapped operands, inline PTX or stream-K. No plan chooses them, as their costs are only guesses."""
    plain = [config._replace(inline_ptx=True) for config in _whole_k(problem) if config.rows > 64]
    tiles = plain if problem.store.has_groups else [*plain, *_swapped_tiles(device, problem)]
    tiles += [config._replace(multicast=True) for config in tiles if config.tiles(problem) > device.multiprocessors / 2]
    configs = [config._replace(stream_k=True) for config in (*tiles, *_whole_k(problem))]
    configs = [
        x for x in configs if x.tiles(problem) % device.multiprocessors and not problem.store.program.is_bit_sensitive
    ]
    configs += [*tiles, *(split for x in tiles if not x.multicast for split in _with_k_split(device, problem, x))]
    return [config for config in configs if not obstacle(problem, config)]


def _swapped_tiles(device: Device, problem: Problem) -> Iterator[HopperConfig]:
    """The widths at which the tokens just fill the fewest waves, or one or two more."""
    m, n, _ = problem.mnk
    step = WIDTH_STEP if problem.a.suits_tma else 64
    for rows, widest in (_WIDEST | ({64: 64} if m <= 64 else {})).items():
        per_column = math.prod(problem.batch) * ceil_div(n * len(problem.bs), rows)
        fewest = ceil_div(m, widest // step * step)
        waves = ceil_div(fewest * per_column, device.multiprocessors)
        for columns in (fewest, *((waves + more) * device.multiprocessors // per_column for more in range(3))):
            if (width := ceil_div(m, columns * step) * step) >= min(m, 64):
                yield HopperConfig(rows, width, swapped=True, inline_ptx=True)
