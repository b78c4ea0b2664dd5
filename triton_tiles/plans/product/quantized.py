"""Quantised operands: as the kernels' loaders and MMA parts take them, and their dequantised copies."""

import math

import torch

from ...epilogues.ir.composition import identity
from ...kernels.gemm.block_scales import BlockScales
from ...kernels.gemm.dequantizing import QuantizedMatrix, dequantize
from ...language import View
from ...runtime.compiler import triton_dtype
from ...runtime.plan import Int, Plan
from ..builder import PlanBuilder
from ..job import Job
from ..names import kernel_name
from ..store import store_into, store_stage
from ..strided import CACHE_LINE_BYTES, Strided, ceil_div, extent, view_strides
from .problem import padded_strides, with_readable_data
from .spec import Operand, Storage

_LEAST_COPY, _MOST_STAGED = 4, 32  # bytes: of `cp.async`, and of a row's scales in a stage


def batched_tensors(operand: Operand, batch_axes: int) -> list[Strided]:
    """For coordinates with this many batch axes, and with the data as bytes."""
    data, size = operand.data, operand.data.dtype.itemsize
    strides = (*(stride * size for stride in data.strides[:-1]), data.strides[-1] if size == 1 else 1)
    data = data._replace(dtype=torch.uint8, shape=(*data.shape[:-1], data.shape[-1] * size), strides=strides)
    return [x.broadcast_to((*[1] * (batch_axes + 2 - len(x.shape)), *x.shape)) for x in (data, *operand.scales)]


def with_axes_of(operand: Operand, matrix: Strided) -> Operand | None:
    """An operand whose leading axes are merged as in `matrix`. None if its scales cannot be viewed so."""
    assert operand.storage is not None
    (scales,) = operand.scales
    if len(scales.shape) == 2:
        return operand._replace(data=matrix)
    shape = (*matrix.shape[:-1], scales.shape[-1])
    if operand.storage.block_rows > 1 or math.prod(shape) != math.prod(scales.shape):
        return None
    strides = view_strides(scales.shape, scales.strides, shape)
    return operand._replace(data=matrix, scales=[scales._replace(shape=shape, strides=strides)]) if strides else None


def block_scales(operand: Operand, batch_axes: int) -> BlockScales:
    """As the Hopper kernel's MMA parts take them."""
    assert operand.storage is not None
    _, scales, *zero_points = batched_tensors(operand, batch_axes)
    block_rows, (rows, columns) = operand.storage.block_rows, scales.shape[-2:]
    return BlockScales(
        scales.view((-2, -1)),
        zero_points[0].view((-2, -1)) if zero_points else View(0, ()),
        (Int(rows), extent(columns, [(scales, -1)])),
        (Int(block_rows) if block_rows > 1 else 1, operand.storage.block_columns),
        operand.storage.format,
    )


def staged_scale_bytes(weight: Operand, depth: int) -> int:
    """What a row's scales take of a stage that is `depth` deep. None are staged unless they are a few whole words."""
    assert weight.storage is not None
    scales, (count, rest) = weight.scales[0], divmod(depth, weight.storage.block_columns)
    size, (*strides, step) = scales.dtype.itemsize, scales.strides
    in_bytes = (scales.alignment, *(size * x for x in (count, scales.shape[-1], *strides)))
    are_words = step == 1 and not rest and math.gcd(*in_bytes) % _LEAST_COPY == 0
    return count * size if are_words and count * size <= _MOST_STAGED else 0


def quantized_matrix(operand: Operand, batch_axes: int, dtype: torch.dtype, k_runs_down: bool) -> QuantizedMatrix:
    """As the portable kernel's loader takes it."""
    data = batched_tensors(operand, batch_axes)[0]
    scales, zero_points, _, block, format, _ = block_scales(operand, batch_axes)
    rows, columns = operand._replace(is_transposed=False).shape[-2:]
    sizes = (Int(rows), Int(columns)), extent(data.shape[-1], [(data, -1)])
    return QuantizedMatrix(
        data.view((-2, -1)), scales, zero_points, *sizes, block, format, triton_dtype(dtype), k_runs_down
    )


def dequantized_copy(builder: PlanBuilder, operand: Operand, dtype: torch.dtype) -> Operand:
    """Launch a copy of an operand, if it is quantised."""
    if not operand.storage:
        return operand
    shape = operand._replace(is_transposed=False).shape
    copy = builder.workspace(shape, dtype, padded_strides(shape, dtype, CACHE_LINE_BYTES))
    _launch_dequantize(builder, operand, copy, "a dequantised copy of an operand in {}")
    return Operand(copy.transposed() if operand.is_transposed else copy)


def plan_dequantize(job: Job) -> Plan:
    """The job's settings are a `Storage`, and its program only names the result's type."""
    builder, operand = PlanBuilder(job.device, job.slots), Operand(job.operands[0], Storage(*job.settings))
    result = builder.result(operand.shape, job.program.inputs[0])
    operand = with_readable_data(builder, operand._replace(scales=job.operands[1:]))
    _launch_dequantize(builder, operand, result, "{}, times its scales")
    return builder.finish()


def _launch_dequantize(builder: PlanBuilder, operand: Operand, result: Strided, why: str) -> None:
    """`why` has a place for the format's name."""
    assert operand.storage is not None
    if 0 in result.shape:
        return
    (*batch, m, n), format = result.shape, operand.storage.name
    tile = (64, 256) if builder.device.interpreted else (16, 256)
    store = store_into([result], identity(result.dtype, result.dtype), result.shape, ())
    with store_stage(builder, store, tile) as stage:
        matrix = quantized_matrix(operand, len(batch), result.dtype, k_runs_down=False)
        arguments = (matrix, tuple(map(Int, batch)), stage, tile)
        programs = math.prod(batch) * ceil_div(m, tile[0]) * ceil_div(n, tile[1])
        name = kernel_name("dequantize", tile, format)
        builder.launch(dequantize, programs, arguments, why.format(format), name=name, num_warps=4, **builder.overlap)
