"""Times each product's likeliest configurations beside torch's own kernels, on the GPU."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bench.accuracy import WrongResultError, relative_error
from bench.cost_model.configs import worth_timing
from bench.cost_model.products import Product
from bench.cost_model.timings import Timing
from bench.timing import Inputs, compete, graph_timers, rotation
from triton_tiles.plans.product.plan import plan_gemm
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.runtime.execution import Executable
from triton_tiles.runtime.precompile import compiling_together

_SAMPLE_US = 8_000  # short, but the card is never idle between samples
_ROUNDS = 2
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
        sets = rotation(partial(_with_operands, product, inputs), cache_bytes, _bytes_read(product, inputs))
        calls: dict[Any, Callable[..., Any]] = {
            config: partial(_ours, run, len(inputs)) for config, run in executables.items() if config not in failed
        }
        calls["peer"] = partial(_peer, race.peers.get("torch", race.reference), len(inputs))
        times: dict[Any, float] = compete(graph_timers(calls, sets, _SAMPLE_US), ["peer"], _ROUNDS)[0]
        yield Timing(product, times.pop("peer"), times, failed)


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
    errors = [relative_error(x.reshape(truth.shape), truth) for x, truth in zip(results, truths, strict=True)]
    for result in results:
        result.fill_(torch.nan)  # a later configuration may be given this memory, and must write all of it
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
