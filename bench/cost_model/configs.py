"""Which configurations of a product to time: those that the rules offer, and some that they might."""

from collections.abc import Iterator
from typing import Any

from bench.cost_model.products import Product
from triton_tiles.plans.product.cost_model import FITTED, FITTED_WITH_PTX, is_nearly_plain
from triton_tiles.plans.product.sm90.candidates import hopper_configs, ranked
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.plans.product.sm90.support import obstacle_to_config
from triton_tiles.plans.strided import power_of_two
from triton_tiles.runtime import ptx

_FEW_TOKENS = 130
_LEAST_PART = 256  # of K
_TRIAL_SHARE = 3 / 8  # of a product's configurations, at most


def worth_timing(product: Product, count: int) -> list[HopperConfig]:
    """The likeliest, the default first."""
    device, problem = product.device, product.problem
    offered = hopper_configs(device, problem)
    trials = [x for x in _trials(product) if x not in offered and not obstacle_to_config(problem, x)]
    trials = _dealt_out(ranked(device, problem, trials, FITTED_WITH_PTX if ptx.AVAILABLE else FITTED))
    trials = trials[: int(count * _TRIAL_SHARE)]
    return _dealt_out(offered)[: count - len(trials)] + trials


def _dealt_out(configs: list[HopperConfig]) -> list[HopperConfig]:
    """By kind, so that a poor estimate keeps no kind untimed."""
    kinds: dict[Any, list[HopperConfig]] = {}
    for config in configs:
        kinds.setdefault((config.swapped, config.rows, config.consumers, config.stream_k), []).append(config)
    places = {config: place for kind in kinds.values() for place, config in enumerate(kind)}
    return sorted(places, key=places.__getitem__)


def _trials(product: Product) -> Iterator[HopperConfig]:
    """More ways to occupy every multiprocessor, for plain products that have too few tiles."""
    problem, programs = product.problem, product.device.multiprocessors
    if problem.quantized or problem.groups or not is_nearly_plain(problem):
        return
    m, _, k = problem.mnk
    tiles = [HopperConfig(64, 64), HopperConfig(64, 128), HopperConfig(128, 128)]
    if m <= _FEW_TOKENS:
        tiles += [HopperConfig(rows, power_of_two(m, 16, 128), swapped=True) for rows in (64, 128)]
    for tile in tiles:
        if tile.tiles(problem) < programs:
            yield from (tile, tile._replace(stream_k=True))
            if (splits := min(programs // tile.tiles(problem), k // _LEAST_PART)) > 1:
                yield tile._replace(splits=splits)
