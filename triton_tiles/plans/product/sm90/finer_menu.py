"""The Hopper kernel's finer configurations for 16 bits: other widths, swapped operands, multicast and stream-K."""

from collections.abc import Iterator

import torch

from ....kernels.gemm.cluster import CLUSTER_SHAPES
from ....runtime.device import Device
from ...store import Store
from ...strided import ceil_div
from ..problem import Problem
from .basic_menu import SMALL, has_wide_groups, sharing_k
from .config import TRIMMED_BLOCK, WIDTH_STEP, HopperConfig
from .workload import full_size

_MOST_SHORT_TOKENS = 4096


def _swapped(rows: int, *widths: int, consumers: int = 1) -> list[HopperConfig]:
    return [HopperConfig(rows, width, consumers, swapped=True, inline_ptx=True) for width in widths]


def _unswapped(rows: int, *widths: int, consumers: int = 1) -> list[HopperConfig]:
    return [HopperConfig(rows, width, consumers, inline_ptx=True) for width in widths]


def _streaming(tiles: list[HopperConfig]) -> list[HopperConfig]:
    return [tile._replace(stream_k=True) for tile in tiles]


def _split(tiles: list[HopperConfig]) -> list[HopperConfig]:
    return [tile._replace(splits=2) for tile in tiles]


# Each entry is one kernel. One in inline PTX serves every cluster, and if it is swapped, three narrower widths too.
# One that splits K serves any number of parts.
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
    *_unswapped(128, 96, 224),
    *_swapped(64, 96, 192),
    *_swapped(128, 128, 224),
    *_swapped(128, 160, 192, consumers=2),
    *_swapped(192, 160, 192),
    *_split([*_swapped(64, 128), *_swapped(128, 128, 192)]),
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
    *_unswapped(64, 128, 192),
    *_unswapped(128, 128, 224),
    *_unswapped(192, 192),
    *_split([SMALL, *_unswapped(128, 128), *_unswapped(192, 192)]),
    *_streaming(_unswapped(128, 256)),
]


def finer_candidates(device: Device, problem: Problem) -> Iterator[HopperConfig]:
    """None has a cluster, and some may have an obstacle."""
    for kernel in _menu(problem):
        if _suits_the_epilogue(problem, kernel):
            yield from _fitted_to(device, problem, kernel)


def in_clusters(device: Device, problem: Problem, config: HopperConfig) -> Iterator[HopperConfig]:
    """The same kernel in each larger cluster that the card has room for."""
    for shape in CLUSTER_SHAPES[1:]:
        kernel = config._replace(columns=config.compiled_columns, cluster=shape)
        if kernel.wave(device):
            yield from _fitted_to(device, problem, kernel)


def _fitted_to(device: Device, problem: Problem, kernel: HopperConfig) -> list[HopperConfig]:
    return [config for tile in _widths(device, problem, kernel) for config in sharing_k(device, problem, tile)]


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
    if kernel.bands > 1 and (full_size(store.arguments) or _is_heavy(store)):  # it would spill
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
