"""Where the Hopper kernel can leave its epilogue to warps of their own, and where those keep up."""

from collections.abc import Sequence

import torch

from ....epilogues.ir.program import Output, Program
from ....runtime.device import Device
from ...store import Store
from ...strided import Strided, ceil_div
from ..cost_model import estimate
from ..problem import Problem
from .basic_menu import LARGE
from .config import HopperConfig
from .workload import full_size, row_alignment

WITH_EPILOGUE_WARPS = LARGE._replace(epilogue_warps=True)

_FEWEST_WAVES = 3  # since nothing overlaps a program's last epilogue
_SHORTEST_SIDE, _LEAST_ALIGNMENT = 1024, 64  # so that three stages cover the fetches' latency
_MOST_LOADED, _MOST_STORED = 4, 8  # bytes for each element, which fit in the warps' registers

# Microseconds for one tile of 128x256, on an H200 under sustained load.
_HIDDEN_STORE = 1.0  # which the consumer no longer waits for
_START, _INSTRUCTION = 1.0, 0.85  # the second for one instruction on each element
_LOADING_TENSORS, _LOADING_VECTORS = 22.0, 3.0  # latency, once for each chunk
# The others' estimates are fitted to short bursts. With so much to load, they lose this under sustained load.
_HEAVY_LOAD, _LOST_BY_OTHERS = 4, 0.07

# Any other operation is too long for two warps.
_INSTRUCTIONS = {
    **dict.fromkeys(("const", "detach"), 0),
    **dict.fromkeys(("cast", "add", "sub", "mul", "abs", "maximum", "minimum", "where", "approximate_reciprocal"), 1),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), 1),
    "sigmoid": 4,
    "gelu": 10,
    "gelu_backward": 10,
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
        and all(node.op in _INSTRUCTIONS for node in store.program.nodes)
    )


def estimate_with_epilogue_warps(device: Device, problem: Problem) -> float:
    """Microseconds: those of the bare product, and of as much of its epilogue as the main loops do not hide."""
    store, count = problem.store, len(problem.bs)
    sums = Program(store.program.inputs[:count], (), tuple(Output(index, problem.a.dtype) for index in range(count)))
    results = (store.results[0]._replace(dtype=problem.a.dtype),) * count
    bare = estimate(device, problem._replace(store=Store(sums, (), results)), LARGE)

    tensors, waves = full_size(store.tensors), ceil_div(LARGE.tiles(problem), device.multiprocessors)
    instructions = sum(_INSTRUCTIONS[node.op] for node in store.program.nodes) + len(tensors)
    loading = _LOADING_TENSORS if full_size(store.arguments) else _LOADING_VECTORS * bool(store.arguments)
    epilogue, main_loop = _START + _INSTRUCTION * instructions / count + loading, bare / waves - _HIDDEN_STORE
    time = main_loop + (waves - 1) * max(main_loop, epilogue) + epilogue
    return time * (1 - _LOST_BY_OTHERS * (_bytes(store.arguments) >= _HEAVY_LOAD))
