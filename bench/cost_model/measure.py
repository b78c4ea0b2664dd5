"""Times each product's likeliest configurations beside torch's own kernels, on the GPU."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bench.accuracy import WrongResultError, relative_error
from bench.cost_model.configs import worth_timing
from bench.cost_model.products import Product
from bench.cost_model.timings import Timing
from bench.timing import Inputs, rotation
from triton_tiles.plans.product.cost_model import estimate
from triton_tiles.plans.product.plan import plan_gemm
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.runtime.execution import Executable
from triton_tiles.runtime.precompile import compiling_together

_SAMPLE_US = 300  # so short that all of a round's samples have nearly the same clock
_ROUNDS = 5
_MOST_ERROR = 2**-7  # of the largest value: two roundings to bf16

Executables = dict[HopperConfig, Executable]


def compiled(products: Sequence[Product], count: int) -> list[Executables]:
    """For each product, so many of its configurations."""
    card = torch.device("cuda", torch.cuda.current_device())
    with compiling_together():
        runs = [{x: Executable(plan_gemm(each.job, x), card) for x in worth_timing(each, count)} for each in products]
        for run in (run for each in runs for run in each.values()):
            run([None] * run.plan.inputs)  # which only asks for its kernels
    return runs


def measure(products: Sequence[Product], runs: Sequence[Executables]) -> Iterator[Timing]:
    """A configuration that fails, or gives a wrong result, is not timed but listed."""
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    for product, executables in zip(products, runs, strict=True):
        race, inputs = product.race, product.race.inputs("cuda")
        failed = failures(product, executables, inputs)
        runs_right = {config: run for config, run in executables.items() if config not in failed}
        sets = rotation(partial(_with_operands, product, inputs), cache_bytes, _bytes_read(product, inputs))
        sets *= math.ceil(_SAMPLE_US / len(sets) / estimate(product.device, product.problem, next(iter(executables))))
        calls = [partial(_ours, run, len(inputs)) for run in runs_right.values()]
        calls.append(partial(_peer, race.peers.get("torch", race.reference), len(inputs)))
        *ours, peer = _in_turn(_graphs(calls, sets)) / len(sets)
        yield Timing(product, peer, dict(zip(runs_right, ours, strict=True)), failed)


def _graphs(calls: Sequence[Callable[..., object]], sets: Sequence[Inputs]) -> list[torch.cuda.CUDAGraph]:
    """Each makes one of the calls on every set. They never run at once, and so can share their memory."""
    graphs, pool = [torch.cuda.CUDAGraph() for _ in calls], torch.cuda.graph_pool_handle()
    for graph, call in zip(graphs, calls, strict=True):
        call(*sets[0])  # cuBLAS sets itself up in its first call
        with torch.cuda.graph(graph, pool):
            for inputs in sets:
                call(*inputs)
    return graphs


def _in_turn(graphs: Sequence[torch.cuda.CUDAGraph]) -> np.ndarray:
    """Each graph's microseconds. They run back to back in shuffled rounds, of which the first only warms up."""
    orders = np.array([random.sample(range(len(graphs)), len(graphs)) for _ in range(1 + _ROUNDS)])
    events = [torch.cuda.Event(enable_timing=True) for _ in range(1 + orders.size)]
    events[0].record()
    for index, event in zip(orders.flat, events[1:], strict=True):
        graphs[index].replay()
        event.record()
    events[-1].synchronize()
    in_order = np.reshape([1e3 * start.elapsed_time(end) for start, end in pairwise(events)], orders.shape)
    return without_drift(np.take_along_axis(in_order, orders.argsort(1), 1)[1:])


def without_drift(times: np.ndarray) -> np.ndarray:
    """Each column's median, once every row is scaled to the same clock. A row is a round."""
    slowness = np.median(times / np.median(times, 0), 1, keepdims=True)
    return np.median(times / slowness, 0) * np.median(slowness)


def failures(product: Product, executables: Executables, inputs: Inputs) -> dict[HopperConfig, str]:
    """What went wrong with each configuration that does not give torch's results in fp32."""
    truths = tree_leaves(product.race.reference(*(x.float() if x.dtype == torch.bfloat16 else x for x in inputs)))
    operands, found = product.call(inputs).tensors, {}
    for config, run in executables.items():
        try:
            _check(run(operands), truths)
        except Exception as error:  # one kernel that does not compile should not cost the whole run
            found[config] = f"{type(error).__name__}: {error}"
    return found


def _check(results: Sequence[Tensor], truths: Sequence[Tensor]) -> None:
    errors = [relative_error(x.reshape(y.shape), y.float()) for x, y in zip(results, truths, strict=True)]
    for result in results:
        # A later configuration may be given this memory, and must write all of it.
        result.fill_(torch.nan if result.is_floating_point() else -1)
    if not all(error <= _MOST_ERROR for error in errors):
        raise WrongResultError(f"the results are off by {', '.join(f'{error:.3g}' for error in errors)}")


def _bytes_read(product: Product, inputs: Inputs) -> int:
    return sum(x.nbytes for x in product.call(inputs).tensors)


def _with_operands(product: Product, inputs: Inputs) -> Inputs:
    """A copy of the inputs, followed by the op's operands, which are views of it."""
    copies = tuple(x.clone() for x in inputs)
    return *copies, *product.call(copies).tensors


def _ours(run: Executable, inputs: int, *tensors: Tensor) -> object:
    return run(tensors[inputs:])


def _peer(function: Callable[..., object], inputs: int, *tensors: Tensor) -> object:
    return function(*tensors[:inputs])
