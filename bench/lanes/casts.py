"""In a cast to fp8, is each element of either orientation stored by the thread that the model names?"""

from typing import Any

import numpy as np
import torch

from bench.lanes import probes
from bench.lanes.comparison import Figures, judge
from triton_tiles import lanes
from triton_tiles.epilogues.ir.composition import identity
from triton_tiles.epilogues.ir.fp8 import with_fp8_results
from triton_tiles.inspection.compiled_layouts import compiled_layouts
from triton_tiles.plans.copy import plan_copy
from triton_tiles.plans.job import Job
from triton_tiles.plans.product.plan import plan_gemm
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.plans.strided import Strided
from triton_tiles.runtime.compiler import Variant
from triton_tiles.runtime.device import Device, describe_device
from triton_tiles.runtime.plan import Plan

SHAPE, DEPTH, BLOCK = (256, 512), 64, 128
POINTWISE, HOPPER = CASES = ("pointwise", "after a product on Hopper")


def inputs(name: str, device: str) -> list[torch.Tensor]:
    """A matrix, or two factors. They hold small integers."""
    generator = torch.Generator().manual_seed(0)
    shapes = [SHAPE] if name == POINTWISE else [(SHAPE[0], DEPTH), (DEPTH, SHAPE[1])]
    return [torch.randint(-3, 4, shape, generator=generator).bfloat16().to(device) for shape in shapes]


def plan(name: str, tensors: list[torch.Tensor], device: Device) -> Plan:
    operands = tuple(Strided(slot, x.dtype, tuple(x.shape), x.stride()) for slot, x in enumerate(tensors))
    job = Job(device, operands, (), with_fp8_results(identity(torch.float32), 0, ("rows", "columns"), BLOCK))
    return plan_copy(job) if name == POINTWISE else plan_gemm(job, HopperConfig(128, 256))


def store_model(compiled: Any, axis: int) -> lanes.LaneMap:
    """The model that `explain` shows for the fp8 data that is contiguous along `axis`."""
    stores = [x.model for x in compiled_layouts(compiled) if x.role == "store" and x.dtype.startswith("f8")]
    (model,) = (model for model in stores if model and model.order[0] == axis)
    return model


def check_cast(name: str) -> Figures:
    tensors, device = inputs(name, "cuda"), describe_device(torch.device("cuda", 0))
    planned = plan(name, tensors, device)
    (launch,) = planned.launches
    results = [torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="cuda") for x in planned.results]
    # A thread's id takes two bytes, so the probe sees pairs of neighbouring elements.
    pairs = [results[0].view(torch.int16), results[1], results[2].mT.view(torch.int16), results[3].mT]
    threads, stored = probes.accessing_threads(launch, tensors + pairs)
    threads, stored = threads[len(tensors) :], stored[len(tensors) :]
    compiled = Variant.of(launch).compile(device.arch)
    value = (tensors[0].float() if name == POINTWISE else tensors[0].float() @ tensors[1].float()).cpu()
    parts = {
        "rows": judge(store_model(compiled, 1), np.repeat(threads[0], 2, 1)),
        "columns": judge(store_model(compiled, 0), np.repeat(threads[2], 2, 1).T),
        "values": {"passed": _restores(stored[0], stored[1], value) and _restores(stored[2], stored[3], value.mT)},
    }
    return {"passed": all(part["passed"] for part in parts.values()), **parts}


def _restores(pairs: torch.Tensor, scales: torch.Tensor, value: torch.Tensor) -> bool:
    """The probed kernel must still cast."""
    restored = pairs.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(BLOCK, 1)
    return bool(((restored.cpu() - value).abs() <= value.abs() / 16).all())
