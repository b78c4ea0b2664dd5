"""The Hopper kernel's configurations for quantised weights and for block fp8."""

from collections.abc import Iterator

from ....runtime.device import Device
from ...strided import power_of_two
from ..problem import Problem
from .basic_menu import LARGE, MEDIUM, SQUARE, may_share_k, with_k_split
from .config import HopperConfig

_NARROW = 64  # tokens, up to which two programs' stages fit in a multiprocessor


def quantized_candidates(device: Device, problem: Problem) -> Iterator[HopperConfig]:
    """Each tile with its ways to share out K, of which a table of groups' work tiles has none."""
    # A group that outgrows the tile has its weight dequantised again.
    tokens = 2 * problem.mean_mnk[0] if problem.groups else problem.mnk[0]
    for tile in (_mixed_tiles if problem.mixed else _block_scaled_tiles)(problem, tokens):
        if problem.groups:
            yield tile
            continue
        yield from (x for x in (tile, *with_k_split(device, problem, tile)) if not _may_crowd(device, problem, x))
        if may_share_k(problem) and tile.tiles(problem) % tile.wave(device):
            yield tile._replace(stream_k=True)


def _block_scaled_tiles(problem: Problem, tokens: int) -> list[HopperConfig]:
    tiles = [MEDIUM, SQUARE] if tokens <= MEDIUM.rows else [LARGE, SQUARE, MEDIUM]
    return [tile for tile in tiles if tile.columns >= problem.store.group * len(problem.bs)] or [LARGE]


def _mixed_tiles(problem: Problem, tokens: int) -> list[HopperConfig]:
    """The weights lie along their rows. Of two programs on a multiprocessor, one dequantises while the other waits."""
    widest, wide, narrow = (power_of_two(tokens, 8, most) for most in (256, 128, _NARROW))
    tile, is_pair = HopperConfig(128, widest, swapped=True), len(problem.bs) > 1
    tiles = [tile._replace(rows=256, columns=wide)] if is_pair else [tile, tile._replace(columns=wide)]
    if problem.groups:
        return tiles
    if tile.has_warp_mma(problem):
        return [tile._replace(occupancy=2), tile if is_pair else tile._replace(rows=64, sliced_k=True)]
    if is_pair or (problem.serves_many_lengths and tokens > _NARROW):  # where each more tile would be compiled
        return tiles
    halved = tile._replace(rows=64, columns=narrow, occupancy=2)
    return [*tiles, tile._replace(columns=narrow), *[halved] * (widest <= 2 * _NARROW)]


def _may_crowd(device: Device, problem: Problem, config: HopperConfig) -> bool:
    """Whether programs that could each have a multiprocessor may share one: they start beside the last launch's."""
    programs = config.tiles(problem) * config.splits
    return config.occupancy > 1 and device.multiprocessors < 2 * programs <= 2 * device.multiprocessors
