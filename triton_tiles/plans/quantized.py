"""Plans products with quantised weights, plain and grouped, and dequantisation on its own."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..epilogues.composition import identity
from ..kernels.gemm.dequantizing import QuantizedMatrix, dequantize, dequantized_b_tiles
from ..language import View, formats
from ..runtime.compiler import triton_dtype
from ..runtime.plan import Int, Plan
from .builder import PlanBuilder
from .gemm import backends as plain
from .gemm.problem import Loader, Problem, make_problem
from .grouped import backends as grouped
from .job import Job
from .names import kernel_name
from .store import store_into, store_stage
from .strided import CACHE_LINE_BYTES, Strided, ceil_div, dense_strides, extent

FORMATS = {"fp8": formats.FP8.value, "int4": formats.INT4.value, "mxfp4": formats.MXFP4.value}
# From here on, each weight is used often enough to pay for a dequantised copy that the Hopper kernel can read.
ROWS_FOR_A_COPY = 128


class Storage(NamedTuple):
    """How a quantised tensor of so many `columns` lies in its data, its scales and perhaps its zero points."""

    format: int
    block_rows: int
    block_columns: int
    columns: int
    has_zero_points: int

    @property
    def tensors(self) -> int:
        return 2 + self.has_zero_points


class _Stored(NamedTuple):
    storage: Storage
    tensors: Sequence[Strided]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.tensors[0].shape[:-1], self.storage.columns

    @property
    def name(self) -> str:
        return next(name for name, number in FORMATS.items() if number == self.storage.format)

    def dequantized(self, dtype: torch.dtype, slot: int = -2) -> Strided:
        """The copy that a workspace in `slot` would hold. With no slot it stands in while the product is planned."""
        step = CACHE_LINE_BYTES // dtype.itemsize
        return Strided(
            slot, dtype, self.shape, dense_strides((*self.shape[:-1], ceil_div(self.shape[-1], step) * step))
        )

    def matrix(self, batch_axes: int, dtype: torch.dtype, runs_down: bool = False) -> QuantizedMatrix:
        """As a kernel takes it, whose coordinates have this many batch axes."""
        (data, *others), (rows, columns) = self.tensors, self.shape[-2:]
        strides = (*(stride * data.dtype.itemsize for stride in data.strides[:-1]), data.strides[-1])
        data = data._replace(
            dtype=torch.uint8, shape=(*data.shape[:-1], data.shape[-1] * data.dtype.itemsize), strides=strides
        )
        views = [
            x.broadcast_to((*[1] * (batch_axes + 2 - len(x.shape)), *x.shape)).view((-2, -1)) for x in (data, *others)
        ]
        block_rows = self.storage.block_rows
        return QuantizedMatrix(
            views[0],
            views[1],
            views[2] if self.storage.has_zero_points else View(0, ()),
            (Int(rows), Int(columns)),
            extent(data.shape[-1], [(data, -1)]),
            (Int(block_rows) if block_rows > 1 else 1, self.storage.block_columns),
            self.storage.format,
            triton_dtype(dtype),
            runs_down,
        )


def _launch_dequantize(builder: PlanBuilder, stored: _Stored, result: Strided, why: str) -> None:
    *batch, m, n = stored.shape
    tile = (64, 256) if builder.device.interpreted else (16, 256)
    with store_stage(
        builder, store_into([result], identity(result.dtype, result.dtype), stored.shape, ()), tile
    ) as stage:
        arguments = (stored.matrix(len(batch), result.dtype), tuple(map(Int, batch)), stage, tile)
        programs, name = (
            math.prod(batch) * ceil_div(m, tile[0]) * ceil_div(n, tile[1]),
            kernel_name("dequantize", tile, stored.name),
        )
        builder.launch(dequantize, programs, arguments, why, name=name, num_warps=4, **builder.overlap)


def plan_dequantize(job: Job) -> Plan:
    """The job's settings are a `Storage`, and its program only names the result's type."""
    builder, stored = PlanBuilder(job.device, job.slots), _Stored(Storage(*job.settings), job.operands)
    result = builder.result(stored.shape, job.program.inputs[0])
    if 0 not in stored.shape:
        _launch_dequantize(builder, stored, result, f"{stored.name}, times its scales")
    return builder.finish()


def plan_quantized(job: Job) -> Plan:
    """The operands are `a`, each weight's tensors, and for a grouped product its offsets and any biases.

    The settings say whether K runs down the weights' rows, and then give their `Storage`.
    """
    (runs_down, *fields), count = job.settings, len(job.program.inputs) - len(job.arguments)
    storage, (a, *rest) = Storage(*fields), job.operands
    weights = [_Stored(storage, rest[index * storage.tensors :][: storage.tensors]) for index in range(count)]
    stand_ins = [x.dequantized(a.dtype) if runs_down else x.dequantized(a.dtype).transposed() for x in weights]
    dense = job._replace(operands=(a, *stand_ins, *rest[count * storage.tensors :]), settings=())
    builder = PlanBuilder(job.device, job.slots)
    if len(dense.operands) == 1 + count:
        if problem := make_problem(builder, dense):
            plain.launch_gemm(builder, _reading(builder, problem, weights, problem.mnk[0], runs_down))
    elif groups := grouped.job_problem(builder, dense):
        product = _reading(builder, groups.product, weights, groups.mean_mnk[0], runs_down)
        grouped.launch_grouped(builder, groups._replace(product=product))
    return builder.finish()


def _reading(builder: PlanBuilder, problem: Problem, weights: Sequence[_Stored], rows: int, runs_down: int) -> Problem:
    """The problem with the weights in place of its stand-ins: through a loader, or in dequantised copies."""
    dtype = problem.a.dtype
    if builder.device.arch == "sm_90" and dtype.itemsize == 2 and rows >= ROWS_FOR_A_COPY and problem.mnk[2]:
        slots = _dequantized_copies(builder, weights, dtype)
        return problem._replace(bs=tuple(b._replace(slot=slot) for b, slot in zip(problem.bs, slots, strict=True)))

    def matrices(batch_axes: int) -> tuple[QuantizedMatrix, ...]:
        return tuple(weight.matrix(batch_axes, dtype, bool(runs_down)) for weight in weights)

    return problem._replace(b_loader=Loader(dequantized_b_tiles, matrices, weights[0].name))


def _dequantized_copies(builder: PlanBuilder, weights: Sequence[_Stored], dtype: torch.dtype) -> Iterator[int]:
    for weight in weights:
        strides = weight.dequantized(dtype).strides
        copy = builder.workspace(weight.shape, dtype, strides)
        _launch_dequantize(builder, weight, copy, "a dequantised copy, since each weight meets many rows")
        yield copy.slot
