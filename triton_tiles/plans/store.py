"""Plans the store stage: where an epilogue's arguments come from, where its results go, and how reductions end."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ..epilogues.codegen.lowering import lower, spans_row
from ..epilogues.codegen.source import Precision, jit_function
from ..epilogues.ir.program import NO_BLOCK, Node, Output, Program
from ..epilogues.ir.splitting import block_programs, results_from_blocks
from ..language import Result, StoreStage
from ..language.store_stage import BlockEpilogue
from ..language.view import GroupStride
from ..runtime.plan import Int
from .builder import PlanBuilder
from .column_groups.columns import as_columns, distinct_elements
from .finish_reduction import finish_partials, partial_reduction
from .strided import CACHE_LINE_BYTES, COUNTING, Strided, ceil_div, dense_strides, extent
from .tile_views import argument_view, by_tile, unreduced_view

_Unfinished = dict[tuple[Any, ...], list[tuple[Strided, Strided]]]  # partial results and their result, by their kind


class Store(NamedTuple):
    """An epilogue and its tensors, all broadcast to one shape. A reduced result has stride 0 on its reduced axes.

    A tile must hold whole groups of `group` columns, of which the accumulators fill the first `filled`. A result
    with one element for each block has the strides from one block to the next.
    """

    program: Program
    arguments: tuple[Strided, ...]
    results: tuple[Strided, ...]
    group: int = 1
    filled: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.results[0].shape

    @property
    def accumulators(self) -> int:
        return len(self.program.inputs) - len(self.arguments)

    @property
    def tensors(self) -> tuple[Strided, ...]:
        return self.arguments + self.results

    @property
    def reduces(self) -> bool:
        return any(output.reduction for output in self.program.outputs)

    @property
    def has_groups(self) -> bool:
        return self.group > 1 or any(x.grouping for x in self.tensors)

    @property
    def is_padded(self) -> bool:
        return self.filled < self.group

    @property
    def block(self) -> tuple[int, int]:
        return self.program.block

    @property
    def has_blocks(self) -> bool:
        return self.block != NO_BLOCK

    def is_one_block(self, tile: Sequence[int]) -> bool:
        """Whether a tile is as long as a block, along each axis on which that has several elements."""
        return all(size in (1, length) for size, length in zip(self.block, tile, strict=False))

    @property
    def options(self) -> dict[str, Any]:
        # Two kernels might fuse different multiplies and adds, and then round differently.
        return {"enable_fp_fusion": not self.program.is_bit_sensitive}

    def with_tensors(self, tensors: Sequence[Strided]) -> "Store":
        count = len(self.arguments)
        return self._replace(arguments=tuple(tensors[:count]), results=tuple(tensors[count:]))

    def reshaped(self, change: Callable[[Strided], Strided]) -> "Store":
        return self.with_tensors([change(tensor) for tensor in self.tensors])

    def reordered(self, arguments: Sequence[int], results: Sequence[int]) -> "Store":
        leading = self.accumulators
        program = self.program.taking((*range(leading), *(leading + index for index in arguments)))
        return self._replace(
            program=program.giving(program.outputs[index] for index in results),
            arguments=tuple(self.arguments[index] for index in arguments),
            results=tuple(self.results[index] for index in results),
        )


def make_store(
    builder: PlanBuilder,
    program: Program,
    shape: Sequence[int],
    arguments: Sequence[Strided],
    out: Strided | None = None,
    order: Sequence[int] | None = None,
) -> Store:
    """Allocate the results, except that the first goes to `out` if there is one. Full-size ones lie in `order`.

    `shape` is that of the accumulators as plain columns. A program over groups has its tensors in groups.
    """
    return store_into(allocate_results(builder, program, shape, out, order), program, shape, arguments)


def allocate_results(
    builder: PlanBuilder,
    program: Program,
    shape: Sequence[int],
    out: Strided | None = None,
    order: Sequence[int] | None = None,
) -> list[Strided]:
    """An `out` with one more axis in front stacks the first results."""
    seen, outs = program.in_groups(shape), [out] if out else []
    if out and len(out.shape) > len(seen):
        outs = [out.narrowed(0, index, 1).select(range(1, len(out.shape))) for index in range(out.shape[0])]

    def allocate(output: Output) -> Strided:
        assert output.dtype is not None
        full = program.shape_of(output.value, seen)
        if not output.reduction:
            strides = result_strides(program, output, seen, order)
            return builder.result(program.result_shape(output, seen), output.dtype, strides)
        if partial_reduction(output.reduction) in ("amax", "amin") and any(full[axis] == 0 for axis in output.axes):
            raise ValueError(f"the epilogue takes {output.reduction} over an empty axis of shape {tuple(shape)}")
        kept = output._replace(keepdim=True).shape(full)
        return builder.result(output.shape(full), output.dtype)._replace(shape=kept, strides=dense_strides(kept))

    return [*outs, *map(allocate, program.outputs[len(outs) :])]


def result_strides(
    program: Program, output: Output, shape: Sequence[int], order: Sequence[int] | None = None
) -> tuple[int, ...]:
    """A transposed result's columns start at cache lines, unless it has one row for each block."""
    sizes = [*program.result_shape(output, shape)]
    if not output.transposed:
        return dense_strides(sizes, order if len(sizes) == len(shape) and not output.reduction else None)
    assert output.dtype is not None
    rows = len(shape) + program.row_axis
    if output.block[0] == 1:
        step = CACHE_LINE_BYTES // output.dtype.itemsize
        sizes[rows] = (sizes[rows] + step - 1) // step * step
    return dense_strides(sizes, [*range(rows), *range(rows + 1, len(sizes)), rows])


