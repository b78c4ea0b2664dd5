"""Launches of the portable GEMM kernel: its parts, its operands and its grid."""

import math
from typing import Any

import torch

from ....epilogues.ir.primitives import FP8_TYPES
from ....kernels.gemm import mma
from ....kernels.gemm.concatenation import Segment
from ....kernels.gemm.dequantizing import dequantized_b_tiles
from ....kernels.gemm.gathering import gathered_a_tiles, gathered_b_tiles
from ....kernels.gemm.grouped_scheduler import make_grouped_scheduler
from ....kernels.gemm.loaders import masked_a_tiles, masked_b_tiles
from ....kernels.gemm.parts import Parts
from ....kernels.gemm.portable import portable_gemm
from ....kernels.gemm.schedulers import make_data_parallel_scheduler
from ....runtime.compiler import triton_dtype
from ....runtime.device import Device
from ....runtime.plan import Int
from ...builder import PlanBuilder
from ...names import kernel_name
from ...store import store_stage
from ...strided import VECTOR_BYTES, Strided, ceil_div, extent
from ..problem import Problem, Scheduling, is_interleaved, second_kernel, split_k
from ..quantized import quantized_matrix
from ..ragged import gathered, launch_table, most_tiles, with_biases
from ..spec import Operand
from .config import PortableConfig, sums_in_fp64


def launch_portable(builder: PlanBuilder, problem: Problem, config: PortableConfig, why: str) -> None:
    (m, n, k), tile, stored = problem.mnk, config.tile, problem.stored
    make_scheduler, partition, programs, splits = _plan_scheduler(builder, problem, config)
    (a_tiles, a), (b_tiles, bs) = _loaders(problem, splits)
    near_a, near_bs = _within_group(problem.a, stored.a), [_within_group(b, stored.bs[0]) for b in problem.bs]
    why_later = None if splits > 1 or problem.store.is_one_block(tile) else "a tile is not one of its blocks"
    with (
        split_k(builder, problem, splits) as store,
        second_kernel(builder, store, problem.ragged_axis, why_later) as store,
    ):
        store = with_biases(store, problem, partition)
        with store_stage(builder, store, tile[:2]) as stage:
            arguments = (
                a,
                bs,
                tuple(_segment(start, each, splits) for start, each in problem.segments),
                tuple(map(Int, store.shape[:-2])),
                extent(m, [(near_a, -2)]),
                extent(n, [(b, -1) for b in near_bs]),
                extent(k, [(near_a, -1), *((b, -2) for b in near_bs)]),
                partition,
                stage,
                tile,
                triton_dtype(torch.float64 if sums_in_fp64(builder.device, problem) else problem.accumulator),
                "tf32" if problem.tf32 else "ieee",
                *(x.packed_layout if is_interleaved(x) else None for x in (stored.a, stored.bs[0])),
                Parts(make_scheduler, a_tiles, b_tiles, _choose_mma(builder.device, problem)),
            )
            options = {"num_warps": config.warps, "num_stages": config.stages, **store.options}
            traits = "splitk" * (splits > 1), *problem.traits, "tf32" * problem.tf32
            name = kernel_name("portable_gemm", tile, *traits, program=store.program)
            builder.launch(portable_gemm, programs, arguments, f"portable kernel: {why}", name=name, **options)


def _plan_scheduler(builder: PlanBuilder, problem: Problem, config: PortableConfig) -> Scheduling:
    (m, n, k), tile = problem.mnk, config.tile
    if problem.groups:
        return Scheduling(make_grouped_scheduler, launch_table(builder, problem, tile), most_tiles(problem, tile))
    k_per_split = ceil_div(k, config.splits * tile[2]) * tile[2]
    splits = ceil_div(k, k_per_split) if k else 1
    partition = Int(k_per_split, VECTOR_BYTES, wide=k + k_per_split >= 2**31) if splits > 1 else None
    programs = splits * math.prod(problem.batch) * ceil_div(m, tile[0]) * ceil_div(n, tile[1])
    return Scheduling(make_data_parallel_scheduler, partition, programs, splits)


def _loaders(problem: Problem, splits: int) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """For each side, its loader and what that reads."""
    a, *bs = ((x.inserted(0, splits) if splits > 1 else x).view(spanning=(-2, -1)) for x in (problem.a, *problem.bs))
    left = (gathered_a_tiles, gathered(problem)) if problem.gathered_side == "a" else (masked_a_tiles, a)
    if problem.gathered_side == "b":
        return left, (gathered_b_tiles, (gathered(problem),))
    if problem.quantized:
        axes = len(problem.batch) + (splits > 1)
        weights = tuple(quantized_matrix(b, axes, problem.a.dtype, not b.is_transposed) for b in problem.stored.bs)
        return left, (dequantized_b_tiles, weights)
    return left, (masked_b_tiles, tuple(bs))


def _segment(start: int, problem: Problem, splits: int) -> Segment:
    _, (_, bs) = _loaders(problem, splits)
    return Segment(Int(0, VECTOR_BYTES), Int(start, VECTOR_BYTES), (bs, Int(problem.mnk[1], VECTOR_BYTES)))


def _choose_mma(device: Device, problem: Problem) -> Any:
    dtype = problem.a.dtype
    if problem.tf32:
        return mma.tf32_mma
    if dtype in FP8_TYPES or (dtype == torch.float32 and sums_in_fp64(device, problem)):
        return mma.widened_mma
    if dtype == torch.int8 and not device.has_tensor_cores:
        return mma.emulated_int8_mma
    return mma.plain_mma


def _within_group(matrix: Strided, stored: Operand) -> Strided:
    """Along an interleaved axis neighbours are adjacent, whatever the stride between groups."""
    if not is_interleaved(stored):
        return matrix
    strides = list(matrix.strides)
    strides[stored.packed_layout.strided_axis - 2] = 1
    return matrix._replace(strides=tuple(strides))
