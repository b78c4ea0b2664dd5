"""The Hopper kernel's finer configurations: other widths, swapped operands, multicast and stream-K."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ....runtime.device import Device
from ...strided import ceil_div
from ..cost_model import fetch_alignments
from ..problem import Problem
from .basic_menu import LARGE, PING_PONG, TWO_PANELS, whole_k, with_k_split
from .config import WIDTH_STEP, HopperConfig

_FEW_TOKENS = HopperConfig(64, 16, swapped=True)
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
    for_multicast=[TWO_PANELS],
    swapped_widths={(64, 1): (72, 224), (128, 1): (104, 256), (128, 2): (136, 160), (256, 1): (136, 160)},
    stream_k=[_FEW_TOKENS, HopperConfig(128, 192, swapped=True)],
)
_FOR_WEIGHT_GRADIENTS = _FinerMenu(
    for_multicast=[*_FOR_TOKENS.for_multicast, PING_PONG, LARGE],
    swapped_widths=_FOR_TOKENS.swapped_widths | {(128, 1): (72, 256), (256, 1): (104, 160)},
    stream_k=[*_FOR_TOKENS.stream_k, HopperConfig(128, 224, swapped=True), TWO_PANELS, LARGE],
)


def finer_candidates(device: Device, problem: Problem) -> Iterator[HopperConfig]:
    """Some may have an obstacle."""
    menu = _FOR_TOKENS if problem.a.suits_tma else _FOR_WEIGHT_GRADIENTS
    for tile in _finer_tiles(device, problem, menu):
        kind = tile._replace(columns=tile.compiled_columns, inline_ptx=False)
        may_multicast = tile.inline_ptx and device.multiprocessors > 1  # a cluster takes two
        # The shared rows' alignment does not depend on the number of tokens, so this choice adds no compile.
        multicast = may_multicast and fetch_alignments(problem, tile)[1] <= _MULTICAST_ALIGNMENT
        if multicast or kind not in menu.for_multicast:
            yield tile._replace(multicast=multicast)
        if tile == _FEW_TOKENS:
            yield from with_k_split(device, problem, tile)
        if kind in menu.stream_k and not problem.store.program.is_bit_sensitive:
            # Its programs are at different places along K, so they share no fetch unless they multicast.
            streaming = tile._replace(stream_k=True, multicast=may_multicast)
            if streaming.tiles(problem) % streaming.wave(device):
                yield streaming


def _finer_tiles(device: Device, problem: Problem, menu: _FinerMenu) -> Iterator[HopperConfig]:
    yield from (x._replace(inline_ptx=True) for x in whole_k(problem) if x in menu.for_multicast)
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
