"""The Hopper kernel's finer configurations for 16 bits: other widths, swapped operands, multicast and stream-K."""

from collections.abc import Iterator

import torch

from ....runtime.device import Device
from ...store import Store
from ...strided import ceil_div
from ..problem import Problem
from .basic_menu import PING_PONG, SMALL, has_wide_groups, with_k_split
from .config import TRIMMED_BLOCK, WIDTH_STEP, HopperConfig
from .workload import fetch_alignments, full_size

_MOST_SHORT_TOKENS = 4096
_MULTICAST_ALIGNMENT = 32  # bytes. Better aligned rows are fetched about as fast without multicast.


def _swapped(rows: int, *widths: int, consumers: int = 1) -> list[HopperConfig]:
    return [HopperConfig(rows, width, consumers, swapped=True, inline_ptx=True) for width in widths]


def _unswapped(rows: int, *widths: int, consumers: int = 1) -> list[HopperConfig]:
    return [HopperConfig(rows, width, consumers, inline_ptx=True) for width in widths]


def _streaming(tiles: list[HopperConfig]) -> list[HopperConfig]:
    return [tile._replace(stream_k=True, multicast=True) for tile in tiles]


def _split(tiles: list[HopperConfig]) -> list[HopperConfig]:
    return [tile._replace(splits=2) for tile in tiles]


def _multicasting(tiles: list[HopperConfig]) -> list[HopperConfig]:
    return [tile._replace(multicast=True) for tile in tiles]


# Each entry is one kernel. A swapped one in inline PTX also serves three narrower widths, and one that splits K any
# number of parts. One that has `multicast`, and no stream-K, is only for rows that need it.
_FEW_TOKENS = HopperConfig(64, 16, swapped=True)
WIDE_PING_PONG = HopperConfig(128, 192, consumers=2, inline_ptx=True)
_FOR_FEW_TOKENS = [
    _FEW_TOKENS,
    _FEW_TOKENS._replace(occupancy=2),
    _FEW_TOKENS._replace(stream_k=True),
    *_split([_FEW_TOKENS]),
]
# Where M counts tokens, it varies from call to call, and 200 sizes may compile only 24 kernels.
_FOR_TOKENS = [
    WIDE_PING_PONG,
    *_swapped(64, 96, 160, 192, 224),
    *_swapped(128, 96, 128, 224, 256),
    *_swapped(128, 160, 192, consumers=2),
    *_split([*_swapped(64, 128), *_swapped(128, 192)]),
    *_streaming(_swapped(128, 192)),
]
# Each product of a model whose length varies compiles every tile that some length prefers.
_FOR_SHORT_RANGES = [WIDE_PING_PONG]
_FOR_LONG_RANGES = [WIDE_PING_PONG, *_swapped(128, 160, consumers=2)]
_FOR_WEIGHT_GRADIENTS = [
    WIDE_PING_PONG,
    *_swapped(128, 224, 256),
    *_swapped(128, 160, 192, consumers=2),
    *_swapped(256, 160),
    *_unswapped(64, 192),
    *_unswapped(128, 160, 224),
    *_unswapped(192, 192),
    *_split([SMALL, *_unswapped(192, 192)]),
    *_streaming(_unswapped(128, 192, 256)),
    *_multicasting([*_unswapped(64, 128), *_unswapped(128, 256), PING_PONG._replace(inline_ptx=True)]),
    *_multicasting(_split(_unswapped(128, 128))),
]


def finer_candidates(device: Device, problem: Problem) -> Iterator[HopperConfig]:
    """Some may have an obstacle."""
    for kernel in _menu(problem):
        if _suits_the_epilogue(problem, kernel):
            for tile in _widths(device, problem, kernel):
                for config in _fetching(device, problem, tile):
                    yield from _sharing_k(device, problem, config)


def _menu(problem: Problem) -> list[HopperConfig]:
    if problem.mnk[0] <= _FEW_TOKENS.columns:
        return _FOR_FEW_TOKENS
    if not problem.a.suits_tma:
        return _FOR_WEIGHT_GRADIENTS
    if problem.serves_many_lengths:
        return _FOR_LONG_RANGES if problem.mnk[0] > _MOST_SHORT_TOKENS else _FOR_SHORT_RANGES
    return _FOR_TOKENS


def _suits_the_epilogue(problem: Problem, kernel: HopperConfig) -> bool:
    store, weights = problem.store, len(problem.bs)
    if store.has_blocks or (store.has_groups and kernel.swapped):
        return False
    if kernel.consumers == 2 and (has_wide_groups(problem) or (kernel.columns == 192 and _is_heavy(store))):
        return False
    return kernel.swapped or kernel.panel_widths[-1] >= store.group * weights


def _is_heavy(store: Store) -> bool:
    """Whether it needs more than the 40 registers that 192 of accumulators leave."""
    for_each_row = [x for x in store.arguments if x.strides[-2] and not x.strides[-1]]  # in four registers each
    tensors = full_size(store.tensors)
    are_staged = all(x.suits_tma and x.dtype != torch.bool for x in tensors)
    return max(len(tensors), len(store.results), len(for_each_row)) > 2 or not are_staged


def _widths(device: Device, problem: Problem, kernel: HopperConfig) -> list[HopperConfig]:
    """The kernel at the width that leaves its busiest program the fewest columns."""
    if not (kernel.swapped and kernel.inline_ptx):
        return [kernel]

    def columns(tile: HopperConfig) -> int:
        is_whole = tile.splits == 1 and not tile.stream_k
        return tile.columns * (ceil_div(tile.tiles(problem), tile.wave(device)) if is_whole else tile.tiles(problem))

    tiles = [kernel._replace(columns=kernel.columns - trimmed) for trimmed in range(0, TRIMMED_BLOCK, WIDTH_STEP)]
    # Where M is contiguous, a rounder width starts its tiles at better aligned addresses.
    choices = [tiles] if problem.a.suits_tma else [tiles, tiles[::2], tiles[:1]]
    return list(dict.fromkeys(min(choice, key=columns) for choice in choices))


def _fetching(device: Device, problem: Problem, tile: HopperConfig) -> Iterator[HopperConfig]:
    """With multicast or without. That follows the rows' alignment, and so adds no compile as the tokens vary."""
    alignment = fetch_alignments(problem, tile)[1]
    # Stream-K's programs are at different places along K, so they share no fetch unless they multicast.
    gains = tile.inline_ptx and (tile.stream_k or alignment <= _MULTICAST_ALIGNMENT)
    if gains and _may_multicast(device, problem):
        yield tile._replace(multicast=True)
    elif not tile.multicast:
        yield tile


def _may_multicast(device: Device, problem: Problem) -> bool:
    """A cluster takes two multiprocessors, loads nothing early, and may compute a tile twice."""
    return device.multiprocessors > 1 and not (problem.streams_constant_weights or problem.in_place)


def _sharing_k(device: Device, problem: Problem, config: HopperConfig) -> Iterator[HopperConfig]:
    if config.splits > 1:
        yield from with_k_split(device, problem, config._replace(splits=1))
    elif not config.stream_k or config.tiles(problem) % config.wave(device):
        yield config
