"""Which configurations of a product to time: those that the rules offer, and some that they might."""

import random
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from bench.cost_model.products import Product
from triton_tiles.plans.product.cost_model import FITTED, FITTED_WITH_PTX, is_nearly_plain
from triton_tiles.plans.product.sm90.candidates import hopper_configs, ranked
from triton_tiles.plans.product.sm90.config import WIDTH_STEP, HopperConfig
from triton_tiles.plans.product.sm90.support import obstacle_to_config
from triton_tiles.plans.strided import ceil_div, power_of_two
from triton_tiles.runtime import ptx

_FEW_TOKENS = 130
_LEAST_PART = 256  # of K
_IN_LOCKSTEP = (12, 44)  # programs, which divide the 132 of an H100 or an H200
_TRIAL_SHARE = 3 / 8  # of a product's configurations, at most


def worth_timing(product: Product, count: int) -> list[HopperConfig]:
    """The likeliest, the default first."""
    offered = hopper_configs(product.device, product.problem)
    trials = _trials(product, offered)[: int(count * _TRIAL_SHARE)]
    return _dealt_out(offered)[: count - len(trials)] + trials


def _dealt_out(configs: list[HopperConfig]) -> list[HopperConfig]:
    """By kind, so that a poor estimate keeps no kind untimed."""
    kinds: dict[Any, list[HopperConfig]] = {}
    for config in configs:
        kinds.setdefault((config.swapped, config.rows, config.consumers, config.stream_k), []).append(config)
    places = {config: place for kind in kinds.values() for place, config in enumerate(kind)}
    return sorted(places, key=places.__getitem__)


def _trials(product: Product, offered: list[HopperConfig]) -> list[HopperConfig]:
    """The likeliest from each source, and then the next. Which source comes first varies with the shape."""
    device, problem = product.device, product.problem
    sources = []
    for source in (_for_few_tiles, _sharing_one, _sharing_both, _with_192_rows, _in_lockstep, _with_warp_mma):
        configs = [x for x in source(product, offered) if x not in offered and not obstacle_to_config(problem, x)]
        sources.append(_dealt_out(ranked(device, problem, configs, FITTED_WITH_PTX if ptx.AVAILABLE else FITTED)))
    random.Random(str(product.shape)).shuffle(sources)
    return list(dict.fromkeys(config for turn in zip_longest(*sources) for config in turn if config))


def _is_dense(product: Product) -> bool:
    return not (product.problem.quantized or product.problem.groups)


def _for_few_tiles(product: Product, offered: list[HopperConfig]) -> Iterator[HopperConfig]:
    """More ways to occupy every multiprocessor, for plain products that have too few tiles."""
    problem, programs = product.problem, product.device.multiprocessors
    if not _is_dense(product) or not is_nearly_plain(problem):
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


def _tiles_in_ptx(product: Product, offered: list[HopperConfig]) -> Iterator[HopperConfig]:
    """The tiles on offer that take all of K, in inline PTX and with no multicast."""
    for config in offered if _is_dense(product) else ():
        if config.splits == 1 and not (config.uneven or config.tail) and config.columns >= 64:
            yield config._replace(inline_ptx=True, multicast=False)


def _sharing_the_larger(product: Product, tile: HopperConfig) -> HopperConfig:
    """Multicast the operand of which the tile fetches more, or for a square tile the larger in memory."""
    down, across = tile.extent(product.problem)
    shares_rows = (tile.rows, down) > (tile.columns, across)
    return tile._replace(multicast=not shares_rows, multicast_rows=shares_rows)


def _sharing_one(product: Product, offered: list[HopperConfig]) -> Iterator[HopperConfig]:
    return (_sharing_the_larger(product, tile) for tile in _tiles_in_ptx(product, offered))


def _sharing_both(product: Product, offered: list[HopperConfig]) -> Iterator[HopperConfig]:
    return (tile._replace(multicast=True, multicast_rows=True) for tile in _tiles_in_ptx(product, offered))


def _with_192_rows(product: Product, offered: list[HopperConfig]) -> Iterator[HopperConfig]:
    if not _is_dense(product):
        return
    problem = product.problem
    tiles = [HopperConfig(192, columns, inline_ptx=True) for columns in (192, 128)]
    tiles = [x for x in tiles if x.panel_widths[-1] >= problem.store.group * len(problem.bs)]
    if not problem.store.has_groups:  # the tokens in equal parts
        width = ceil_div(problem.mnk[0], ceil_div(problem.mnk[0], 192) * WIDTH_STEP) * WIDTH_STEP
        tiles.append(HopperConfig(192, width, swapped=True, inline_ptx=True))
    for tile in tiles:
        yield from (tile, _sharing_the_larger(product, tile))


def _in_lockstep(product: Product, offered: list[HopperConfig]) -> Iterator[HopperConfig]:
    for config in offered:
        if config.stream_k and _is_dense(product):
            yield from (config._replace(lockstep=programs // config.cluster) for programs in _IN_LOCKSTEP)


def _with_warp_mma(product: Product, offered: list[HopperConfig]) -> Iterator[HopperConfig]:
    """In the tile that int4 takes, where each of four warps has 32 rows."""
    if product.problem.mixed and product.problem.mixed.name == "mxfp4":
        yield from (config._replace(rows=128, occupancy=2, warp_mma=True) for config in offered)
