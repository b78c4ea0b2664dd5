"""Which quantised products the Hopper kernel can run, and with which tiles."""

import math

from ....runtime.device import Device
from ...strided import ceil_div, power_of_two
from ..problem import Problem
from ..quantized import batched_tensors, with_axes_of
from ..spec import FORMATS, K, Storage
from .config import MOST_BATCH_AXES, HopperConfig

SCALED_BLOCK = 128  # a step of fp8 along K, and the columns that one wgmma of it multiplies
_MOST_SPLITS, _LEAST_PART = 8, 512  # of K
_FEW_TOKENS = 16
_WIDE, _SQUARE, _SHORT = HopperConfig(128, 256), HopperConfig(128, 128), HopperConfig(64, 128)  # for block fp8
# A tile whose K would be cut into this many parts gives way to one of half the size, with less to add afterwards.
_PARTS_TO_HALVE = {HopperConfig(128, 256, swapped=True): 3, _SQUARE: 2}
_WIDE_COST = 1.75  # of a wave of wide tiles, in waves of square ones
_FULL_ENOUGH, _FULL = 0.8, 0.9  # shares of the waves that have a tile


def activation_storage(columns: int) -> Storage:
    """Of the one kind of quantised activation that a product takes as it is."""
    return Storage(FORMATS["fp8"], 1, SCALED_BLOCK, columns, 0)


def obstacle_to_quantized(problem: Problem) -> str | None:
    (a, weights), storage = problem.stored, problem.quantized
    if not storage or (a.storage and any(x.storage != storage for x in weights)):
        return "a quantised input needs weights that are quantised alike"
    if not all(x.is_transposed for x in weights):
        return f"K runs down the rows of the {storage.name} weight"
    if not problem.a.suits_tma or not all(batched_tensors(x, 0)[0].suits_tma for x in weights):
        return f"TMA cannot read the rows of the {storage.name} weight, or of its input"
    if problem.mixed:
        return None if problem.a.dtype.itemsize == 2 else f"it dequantises only to 16 bits, not to {problem.a.dtype}"
    if any(x.name != "fp8" or x.has_zero_points or x.block_columns % SCALED_BLOCK for x in (a.storage, storage)):
        return f"it scales only fp8 on both sides, whose blocks are multiples of {SCALED_BLOCK} along K"
    if storage.block_rows > 1 and storage.block_rows % SCALED_BLOCK:
        return f"the weight's blocks have neither one row nor a multiple of {SCALED_BLOCK}"
    if problem.groups and problem.ragged_axis == K and problem.groups.multiple_of % SCALED_BLOCK:
        return "a group may start within a step of K"
    if a.is_transposed or not with_axes_of(a, problem.a):
        return "the input's scales do not lie along its rows"
    return None


def _tiles(problem: Problem, tokens: int) -> list[HopperConfig]:
    """The tiles for so many tokens at each weight, the likeliest first."""
    if not problem.mixed:
        tiles = [_SHORT, _SQUARE] if tokens <= 64 else [_WIDE, _SQUARE, _SHORT]
        return [tile for tile in tiles if tile.columns >= problem.store.group * len(problem.bs)] or [_WIDE]
    if len(problem.bs) > 1:  # a pair of weights needs twice the rows
        return [HopperConfig(256, power_of_two(tokens, 8, 128), swapped=True)]
    widths = dict.fromkeys(power_of_two(tokens, 8, widest) for widest in (256, 128))
    return [HopperConfig(128, width, swapped=True) for width in widths]


def quantized_configs(device: Device, problem: Problem) -> list[HopperConfig]:
    """Each tile with its ways to share out K, the likeliest first."""
    if problem.groups:  # a group that outgrows the tile has its weight dequantised again
        return _tiles(problem, 2 * problem.mean_mnk[0])
    tiles = _tiles(problem, problem.mnk[0])
    if tiles[0] == _WIDE and _waves(device, problem, _SQUARE) < _WIDE_COST * _waves(device, problem, _WIDE):
        tiles.append(tiles.pop(0))
    if tiles[0].has_warp_mma(problem):
        tiles = _warp_mma_tiles(device, problem, tiles[0].columns)
    elif tiles[0].rows == 128 and tiles[0].columns <= _FEW_TOKENS:  # one program dequantises while the other waits
        tiles.insert(0, tiles[0]._replace(rows=64, occupancy=2))
    elif device.multiprocessors // tiles[0].tiles(problem) >= _PARTS_TO_HALVE.get(tiles[0], math.inf):
        tiles[:2] = reversed(tiles[:2])
    return [config for whole in tiles for config in _sharing_k(device, problem, whole)]


def _warp_mma_tiles(device: Device, problem: Problem, tokens: int) -> list[HopperConfig]:
    """Two programs hide each other's ends of tiles. With few tiles it counts more that they need not share any."""
    paired = HopperConfig(128, tokens, swapped=True, occupancy=2)
    sliced = HopperConfig(64, tokens, swapped=True, sliced_k=True)
    if len(problem.bs) > 1:
        return [paired, paired._replace(occupancy=1)]
    return [sliced, paired] if sliced.tiles(problem) <= device.multiprocessors else [paired, sliced]


def _waves(device: Device, problem: Problem, tile: HopperConfig) -> int:
    return ceil_div(tile.tiles(problem), tile.wave(device))


def _sharing_k(device: Device, problem: Problem, whole: HopperConfig) -> list[HopperConfig]:
    tiles, wave, k = whole.tiles(problem), whole.wave(device), problem.mnk[2]
    if problem.store.program.is_bit_sensitive or len(problem.batch) == MOST_BATCH_AXES:
        return [whole]
    shared, splits = whole._replace(stream_k=True), min(wave // tiles, k // _LEAST_PART, _MOST_SPLITS)
    is_sparse = tiles < _FULL_ENOUGH * ceil_div(tiles, wave) * wave and k >= 2 * _LEAST_PART
    configs = [shared, whole] if is_sparse else [whole, shared]
    if splits > 1:
        # A second kernel adds mid-sized partial sums sooner than stream-K does, which counts unless SMs are left idle.
        is_best = not whole.swapped or (_FEW_TOKENS < whole.columns <= 128 and tiles * splits > _FULL * wave)
        is_best |= bool(problem.segments) and whole.columns <= _FEW_TOKENS  # it has a second kernel in any case
        configs.insert(0 if is_best else 1, whole._replace(splits=splits))
    return configs
