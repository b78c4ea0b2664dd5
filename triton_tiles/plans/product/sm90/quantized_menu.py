"""The Hopper kernel's configurations for quantised weights and for block fp8."""

from collections.abc import Iterator

from ....runtime.device import Device
from ...strided import Strided, ceil_div, power_of_two
from ..problem import Problem
from .basic_menu import LARGE, MEDIUM, SQUARE, sharing_k
from .config import HopperConfig
from .memory import shared_memory
from .scheduling import stream_k_shares

_WIDEST = 256  # tokens
_NARROW = 64  # tokens. With more, half of a multiprocessor has no room for two stages.


def quantized_candidates(device: Device, problem: Problem) -> Iterator[HopperConfig]:
    """Each tile with its ways to share out K."""
    # A group that outgrows the tile has its weight dequantised again.
    tokens = 2 * problem.mean_mnk[0] if problem.groups else problem.mnk[0]
    for tile in dict.fromkeys((_mixed_tiles if problem.mixed else _block_scaled_tiles)(problem, tokens)):
        configs = [config for kernel in _kernels(problem, tile) for config in sharing_k(device, problem, kernel)]
        if tile.occupancy == 1:
            yield from configs
        elif _has_two_stages(device, problem, tile):
            yield from (config for config in configs if not _may_crowd(device, problem, config))


def _kernels(problem: Problem, tile: HopperConfig) -> list[HopperConfig]:
    if problem.groups:  # a table of work tiles has no place for parts of K
        return [tile]
    if _has_four_bits(problem) and tile.columns == _WIDEST:  # storing fp32 sums would leave it only two stages
        return [tile, tile._replace(stream_k=True)]
    return [tile, tile._replace(splits=2), tile._replace(stream_k=True)]


def _has_four_bits(problem: Problem) -> bool:
    return problem.mixed is not None and problem.mixed.bits == 4


def _block_scaled_tiles(problem: Problem, tokens: int) -> list[HopperConfig]:
    tiles = [MEDIUM, SQUARE] if tokens <= MEDIUM.rows else [LARGE, SQUARE, MEDIUM]
    return [tile for tile in tiles if tile.columns >= problem.store.group * len(problem.bs)] or [LARGE]


def _mixed_tiles(problem: Problem, tokens: int) -> list[HopperConfig]:
    """Swapped tiles for so many tokens. Of two programs on a multiprocessor, one dequantises while the other waits."""
    widest, wide, narrow = (power_of_two(tokens, 8, most) for most in (_WIDEST, 128, _NARROW))
    tile, is_pair = HopperConfig(128, widest, swapped=True), len(problem.bs) > 1
    tiles = [tile._replace(rows=256, columns=wide)] if is_pair else [tile, tile._replace(columns=wide)]
    if problem.groups:
        return tiles
    if tile.has_warp_mma(problem):
        short = tile._replace(rows=32, occupancy=2)
        return [short, short._replace(rows=64) if is_pair else tile._replace(rows=32, sliced_k=True)]
    if is_pair or (problem.serves_many_lengths and tokens > _NARROW):  # where each further tile would be compiled
        return tiles
    tiles.append(tile._replace(columns=narrow))
    if tokens <= (_NARROW // 2 if _has_four_bits(problem) else 2 * _NARROW):  # with more, 128 rows are as fast
        tiles.append(tile._replace(rows=64, columns=narrow, occupancy=2))
    return tiles


def _has_two_stages(device: Device, problem: Problem, tile: HopperConfig) -> bool:
    """A stage is released only once the next has come, and an epilogue's arguments may leave room for just one."""
    return shared_memory(device, problem, problem.store.reshaped(Strided.transposed), tile).stages >= 2


def _may_crowd(device: Device, problem: Problem, config: HopperConfig) -> bool:
    """Whether programs that could each have a multiprocessor may share one: they start beside the last launch's."""
    programs = stream_k_shares(device, problem, config)[2] if config.stream_k else config.tiles(problem) * config.splits
    return ceil_div(device.multiprocessors, 2) < programs <= device.multiprocessors
