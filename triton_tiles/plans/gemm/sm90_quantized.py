"""Which quantised products the Hopper kernel can run, and with which tiles."""

from ...runtime.device import Device
from ..strided import power_of_two
from .problem import Problem
from .sm90_config import MOST_BATCH_AXES, HopperConfig

SCALED_BLOCK = 128  # a step of fp8 along K, and the widest tile that has registers for two accumulators
_MOST_SPLITS, _LEAST_PART = 8, 512  # of K


def obstacle_to_quantized(problem: Problem) -> str | None:
    assert problem.quantized is not None
    (weights, runs_down, activation), name = problem.quantized, problem.quantized.weights[0].name
    storage = weights[0].storage
    if runs_down:
        return f"K runs down the rows of the {name} weight"
    if not problem.a.suits_tma or not all(x.batched(0)[0].suits_tma for x in weights):
        return f"TMA cannot read the rows of the {name} weight, or of its input"
    if activation:
        fits = storage.block_rows % SCALED_BLOCK == storage.block_columns % SCALED_BLOCK == 0
        return None if fits and not storage.has_zero_points else "a tile would have several scales of the weight"
    return None if problem.a.dtype.itemsize == 2 else f"it dequantises only to 16 bits, not to {problem.a.dtype}"


def quantized_tiles(problem: Problem, tokens: int) -> list[HopperConfig]:
    """The tiles for so many tokens at each weight, the likeliest first."""
    assert problem.quantized is not None
    if not problem.quantized.is_mixed:
        return [HopperConfig(rows, SCALED_BLOCK) for rows in ((64, 128) if tokens <= 64 else (128, 64))]
    # A pair of weights needs twice the rows. With many tokens, they also halve how often those are fetched.
    heights = (256,) if len(problem.bs) > 1 else (128, 256, 64) if tokens <= 32 else (256, 128)
    return [HopperConfig(rows, power_of_two(tokens, 8, 128), swapped=True) for rows in heights]


def quantized_configs(device: Device, problem: Problem) -> list[HopperConfig]:
    """Each tile with its ways to share out K, the one that fills the multiprocessors first."""
    configs: list[HopperConfig] = []
    for whole in quantized_tiles(problem, problem.mnk[0]):
        tiles, shared = whole.tiles(problem), whole._replace(stream_k=True)
        splits = min(device.multiprocessors // tiles, problem.mnk[2] // _LEAST_PART, _MOST_SPLITS)
        idle = -tiles % device.multiprocessors
        if problem.store.program.is_bit_sensitive or len(problem.batch) == MOST_BATCH_AXES:
            configs.append(whole)
        elif splits > 1:
            configs += [whole._replace(splits=splits), shared, whole]
        else:
            configs += [shared, whole] if idle > tiles / 8 and problem.mnk[2] >= 4 * _LEAST_PART else [whole, shared]
    return configs
