"""Plans the kernels that sort a router's choices and combine the experts' rows."""

import torch

from ..epilogues.ir.composition import identity
from ..kernels import routing as kernels
from ..runtime.compiler import triton_dtype
from ..runtime.plan import Int, Plan
from .builder import PlanBuilder
from .job import Job
from .pointwise import pointwise_tiling
from .store import Store, store_into, store_stage
from .strided import Strided, ceil_div, extent, power_of_two

_CHUNK = 128  # choices, each of which is compared with every other


def plan_sort(job: Job) -> Plan:
    """The operands are the index and the weights, and the settings the number of experts and the `multiple` of rows.

    The results are the `SortedChoices`. Their weights are a column, in the type of the program's input.
    """
    builder, (index, weights), (experts, multiple) = PlanBuilder(job.device, job.slots), job.operands, job.settings
    count = index.shape[0] * index.shape[1]
    rows = _most_rows(count, experts, multiple)
    routing = kernels.SortedChoices(
        offsets=builder.result((experts,), torch.int32).pointer(),
        tokens=builder.result((rows,), torch.int32).pointer(),
        weights=builder.result((rows, 1), job.program.inputs[0]).pointer(),
        positions=builder.result(index.shape, torch.int32).pointer(),
    )
    share = ceil_div(count, _CHUNK * builder.device.multiprocessors) * _CHUNK
    programs, bins = ceil_div(count, share), power_of_two(experts + 1, 32, 2**31)
    sizes = Int(index.shape[1]), Int(count), Int(experts), Int(share)
    choices = kernels.Choices(index.view(spanning=(0, 1)), *sizes, _CHUNK, bins, multiple, Int(rows))
    counts = builder.workspace((programs, bins), torch.int32).pointer()
    options = {"num_warps": 4 if bins <= 256 else 8, **builder.overlap}
    builder.launch(
        kernels.count_choices, programs, (choices, counts, routing), "each expert's choices, counted", **options
    )
    arguments = (choices, counts, weights.view(spanning=(0, 1)), routing)
    builder.launch(kernels.sort_choices, programs, arguments, "the choices, sorted by expert", **options)
    return builder.finish()


def _most_rows(count: int, groups: int, multiple: int) -> int:
    """Of all groups, once each is filled up to a multiple."""
    return ceil_div(count + groups * (multiple - 1), multiple) * multiple


def launch_align_groups(builder: PlanBuilder, offsets: Strided, length: int, multiple: int) -> tuple[Strided, Strided]:
    """The offsets of groups that are filled up to a `multiple` of rows, and each row's source or -1."""
    (groups,) = offsets.shape
    aligned = builder.workspace((groups,), torch.int32)
    rows = builder.workspace((_most_rows(length, groups, multiple),), torch.int32)
    given = offsets.view(spanning=(0,)), Int(groups), Int(length)
    arguments = (*given, aligned.pointer(), rows.pointer(), multiple, power_of_two(groups, 32, 2**31))
    why = f"each group's rows, filled up to a multiple of {multiple}"
    builder.launch(kernels.align_groups, rows.shape[0] // multiple, arguments, why, num_warps=4, **builder.overlap)
    return aligned, rows


def plan_sum_rows(job: Job) -> Plan:
    """The operands are the rows and their positions. The program's input names the result's type."""
    builder, (source, positions) = PlanBuilder(job.device, job.slots), job.operands
    result = builder.result((positions.shape[0], source.shape[1]), job.program.inputs[0])
    launch_sum_rows(builder, source, positions, result, "each token's rows, summed in order")
    return builder.finish()


def launch_sum_rows(builder: PlanBuilder, source: Strided, positions: Strided, result: Strided, why: str) -> None:
    """Row `i` of the result is the sum of the source's rows `positions[i]`, which are contiguous."""
    program = identity(torch.promote_types(source.dtype, torch.float32), result.dtype)
    launch_rows_into(builder, source, positions, store_into([result], program, result.shape, ()), why)


def launch_rows_into(builder: PlanBuilder, source: Strided, positions: Strided, store: Store, why: str) -> None:
    """The same sums, as the accumulator of a store stage."""
    (m, n), dtype = store.shape, store.program.inputs[0]
    if store.has_blocks:
        tile, warps = pointwise_tiling(store)
    else:
        columns = power_of_two(n, 1, 1024 if n % 1024 == 0 else 256)
        tile, warps = ((4096 if builder.device.interpreted else 1024) // columns, columns), 4
    with store_stage(builder, store, tile) as stage:
        arguments = (
            source.view(spanning=(0, 1)),
            Int(source.shape[0]),
            positions.pointer(),
            Int(m),
            extent(n, [(source, 1)]),
            stage,
            positions.shape[1],
            tile,
            triton_dtype(dtype),
        )
        programs = ceil_div(m, tile[0]) * ceil_div(n, tile[1])
        builder.launch(kernels.sum_rows, programs, arguments, why, num_warps=warps, **builder.overlap)
