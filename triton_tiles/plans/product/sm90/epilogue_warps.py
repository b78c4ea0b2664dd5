"""Where the Hopper kernel can leave its epilogue to warps of their own, and where the tuner tries that."""

from collections.abc import Sequence

import torch

from ....runtime.device import Device
from ...store import Store
from ...strided import Strided
from ..problem import Problem
from .basic_menu import LARGE
from .config import HopperConfig
from .workload import full_size, row_alignment

WITH_EPILOGUE_WARPS = LARGE._replace(epilogue_warps=True)

_FEWEST_WAVES = 3  # since nothing overlaps a program's last epilogue
_SHORTEST_SIDE, _LEAST_ALIGNMENT = 1024, 64  # so that three stages cover the fetches' latency
_MOST_LOADED, _MOST_STORED = 4, 8  # bytes for each element, which fit in the warps' registers

# Any other operation is too long for two warps.
_SHORT_OPERATIONS = {
    *("const", "detach", "cast", "add", "sub", "mul", "abs", "maximum", "minimum", "where"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
    *("approximate_reciprocal", "sigmoid", "gelu", "gelu_backward"),
}


def _bytes(tensors: Sequence[Strided]) -> int:
    """For each element."""
    return sum(x.dtype.itemsize for x in full_size(tensors))


def _only_stores_sums(store: Store, dtype: torch.dtype) -> bool:
    return not store.program.nodes and not store.arguments and all(x.dtype == dtype for x in store.results)


def obstacle_to_epilogue_warps(problem: Problem, config: HopperConfig) -> str | None:
    store, dtype = problem.store, problem.a.dtype
    if config._replace(tail=None, realigned="") != WITH_EPILOGUE_WARPS:
        return "epilogue warps take only the plain tile of 128x256"
    if dtype.itemsize != 2 or problem.quantized or problem.groups or problem.segments:
        return "epilogue warps take only one dense product of a 16-bit type"
    if store.reduces or store.has_groups or store.has_blocks or store.program.is_bit_sensitive:
        return "epilogue warps take only elementwise epilogues"
    if not (_only_stores_sums(store, dtype) or (problem.fast_accum and dtype == torch.bfloat16)):
        return "epilogue warps get rounded sums, which takes bf16 and fast_accum"
    return None


def suits_epilogue_warps(device: Device, problem: Problem) -> bool:
    """Whether it is large and aligned, with an epilogue that is short."""
    store, config = problem.store, WITH_EPILOGUE_WARPS
    if obstacle_to_epilogue_warps(problem, config) or min(problem.mnk) < _SHORTEST_SIDE:
        return False
    return (
        config.tiles(problem) > (_FEWEST_WAVES - 1) * device.multiprocessors
        and min(map(row_alignment, (problem.a, *problem.bs))) >= _LEAST_ALIGNMENT
        and all(x.suits_tma for x in full_size(store.tensors))
        and store.shape[-1] % 8 == 0
        and _bytes(store.arguments) <= _MOST_LOADED
        and _bytes(store.results) <= _MOST_STORED
        and all(node.op in _SHORT_OPERATIONS for node in store.program.nodes)
    )