def store_into(
    results: Sequence[Strided], program: Program, shape: Sequence[int], arguments: Sequence[Strided]
) -> Store:
    """As `make_store`, for results that exist. A reduced one keeps its axes."""
    seen, lowered, first = program.in_groups(shape), lower(program), len(program.inputs) - len(arguments)
    if program.group:
        store = _grouped_store(program, seen, arguments, results)
    else:
        counted = [_counting(node, seen) for node in lowered.indices]
        arguments = [_by_block(x, program.block_inputs.get(value, 1)) for value, x in enumerate(arguments, first)]
        store = Store(lowered.program, (*arguments, *counted), tuple(results)).reshaped(lambda x: x.broadcast_to(shape))
    used = [index - first for index in store.program.used_inputs if index >= first]
    return store.reordered(used, range(len(results)))


def _by_block(x: Strided, columns: int) -> Strided:
    """An argument whose last axis steps from one block of `columns` to the next."""
    if columns == 1 or not x.shape or not (between := x.broadcast_to(x.shape).strides[-1]):
        return x
    return x._replace(grouping=GroupStride(between, 0, columns, 1, 1, 1))


def _grouped_store(
    program: Program, shape: Sequence[int], arguments: Sequence[Strided], results: Sequence[Strided]
) -> Store:
    (tile_program, indices, size, repeats), per_group = lower(program), (*shape[:-1], 1)
    numbered = enumerate(arguments, len(program.inputs) - len(arguments))
    read = [as_columns(x, program.shape_of(value, shape), size, repeats[value]) for value, x in numbered]
    read.append(as_columns(Strided(COUNTING, torch.int32, (size,), (1,), 0), (*shape[:-1], size), size, 1))
    read += [as_columns(_counting(node, shape), per_group, size, 1) for node in indices]

    def written(x: Strided, output: Output) -> Strided:
        if output.block[1] > 1:
            return x.broadcast_to((*shape[:-2], shape[-2] * size))
        if spans_row(program, output):
            return as_columns(x, per_group, size, 1)
        return as_columns(x, program.shape_of(output.value, shape), size)

    return Store(tile_program, tuple(read), tuple(map(written, results, program.outputs)), size, program.group)


def _counting(node: Node, shape: Sequence[int]) -> Strided:
    """The tensor that an "index" node reads."""
    sizes = tuple(size if axis - len(shape) in node.parameters else 1 for axis, size in enumerate(shape))
    if math.prod(sizes) > torch.iinfo(node.dtype).max:
        raise ValueError(f"the epilogue looks for an index among {math.prod(sizes)} elements; the limit is 2**31 - 1")
    return Strided(COUNTING, node.dtype, sizes, dense_strides(sizes), alignment=0)


def plan_empty(builder: PlanBuilder, store: Store) -> None:
    """With no element to visit, all that can be left is a reduction of nothing."""
    for output, result in zip(store.program.outputs, store.results, strict=True):
        if output.reduction and (size := distinct_elements(result)):
            partials = builder.workspace((0, size), store.program.dtype_of(output.value))
            finish_partials(builder, output.reduction, [(partials, result)], 0)


