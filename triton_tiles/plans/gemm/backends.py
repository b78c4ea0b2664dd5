"""Picks a kernel for a matrix product."""

from collections.abc import Sequence

import torch

from ...epilogues.primitives import FP8_TYPES
from ...runtime.device import Device
from ...runtime.plan import Plan
from ..builder import PlanBuilder
from ..copy import launch_copy
from ..job import Job
from ..store import make_store, plan_empty
from ..strided import CACHE_LINE_BYTES, Strided
from .cost_model import choose_hopper, ranked_hopper_configs
from .portable import PortableConfig, choose_portable, launch_portable, portable_configs
from .problem import Product, make_product, padded
from .sm90 import MOST_BATCH_AXES, HopperConfig, launch_hopper

FAST_ACCUMULATION = (1,)  # the op's settings, when fp8 sums may stay in the tensor cores' short accumulator

# Copying an operand to an aligned pitch pays when there is this much work, and each copied element is reused.
_REPITCH_MULTIPLIES, _REPITCH_REUSE = 2**27, 64


def _product(builder: PlanBuilder, job: Job) -> Product | None:
    """None if the result is empty, and then the plan is complete."""
    a, *bs = job.operands
    shape = (*_broadcast(a.shape[:-2], bs[0].shape[:-2]), a.shape[-2], bs[0].shape[-1])
    store = make_store(builder, job.program, shape, job.arguments, job.out)
    if 0 in shape:
        plan_empty(builder, store)
        return None
    promotes = a.dtype in FP8_TYPES and job.settings != FAST_ACCUMULATION
    return make_product(a, bs, store)._replace(promotes=promotes, in_place=bool(job.out and store.arguments))


def plan_gemm(job: Job, config: HopperConfig | PortableConfig | None = None) -> Plan:
    """The operands are `a` and one or two `b`. A `config` overrides the rules."""
    device, builder = job.device, PlanBuilder(job.device, job.slots)
    if not (product := _product(builder, job)):
        return builder.finish()
    asked = isinstance(config, PortableConfig)
    if obstacle := "it was asked for" if asked else _obstacle_to_hopper(device, product, job.tf32):
        chosen = config if isinstance(config, PortableConfig) else choose_portable(device, product, job.tf32)
        launch_portable(builder, product, chosen, job.tf32, f"portable kernel: {obstacle}")
    else:
        product = _repitched(builder, product)
        tiling = config if isinstance(config, HopperConfig) else choose_hopper(device, product)
        product = _repitched(builder, product, tiling.realigned)
        launch_hopper(builder, product, tiling, f"Hopper kernel, {tiling.name}: TMA can read every operand")
    return builder.finish()


def gemm_candidates(job: Job) -> dict[str, HopperConfig | PortableConfig]:
    builder = PlanBuilder(job.device, job.slots)
    if not (product := _product(builder, job)) or not product.multiplies:
        return {}
    if _obstacle_to_hopper(job.device, product, job.tf32):
        return {config.name: config for config in portable_configs(job.device, product, job.tf32)}
    return {config.name: config for config in ranked_hopper_configs(job.device, _repitched(builder, product))}


def _broadcast(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    rank = max(len(first), len(second))
    first, second = ((1,) * (rank - len(shape)) + tuple(shape) for shape in (first, second))
    return tuple(other if size == 1 else size for size, other in zip(first, second, strict=True))


def _is_readable(operands: Sequence[Strided]) -> bool:
    """Whether TMA can read these (*batch, M or N, K) alike. wgmma wants K contiguous, except in 16-bit types."""
    transposable = operands[0].dtype.itemsize == 2
    return all(x.suits_tma for x in operands) or (transposable and all(x.transposed().suits_tma for x in operands))


def _obstacle_to_hopper(device: Device, product: Product, tf32: bool) -> str | None:
    m, n, k = product.mnk
    if device.arch != "sm_90":
        return f"the target is {device.arch}"
    if product.a.dtype == torch.float64 or (product.a.dtype == torch.float32 and not tf32):
        return f"wgmma does not multiply {product.a.dtype} at full precision"
    if k == 0 or max(m, n, k) >= 2**31 - 1024 or len(product.batch) > MOST_BATCH_AXES:
        return "the shape is outside TMA's range"
    for operands, reuse in (([product.a], n), ([b.transposed() for b in product.bs], m)):
        if _is_readable(operands):
            continue
        if product.a.dtype == torch.float32 and all(x.transposed().suits_tma for x in operands):
            return "wgmma reads TF32 only along K"
        if product.multiplies < _REPITCH_MULTIPLIES or reuse < _REPITCH_REUSE:
            return "TMA cannot read an operand as it lies, and copying it would cost more than it saves"
    return None


def _repitched(builder: PlanBuilder, product: Product, also: str = "") -> Product:
    """Copy the operands that TMA cannot read, and those named in `also`."""

    def copy(operand: Strided, transpose: bool) -> Strided:
        source = operand.transposed() if transpose else operand
        source = source.without_repeats(2)
        target = padded(builder, source.shape, source.dtype, CACHE_LINE_BYTES)
        launch_copy(builder, source, target, "copy to a pitch that suits TMA")
        return (target.transposed() if transpose else target).broadcast_to(operand.shape)

    def readable(name: str, operands: Sequence[Strided]) -> tuple[Strided, ...]:
        if _is_readable(operands) and name not in also:
            return tuple(operands)
        row_stride, column_stride = operands[0].strides[-2:]
        keeps_order = operands[0].dtype.itemsize == 2 and 0 < row_stride < column_stride
        return tuple(copy(operand, transpose=keeps_order) for operand in operands)

    bs = readable("b", [b.transposed() for b in product.bs])
    return product._replace(a=readable("a", [product.a])[0], bs=tuple(b.transposed() for b in bs))
