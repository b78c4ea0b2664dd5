"""The Hopper kernel's configurations that are worth considering for a product, in the cost model's order."""

from collections.abc import Iterable

from ....runtime import ptx
from ....runtime.device import Device
from ...builder import PlanBuilder
from ...column_groups import padding
from ...strided import power_of_two
from ..cost_model import FITTED, FITTED_WITH_PTX, FittedCosts, estimate, is_nearly_plain
from ..problem import Problem
from ..ragged import has_heavy_epilogue
from ..spec import M
from .basic_menu import LARGE, MEDIUM, PING_PONG, SQUARE, WIDE, basic_candidates
from .config import HopperConfig
from .finer_menu import finer_candidates
from .quantized import quantized_configs
from .staging import holds_several_blocks, obstacle_to_blocks
from .support import obstacle_to_config, realigned

# In a group of mean size. With so few, reading the weights sets the time, and narrow tiles share it out more evenly.
_FEW_ROWS, _SOME_ROWS = 32, 96
_LEADING = 4  # half of those that the tuner times
_MOST_STREAMING_TOKENS = 32

# A plan that needs a workspace or a second launch must be clearly better.
_WORKSPACE_MARGIN, _TAIL_MARGIN = 1.025, 1.01
_PTX_MARGIN = 1.01  # and so must one that is likely to need a new compile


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
    """The cost model knows no quantised or grouped product, so those have rules by hand."""
    if problem.quantized:
        return quantized_configs(device, problem)
    if problem.groups:
        return _grouped_configs(problem)
    if problem.store.is_padded:
        return [HopperConfig(padding.TILE_ROWS, padding.tile_columns(problem.store.filled))]
    # The estimates are for the operands as the kernel will find them. These copies go into no plan.
    configs = ranked_hopper_configs(device, realigned(PlanBuilder(device, 0), problem))
    return list(dict.fromkeys([*_for_streaming(device, problem), *configs]))


def _for_streaming(device: Device, problem: Problem) -> list[HopperConfig]:
    """Weights that come from memory need every multiprocessor to fetch them, and stream-K does so in one launch."""
    store, tokens = problem.store, problem.mnk[0]
    if not problem.streams_constant_weights or tokens > _MOST_STREAMING_TOKENS or problem.a.dtype.itemsize != 2:
        return []
    if len(problem.bs) > 1 or store.has_groups or store.has_blocks or store.program.is_bit_sensitive:
        return []
    config = HopperConfig(64, power_of_two(tokens, 8, _MOST_STREAMING_TOKENS), swapped=True, stream_k=True)
    return [config] if config.tiles(problem) < device.multiprocessors else []


def _grouped_configs(problem: Problem) -> list[HopperConfig]:
    store, (m, n, _) = problem.store, problem.mean_mnk
    if m <= _FEW_ROWS:
        best = MEDIUM
    elif has_heavy_epilogue(problem):  # only this tile has room to stage its arguments
        best = SQUARE
    elif (problem.ragged_axis == M and m <= _SOME_ROWS) or n * store.accumulators <= 128:
        best = SQUARE if store.has_blocks else PING_PONG
    else:
        best = LARGE
    menu = dict.fromkeys([best, LARGE, PING_PONG, SQUARE, WIDE, MEDIUM])
    return [config for config in menu if config.columns >= store.group * store.accumulators]


def ranked_hopper_configs(device: Device, problem: Problem) -> list[HopperConfig]:
    """Every candidate, the fastest by estimate first.

    The finer ones were timed only on plain products. After any other epilogue they are for the tuner alone to choose.
    """
    basic = list(basic_candidates(device, problem))
    if not ptx.AVAILABLE or problem.a.dtype.itemsize != 2:
        return ranked(device, problem, basic)
    finer = [x for x in finer_candidates(device, problem) if not obstacle_to_config(problem, x)]
    leading = [] if is_nearly_plain(problem) else ranked(device, problem, basic)[:_LEADING]
    # A basic tile gives way to the same with multicast, which saves a compile.
    replaced = {x._replace(inline_ptx=False, multicast=False) for x in finer if x.multicast and not x.stream_k}
    basic = [x for x in basic if x not in replaced]
    by_name: dict[str, HopperConfig] = {}  # widths that share a kernel share a name, which the tuner stores
    for config in (*leading, *ranked(device, problem, basic + finer, FITTED_WITH_PTX)):
        by_name.setdefault(config.name, config)
    return list(by_name.values())


def ranked(
    device: Device, problem: Problem, configs: Iterable[HopperConfig], costs: FittedCosts = FITTED
) -> list[HopperConfig]:
    return sorted(dict.fromkeys(configs), key=lambda config: estimate(device, problem, config, costs) * _margin(config))


def _margin(config: HopperConfig) -> float:
    workspaces = (config.splits > 1 or config.uneven > 0 or config.stream_k) + bool(config.realigned)
    return _WORKSPACE_MARGIN**workspaces * _TAIL_MARGIN ** bool(config.tail) * _PTX_MARGIN**config.inline_ptx
