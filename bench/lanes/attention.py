"""In attention's kernels, is each key or query loaded, and each result stored, by the thread that the model names?"""

from typing import NamedTuple

import torch

from bench.lanes import probes
from bench.lanes.comparison import Figures, judge
from bench.lanes.owners import model_for
from triton_tiles.epilogues.ir.composition import identity
from triton_tiles.inspection.tile_copy import run
from triton_tiles.plans.attention.passes import plan_backward, plan_forward
from triton_tiles.plans.attention.problem import Attention
from triton_tiles.plans.job import Job
from triton_tiles.plans.strided import Strided
from triton_tiles.runtime.compiler import Variant
from triton_tiles.runtime.device import Device, describe_device
from triton_tiles.runtime.plan import Launch

QUERIES, KEYS, SIZE = 200, 171, 128
_OPERANDS = ("query", "key", "value", "output", "statistics", "ranges", "output_gradient")


class Case(NamedTuple):
    """The slots of the operand that the kernel walks along, and of its result."""

    walked: int
    result: int


CASES = {"attend": Case(1, 3), "query_gradients": Case(1, 7), "key_gradients": Case(0, 8)}


def launches(device: Device, on: str) -> dict[str, tuple[Launch, list[torch.Tensor]]]:
    """Of both passes on one head, in their order, each with its buffers."""
    generator, attention = torch.Generator().manual_seed(0), Attention(identity(torch.float32, torch.float32))
    drawn = [torch.randn(1, 1, length, SIZE, generator=generator) / 4 for length in (QUERIES, KEYS, KEYS, QUERIES)]
    *tensors, gradient = (x.to(on, torch.bfloat16) for x in drawn)
    found: dict[str, tuple[Launch, list[torch.Tensor]]] = {}
    for planner, setting in ((plan_forward, True), (plan_backward, ())):
        operands = tuple(Strided(slot, x.dtype, tuple(x.shape), x.stride()) for slot, x in enumerate(tensors))
        plan = planner(Job(device, operands, (), attention.program, (attention, _OPERANDS[: len(tensors)], setting)))
        made = [
            torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=on) for x in plan.results + plan.workspaces
        ]
        found |= {launch.kernel.__name__: (launch, tensors + made) for launch in plan.launches}
        tensors = [*tensors, *made[1:], gradient]
    return found


def tile_shapes(name: str, launch: Launch) -> tuple[tuple[int, int], ...]:
    """Of the operand that it walks along, and of its result."""
    rows, columns = launch.arguments[launch.kernel.arg_names.index("tile")]
    return ((rows, SIZE), (columns, SIZE)) if name == "key_gradients" else ((columns, SIZE), (rows, SIZE))


def check_attention(name: str) -> Figures:
    device, case = describe_device(torch.device("cuda", 0)), CASES[name]
    planned = launches(device, "cuda")
    for each in planned.values():
        run(*each)
    launch, buffers = planned[name]
    expected = buffers[case.result].clone()
    buffers[case.result].zero_()
    threads, stored = probes.accessing_threads(launch, buffers)
    compiled, (walked, own) = Variant.of(launch).compile(device.arch), tile_shapes(name, launch)
    parts = {
        "load": judge(model_for(compiled, "load", walked), threads[case.walked][0, 0]),
        "store": judge(model_for(compiled, "store", own), threads[case.result][0, 0]),
        "values": {"passed": torch.equal(stored[case.result], expected)},
    }
    return {"passed": all(part["passed"] for part in parts.values()), **parts}
