"""Plans for casts to fp8: in the kernel that computes a matrix, and in front of a product that is given plain ones."""

from collections.abc import Sequence

import torch

from ...epilogues.ir.composition import identity
from ...epilogues.ir.fp8 import with_fp8_results
from ...runtime.plan import Plan
from ..builder import PlanBuilder
from ..column_groups.kernel import launch_groups
from ..copy import launch_copy
from ..job import Job
from ..routing import launch_align_groups, launch_rows_into
from ..store import allocate_results, plan_empty, store_into
from ..strided import CACHE_LINE_BYTES, Strided, ceil_div
from .plan import launch_product, product_store
from .problem import padded
from .spec import FORMATS, GemmSpec, K, Operand, Storage, Term

BLOCK = 128  # elements along K that share a scale


def fp8_storage(block_rows: int, depth: int) -> Storage:
    return Storage(FORMATS["fp8"], block_rows, BLOCK, depth, 0)


def orientation(block_rows: int, is_transposed: bool) -> str:
    """The one of `with_fp8_results` that writes such an operand, from itself or from its transpose."""
    if block_rows == 1:
        return "columns" if is_transposed else "rows"
    return "transposed_blocks" if is_transposed else "blocks"


def plan_product_into(job: Job) -> Plan:
    """A product whose results all exist, as parts of joined matrices do. They are the last arguments."""
    builder, count = PlanBuilder(job.device, job.slots), len(job.program.outputs)
    spec = GemmSpec.decode(job.operands, job.settings)
    arguments, results = job.arguments[:-count], job.arguments[-count:]
    launch_product(builder, job, spec, product_store(spec, results, job.program, arguments))
    return builder.finish()


def plan_pointwise_into(job: Job) -> Plan:
    """The same for the store stage on its own."""
    builder, count = PlanBuilder(job.device, job.slots), len(job.program.outputs)
    arguments, results = job.operands + job.arguments[:-count], job.arguments[-count:]
    shape = job.program.in_columns(job.operands[0].shape)
    launch_groups(builder, store_into(results, job.program, shape, arguments), "a cast to fp8")
    return builder.finish()


def plan_gather_into(job: Job) -> Plan:
    """The same for the rows of the first operand that the second lists. A negative index gives zeros."""
    builder, (source, rows) = PlanBuilder(job.device, job.slots), job.operands
    store = store_into(job.arguments, job.program, (*rows.shape, source.shape[1]), ())
    launch_rows_into(builder, source, rows.inserted(1, 1), store, "gathered rows, cast to fp8")
    return builder.finish()


def plan_fp8_product(job: Job, block_rows: int) -> Plan:
    """Cast the operands of one term, and multiply them. A block of `b` spans `block_rows` of its columns."""
    builder, spec = PlanBuilder(job.device, job.slots), GemmSpec.decode(job.operands, job.settings)
    results = allocate_results(builder, job.program, spec.shape, job.out)
    store = product_store(spec, results, job.program, job.arguments)
    if 0 in store.shape:
        plan_empty(builder, store)
        return builder.finish()
    ((a, bs),) = spec.terms
    if a.shape[-1] and spec.ragged_axis == K:
        spec = _cast_in_whole_blocks(builder, spec)
    elif a.shape[-1]:
        term = Term(_cast(builder, a.data, 1), tuple(_as_right(builder, b, block_rows) for b in bs))
        spec = spec._replace(terms=(term,))
    launch_product(builder, job, spec, store)
    return builder.finish()


def _cast_in_whole_blocks(builder: PlanBuilder, spec: GemmSpec) -> GemmSpec:
    """With zeros after each group's part of K, so that no block lies across two groups."""
    assert spec.groups is not None
    ((a, bs),) = spec.terms
    offsets, rows = launch_align_groups(builder, spec.groups.offsets, a.shape[-1], BLOCK)

    def transposed_cast(x: Strided) -> Operand:
        operand = _workspace(builder, (x.shape[1], *rows.shape), 1)
        program = with_fp8_results(identity(torch.float32, x.dtype), 0, ("columns",), BLOCK)
        store = store_into([y.transposed() for y in operand.tensors], program, operand.mT.shape, ())
        launch_rows_into(builder, x, rows.inserted(1, 1), store, "each group's rows in whole blocks, cast to fp8")
        return operand

    term = Term(transposed_cast(a.data.transposed()), tuple(transposed_cast(b.data).mT for b in bs))
    return spec._replace(terms=(term,), groups=spec.groups._replace(offsets=offsets, multiple_of=BLOCK))


def _as_right(builder: PlanBuilder, b: Operand, block_rows: int) -> Operand:
    """With K contiguous. One that is stored in square blocks is at most moved, and not rounded again."""
    if not b.storage:
        return _cast(builder, b.data.transposed(), block_rows).mT
    if b.is_transposed:
        return b
    source = b.data._replace(dtype=torch.uint8).transposed()
    data = padded(builder, source.shape, torch.uint8, CACHE_LINE_BYTES)
    launch_copy(builder, source, data, "the fp8 weight, transposed")
    return Operand(data, b.storage._replace(columns=source.shape[-1]), (b.scales[0].transposed(),)).mT


def _cast(builder: PlanBuilder, x: Strided, block_rows: int) -> Operand:
    """Launch a cast in blocks along the last axis."""
    operand = _workspace(builder, x.shape, block_rows)
    results, is_transposed = operand.tensors, x.strides[-1] != 1 and x.strides[-2] == 1
    if is_transposed:  # so that it is read along its contiguous axis
        x, results = x.transposed(), [result.transposed() for result in results]
    program = with_fp8_results(identity(torch.float32, x.dtype), 0, (orientation(block_rows, is_transposed),), BLOCK)
    launch_groups(builder, store_into(results, program, x.shape, [x]), "an operand, cast to fp8")
    return operand


def _workspace(builder: PlanBuilder, shape: Sequence[int], block_rows: int) -> Operand:
    """A step of the main loop reads one scale of each row, so those are contiguous."""
    *batch, rows, depth = shape
    data = padded(builder, shape, torch.float8_e4m3fn, CACHE_LINE_BYTES)
    scales = builder.workspace((ceil_div(depth, BLOCK), *batch, ceil_div(rows, block_rows)), torch.float32)
    return Operand(data, fp8_storage(block_rows, depth), (scales.select([*range(1, len(shape)), 0]),))