@contextmanager
def store_stage(builder: PlanBuilder, store: Store, tile: tuple[int, int]) -> Iterator[StoreStage]:
    """The store stage of the kernel launched inside, which hands it `tile`s of the last two axes.

    Its coordinates are the batch axes, the tile's row and column, and the elements' rows and columns.
    """
    with store_stages(builder, [store], [tile]) as (stage,):
        yield stage


@contextmanager
def store_stages(
    builder: PlanBuilder, stores: Sequence[Store], tiles: Sequence[tuple[int, int]]
) -> Iterator[tuple[StoreStage, ...]]:
    """As `store_stage`, for a kernel that has several. Reductions that are alike are finished in one launch."""
    unfinished: _Unfinished = {}
    yield tuple(_make_stage(builder, store, tile, unfinished) for store, tile in zip(stores, tiles, strict=True))
    for (reduction, elements, _), pairs in unfinished.items():
        finish_partials(builder, reduction, pairs, elements)


def _make_stage(builder: PlanBuilder, store: Store, tile: tuple[int, int], unfinished: _Unfinished) -> StoreStage:
    """Its reductions join the `unfinished`."""
    builder.check_epilogue(store.program)
    if not store.is_one_block(tile):
        raise ValueError(f"the epilogue reduces blocks of {store.block}, and this kernel has tiles of {tile}")
    *batch, m, n = store.shape
    tiles = (ceil_div(m, tile[0]), ceil_div(n, tile[1]))

    results = []
    for output, result in zip(store.program.outputs, store.results, strict=True):
        if not output.reduction:
            results.append(Result(unreduced_view(result, output.block)))
            continue
        # Each tile leaves a partial result. A row of the workspace is laid out like the result.
        size, grouping = distinct_elements(result), result.grouping
        counts = [1 if stride else count for count, stride in zip((*batch, *tiles), result.strides, strict=True)]
        if grouping and not grouping.between:  # and so does each group, where groups are reduced
            counts[-1], grouping = n // grouping.size, grouping._replace(between=size)
        steps = [step * size * (count > 1) for step, count in zip(dense_strides(counts), counts, strict=True)]
        partials = builder.workspace((math.prod(counts), size), store.program.dtype_of(output.value))
        strides = [stride or step for stride, step in zip(result.strides[:-2], steps[:-2], strict=True)]
        written = partials._replace(shape=result.shape, strides=(*strides, *result.strides[-2:]), grouping=grouping)
        # Spanning the tile's own coordinates masks the parts of a tile that lie wholly outside.
        results.append(
            Result(
                by_tile(written, (steps[-2], 0 if grouping else steps[-1])).view(spanning=(-4, -3)),
                partial_reduction(output.reduction),
            )
        )
        lengths = [length for length, stride in zip(result.shape, result.strides, strict=True) if not stride]
        elements = math.prod(lengths) * (counts[-1] if grouping else 1)
        unfinished.setdefault((output.reduction, elements, partials.shape), []).append((partials, result))

    tile_extent = tuple(Int(count) if store.reduces or store.has_blocks else None for count in tiles)
    rows, columns = (extent(store.shape[axis], [(tensor, axis) for tensor in store.tensors]) for axis in (-2, -1))
    arguments = tuple(argument_view(argument, store.block[1]) for argument in store.arguments)
    epilogue, own_results, blocks = _split_epilogue(store, results)
    return StoreStage((*[None] * len(batch), *tile_extent, rows, columns), epilogue, arguments, own_results, blocks)


def _split_epilogue(
    store: Store, results: Sequence[Result]
) -> tuple[Any, tuple[Result, ...], tuple[BlockEpilogue, ...]]:
    """The function up to the reductions over blocks, its own results, and the parts that go on from there."""
    program = store.program
    if not store.has_blocks:
        return jit_function(program), tuple(results), ()
    parts, later, precision = block_programs(program), results_from_blocks(program), Precision.of(program)
    own = [index for index in range(len(results)) if index not in later]
    handed_on = list(dict.fromkeys(value for part in parts for value in part.inputs))
    first = program.giving([*(program.outputs[index] for index in own), *map(Output, handed_on)])
    blocks = [
        BlockEpilogue(
            jit_function(part.program, precision),
            tuple(len(own) + handed_on.index(value) for value in part.inputs),
            tuple(results[index] for index in part.results),
            part.program.block,
            store.shape[-1] % part.program.block[1] != 0,
        )
        for part in parts
    ]
    return jit_function(first, precision), tuple(results[index] for index in own), tuple(blocks)
