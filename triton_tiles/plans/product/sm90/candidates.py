"""The Hopper kernel's configurations that are worth considering for a product, in the cost model's order."""

import functools
from collections.abc import Callable, Iterable

from ....runtime.device import Device
from ...builder import PlanBuilder
from ...column_groups import padding
from ...strided import power_of_two
from ..cost_model import FITTED, FittedCosts, estimate
from ..problem import Problem
from .basic_menu import TWO_PANELS, basic_candidates, grouped_candidates
from .config import HopperConfig
from .epilogue_warps import WITH_EPILOGUE_WARPS, estimate_with_epilogue_warps, suits_epilogue_warps
from .finer_menu import WIDE_PING_PONG, finer_candidates, in_clusters
from .quantized_menu import quantized_candidates
from .staging import holds_several_blocks, obstacle_to_blocks
from .support import obstacle_to_config, realigned

_MOST_STREAMING_TOKENS = 32
_MOST_CLUSTERED = 4  # kernels. Trying every one's clusters doubles the time to plan, for 0.05% of speed.

# A plan that needs a workspace or a second launch must be clearly better.
_WORKSPACE_MARGIN, _TAIL_MARGIN = 1.025, 1.01
_TRIMMED_MARGIN = 1.01  # and so must one of the many widths, which is likely to need a new compile


def hopper_configs(device: Device, problem: Problem) -> list[HopperConfig]:
    """The likeliest first. Where the epilogue has blocks, that is one whose own store stage can run it."""
    configs, store = _likeliest_first(device, problem), problem.store
    if not store.has_blocks:
        return configs

    def drawbacks(config: HopperConfig) -> tuple[bool, bool]:
        tile = config.tile(problem)
        spills = tile[1] > store.block[1] and holds_several_blocks(store)
        return config.splits == 1 and bool(obstacle_to_blocks(store, config, tile)), spills

    return sorted(configs, key=drawbacks)


def _likeliest_first(device: Device, problem: Problem) -> list[HopperConfig]:
    if problem.store.is_padded:
        return [HopperConfig(padding.TILE_ROWS, padding.tile_columns(problem.store.filled))]
    # The estimates are for the operands as the kernel will find them. These copies go into no plan.
    problem = realigned(PlanBuilder(device, 0), problem)
    time = functools.cache(functools.partial(with_margin, device, problem, FITTED))
    configs = _ranked(_menu(device, problem), time)
    likeliest = [x for x in configs if x.takes_a_cluster(problem)][:_MOST_CLUSTERED]
    configs = _ranked([*configs, *(y for x in likeliest for y in in_clusters(device, problem, x))], time)
    if suits_epilogue_warps(device, problem):
        is_best = estimate_with_epilogue_warps(device, problem) < time(configs[0])
        configs.insert(0 if is_best else 1, WITH_EPILOGUE_WARPS)
    return list(dict.fromkeys([*_for_streaming(device, problem), *configs]))


def _menu(device: Device, problem: Problem) -> list[HopperConfig]:
    if problem.quantized:
        return list(quantized_candidates(device, problem))
    if problem.groups:
        return grouped_candidates(problem)
    basic = list(basic_candidates(device, problem))
    if problem.a.dtype.itemsize != 2 or problem.store.program.is_bit_sensitive:
        return basic
    finer = [x for x in finer_candidates(device, problem) if not obstacle_to_config(problem, x)]
    return [x for x in basic if not _gives_way(problem, x, finer)] + finer


def _gives_way(problem: Problem, basic: HopperConfig, finer: list[HopperConfig]) -> bool:
    """Whether to save a compile by leaving a basic configuration out, as a finer one does much the same."""
    if basic.columns == TWO_PANELS.columns and WIDE_PING_PONG in finer:
        return True
    if problem.serves_many_lengths and basic.tail:
        return any(x.rows == basic.rows for x in finer)
    return basic._replace(inline_ptx=True) in finer


def _for_streaming(device: Device, problem: Problem) -> list[HopperConfig]:
    """Weights that come from memory need every multiprocessor to fetch them, and stream-K does so in one launch."""
    store, tokens = problem.store, problem.mnk[0]
    if not problem.streams_constant_weights or tokens > _MOST_STREAMING_TOKENS or problem.a.dtype.itemsize != 2:
        return []
    if problem.mixed or len(problem.bs) > 1 or store.has_groups or store.has_blocks or store.program.is_bit_sensitive:
        return []
    config = HopperConfig(64, power_of_two(tokens, 8, _MOST_STREAMING_TOKENS), swapped=True, stream_k=True)
    return [config] if config.tiles(problem) < device.multiprocessors else []


def _ranked(configs: Iterable[HopperConfig], time: Callable[[HopperConfig], float]) -> list[HopperConfig]:
    """The fastest first, and only that one of the widths and clusters that share a name, which the tuner stores."""
    by_name: dict[str, HopperConfig] = {}
    for config in sorted(dict.fromkeys(configs), key=time):
        by_name.setdefault(config.name, config)
    return list(by_name.values())


def with_margin(device: Device, problem: Problem, costs: FittedCosts, config: HopperConfig) -> float:
    """The estimate by which it is ranked."""
    workspaces = (config.splits > 1 or config.uneven > 0 or config.stream_k) + bool(config.realigned)
    is_trimmed = config.inline_ptx and config.swapped
    margin = _WORKSPACE_MARGIN**workspaces * _TAIL_MARGIN ** bool(config.tail) * _TRIMMED_MARGIN**is_trimmed
    return estimate(device, problem, config, costs) * margin
