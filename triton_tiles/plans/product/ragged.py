"""What a grouped product needs of either kernel: a table of work tiles, each group's bias, and gathered rows."""

import functools
import math

import torch

from ...epilogues.ir.program import Builder, Program
from ...kernels.gemm.gathering import Gathered
from ...kernels.gemm.grouped_scheduler import ENTRY_SIZE, LAST_OFFSET, WorkTable, list_work_tiles
from ...runtime.plan import Int
from ...runtime.sizes import gcd, least
from ..builder import PlanBuilder
from ..store import Store
from ..strided import COUNTING, VECTOR_BYTES, Strided, ceil_div, extent, power_of_two
from .problem import Problem
from .spec import K, M, N

_LONGEST_AXIS = 2**31 - 2**20  # offsets are int32, and tiles and the sort's programs overhang


def has_heavy_epilogue(problem: Problem) -> bool:
    """Whether it loads more than one 16-bit tensor of full size, as an activation's derivative does."""
    return sum(x.dtype.itemsize for x in problem.store.arguments if all(x.strides[-2:])) > 2


def gathered(problem: Problem) -> Gathered:
    """The gathered operand, as a loader takes it."""
    is_a = problem.gathered_side == "a"
    matrix, stored = (problem.a, problem.stored.a) if is_a else (problem.bs[0], problem.stored.bs[0])
    axis = int(stored.is_transposed)
    stride, columns = matrix.strides[1 + axis], matrix.shape[2 - axis]
    return Gathered(
        matrix.narrowed(1 + axis, 0, 1, step=0).view(spanning=(-2, -1)),
        axis,
        stored.rows.pointer(),
        Int(stride, gcd(stride, VECTOR_BYTES // matrix.dtype.itemsize), stored.data.needs_64_bits),
        Int(stored.data.shape[0] - 1),
        extent(columns, [(matrix, 2 - axis)]),
    )


def _pieces(problem: Problem) -> tuple[int, bool]:
    """The number of groups, and whether what lies past the last has tiles too."""
    assert problem.groups is not None
    return problem.groups.offsets.shape[0], problem.ragged_axis != K and not problem.groups.skips_rest


def most_tiles(problem: Problem, tile: tuple[int, int, int]) -> int:
    """However the offsets fall."""
    sizes, axis, (groups, has_rest) = problem.mnk, problem.ragged_axis, _pieces(problem)
    counts = [ceil_div(sizes[M], tile[M]), ceil_div(sizes[N], tile[N])]
    if axis not in (M, N):
        return groups * math.prod(counts)
    pieces = least(groups + has_rest, sizes[axis])
    counts[axis] = pieces + (sizes[axis] - pieces) // tile[axis]
    return math.prod(counts)


def launch_table(
    builder: PlanBuilder, problem: Problem, tile: tuple[int, int, int], wave: int = 1, swapped: bool = False
) -> WorkTable:
    """List the work tiles, of which `wave` run at a time.

    A kernel whose operands are `swapped` gets the table of the transposed product. Its ragged axis must be M.
    """
    assert problem.groups is not None
    assert problem.ragged_axis is not None
    (m, n, k), (groups, has_rest) = problem.mnk, _pieces(problem)
    entries = builder.workspace((1 + most_tiles(problem, tile), ENTRY_SIZE.value), torch.int32)
    if any(size >= _LONGEST_AXIS for size in (m, n, k)) or entries.needs_64_bits:
        raise ValueError(
            f"a grouped product of {m}x{n}x{k} is too large: sizes must be under {_LONGEST_AXIS}, and tiles under 2**28"
        )
    depth = extent(k, [(problem.a, -1), *((b, -2) for b in problem.bs)])
    sizes = Int(m), Int(n), depth
    table = WorkTable(entries.pointer(), Int(groups), sizes, problem.ragged_axis, problem.groups.multiple_of)
    if swapped:
        table, tile = table._replace(mnk=(Int(n), Int(m), depth), ragged_axis=N), (tile[N], tile[M], tile[K])
    arguments = (problem.groups.offsets.view((0,)), table, Int(wave), tile[:2], power_of_two(groups + 1, 128, 2**31))
    why = f"the work tiles of {groups} groups, from their offsets"
    builder.launch(list_work_tiles, groups + has_rest, arguments, why, num_warps=4, **builder.overlap)
    return table


def with_biases(store: Store, problem: Problem, table: WorkTable) -> Store:
    """The store, with each group's bias added ahead of its program."""
    if not (problem.groups and problem.groups.biases):
        return store
    biases, has_rest = [x.broadcast_to(x.shape) for x in problem.groups.biases], _pieces(problem)[1]
    added = [x._replace(shape=store.shape, strides=(x.strides[0], 0, x.strides[1])) for x in biases]
    if has_rest:
        strides = (0, 1, 0) if problem.ragged_axis == M else (0, 0, 1)
        last_offset = Strided(table.entries.slot, torch.int32, (ENTRY_SIZE.value,), (1,)).narrowed(
            0, LAST_OFFSET.value, 1
        )
        added += [Strided(COUNTING, torch.int32, store.shape, strides, 0), last_offset.broadcast_to(store.shape)]
    program = _adding_biases(store.program, store.accumulators, has_rest)
    return store._replace(program=program, arguments=(*added, *store.arguments))


@functools.lru_cache(1024)
def _adding_biases(program: Program, count: int, has_rest: bool) -> Program:
    """The accumulators are followed by their biases and, if it `has_rest`, the ragged index and the last offset."""
    dtype, first_argument = program.inputs[0], 2 * (count + has_rest)
    builder = Builder((dtype,) * 2 * count + (torch.int32,) * 2 * has_rest + program.inputs[count:])
    biases = list(range(count, 2 * count))
    if has_rest:
        in_a_group = builder.emit("lt", torch.bool, 2 * count, 2 * count + 1)
        biases = [builder.emit("where", dtype, in_a_group, bias, builder.const(0, dtype)) for bias in biases]
    sums = [builder.emit("add", dtype, index, bias) for index, bias in enumerate(biases)]
    return builder.finish(builder.inline(program, [*sums, *range(first_argument, len(builder.inputs))]))
