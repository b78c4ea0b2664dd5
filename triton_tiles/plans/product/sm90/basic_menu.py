"""The Hopper kernel's basic configurations, which every Triton compiles: a few tiles, and ways to fill their waves."""

from collections.abc import Iterator

from ....runtime.device import Device
from ...strided import VECTOR_BYTES, ceil_div
from ..problem import Problem
from .config import MOST_BATCH_AXES, HopperConfig
from .workload import row_alignment

# Each is one more kernel to compile as shapes vary, so there are few.
SMALL, MEDIUM = HopperConfig(64, 64), HopperConfig(64, 128)
SQUARE, PING_PONG = HopperConfig(128, 128), HopperConfig(128, 128, consumers=2)
TWO_PANELS, LARGE = HopperConfig(128, 192), HopperConfig(128, 256)
_LEAST_PART = 256  # of K
_LONG_K = 16384  # past which an even split of TWO_PANELS is worth its compile


def whole_k(problem: Problem) -> list[HopperConfig]:
    """The tiles whose every panel holds whole groups of columns."""
    return [config for config in _menu(problem) if config.panel_widths[-1] >= problem.store.group * len(problem.bs)]


def _menu(problem: Problem) -> list[HopperConfig]:
    gated = len(problem.bs) > 1
    if problem.promotes:  # two accumulators must fit in registers
        return [SQUARE, MEDIUM] if gated or problem.store.program.is_bit_sensitive else [SQUARE, MEDIUM, SMALL]
    # A gated pair shares one panel.
    menu = [LARGE, PING_PONG, MEDIUM] if gated else [LARGE, TWO_PANELS, PING_PONG, MEDIUM, SMALL]
    if has_wide_groups(problem):
        menu[menu.index(PING_PONG)] = SQUARE
    return menu


def has_wide_groups(problem: Problem) -> bool:
    """Whether a ping-pong, whose warpgroups each have 128 rows, would spill on the epilogue's groups or blocks."""
    return max(problem.store.group, *problem.store.block) >= 64


def basic_candidates(device: Device, problem: Problem) -> Iterator[HopperConfig]:
    for config in whole_k(problem):
        tilings = [config] if config == SMALL else [config, *_with_k_split(device, problem, config)]
        if config == LARGE:
            tilings += _with_a_tail(device, problem, config)
        yield from (tiling._replace(realigned=names) for tiling in tilings for names in _realignments(problem))


def grouped_candidates(problem: Problem) -> list[HopperConfig]:
    """A table of work tiles has no place for a split of K, a tail or a cluster."""
    menu = [LARGE, SQUARE, MEDIUM] if has_wide_groups(problem) else [LARGE, PING_PONG, SQUARE, MEDIUM]
    return [config for config in menu if config.columns >= problem.store.group * problem.store.accumulators]


def _realignments(problem: Problem) -> list[str]:
    """The sets of operands that may be worth a copy: rows at odd multiples of 16 bytes are fetched half as fast."""
    a, b = (row_alignment(x) == VECTOR_BYTES and min(x.shape[-2:]) > 1 for x in (problem.a, problem.bs[0]))
    return list(dict.fromkeys(["", "a" * a, "b" * b, "a" * a + "b" * b]))


def _may_share_k(problem: Problem) -> bool:
    """A bit-sensitive program must sum K in the same order however its backward pass is cut into chunks."""
    return not problem.store.program.is_bit_sensitive and len(problem.batch) < MOST_BATCH_AXES


def sharing_k(device: Device, problem: Problem, kernel: HopperConfig) -> Iterator[HopperConfig]:
    """A kernel that splits K with each number of parts worth trying. One with stream-K only if a wave is partial."""
    if kernel.splits > 1:
        yield from _with_k_split(device, problem, kernel._replace(splits=1))
    elif not kernel.stream_k or (_may_share_k(problem) and kernel.tiles(problem) % kernel.wave(device)):
        yield kernel


def _with_k_split(device: Device, problem: Problem, config: HopperConfig) -> Iterator[HopperConfig]:
    tiles, programs, k = config.tiles(problem), config.wave(device), problem.mnk[2]
    if tiles >= programs or not _may_share_k(problem):
        return
    if 2 * tiles > programs and k >= 4096 and config in (LARGE, TWO_PANELS):
        yield config._replace(uneven=ceil_div(tiles, programs - tiles))
    elif config != TWO_PANELS or k > _LONG_K:
        # In half the multiprocessors, the programs fetch faster and leave room for the next kernel to start up.
        counts = (min(most // tiles, k // _LEAST_PART) for most in (programs, device.multiprocessors // 2))
        yield from (config._replace(splits=count) for count in counts if count > 1)


def _with_a_tail(device: Device, problem: Problem, config: HopperConfig) -> Iterator[HopperConfig]:
    """Large tiles for the rows that fill whole waves, and smaller ones for the rest.

    Not with a reduction, which would need partial results of two shapes.
    """
    m, tiles, programs = problem.mnk[0], config.tiles(problem), device.multiprocessors
    start = tiles // programs * programs // (tiles // ceil_div(m, config.rows)) * config.rows
    reduces = problem.store.has_blocks or any(output.reduction for output in problem.store.program.outputs)
    if 0 < start < m and not problem.batch and not reduces:
        yield from (config._replace(tail=(start, tail)) for tail in whole_k(problem)[-2:])
