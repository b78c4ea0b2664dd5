"""Plans the store stage: where an epilogue's arguments come from, where its results go, and how reductions end."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..epilogues.codegen import jit_function
from ..epilogues.program import Output, Program
from ..kernels.finish_reduction import finish_reduction
from ..language import Result, StoreStage
from ..runtime.plan import Int
from .builder import PlanBuilder
from .strided import Strided, ceil_div, dense_strides, extent, power_of_two


class Store(NamedTuple):
    """An epilogue and its tensors, all broadcast to one shape. A reduced result has stride 0 on its reduced axes."""

    program: Program
    arguments: tuple[Strided, ...]
    results: tuple[Strided, ...]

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
    def options(self) -> dict[str, Any]:
        # Two kernels might fuse different multiplies and adds, and then round differently.
        return {"enable_fp_fusion": not self.program.is_bit_sensitive}

    def with_tensors(self, tensors: Sequence[Strided]) -> "Store":
        return Store(self.program, tuple(tensors[: len(self.arguments)]), tuple(tensors[len(self.arguments) :]))

    def reshaped(self, change: Callable[[Strided], Strided]) -> "Store":
        return self.with_tensors([change(tensor) for tensor in self.tensors])

    def reordered(self, arguments: Sequence[int], results: Sequence[int]) -> "Store":
        leading = self.accumulators
        program = self.program.taking((*range(leading), *(leading + index for index in arguments)))
        return Store(
            program.giving(program.outputs[index] for index in results),
            tuple(self.arguments[index] for index in arguments),
            tuple(self.results[index] for index in results),
        )


def make_store(
    builder: PlanBuilder,
    program: Program,
    shape: Sequence[int],
    arguments: Sequence[Strided],
    out: Strided | None = None,
    order: Sequence[int] | None = None,
) -> Store:
    """Allocate the results, unless the only one goes to `out`. Full-size ones lie in memory in `order`."""

    def allocate(output: Output) -> Strided:
        assert output.dtype is not None
        if not output.reduction:
            return builder.result(shape, output.dtype, dense_strides(shape, order))
        if output.reduction in ("amax", "amin") and any(shape[axis] == 0 for axis in output.axes):
            raise ValueError(f"the epilogue takes {output.reduction} over an empty axis of shape {tuple(shape)}")
        kept = output._replace(keepdim=True).shape(shape)
        return builder.result(output.shape(shape), output.dtype)._replace(shape=kept, strides=dense_strides(kept))

    results = (out,) if out else tuple(map(allocate, program.outputs))
    store = Store(program, tuple(arguments), results).reshaped(lambda tensor: tensor.broadcast_to(shape))
    used = [index - store.accumulators for index in program.used_inputs if index >= store.accumulators]
    return store.reordered(used, range(len(results)))


def plan_empty(builder: PlanBuilder, store: Store) -> None:
    """With no element to visit, all that can be left is a reduction of nothing."""
    for output, result in zip(store.program.outputs, store.results, strict=True):
        if output.reduction and (size := math.prod(output.shape(store.shape))):
            partials = builder.workspace((0, size), store.program.dtype_of(output.value))
            finish_partials(builder, output, partials, result, 0)


def by_tile(tensor: Strided, strides: Sequence[int] = (0, 0)) -> Strided:
    """With two more axes before the last two, for the tile's own row and column."""
    return tensor.inserted(-2, 1, strides[0]).inserted(-2, 1, strides[1])


@contextmanager
def store_stage(builder: PlanBuilder, store: Store, tile: tuple[int, int]) -> Iterator[StoreStage]:
    """The store stage of the kernel launched inside, which hands it `tile`s of the last two axes.

    Its coordinates are the batch axes, the tile's row and column, and the elements' rows and columns.
    """
    *batch, m, n = store.shape
    tiles = (ceil_div(m, tile[0]), ceil_div(n, tile[1]))

    results, unfinished = [], []
    for output, result in zip(store.program.outputs, store.results, strict=True):
        if not output.reduction:
            results.append(Result(by_tile(result).view(spanning=(-2, -1))))
            continue
        # Each tile leaves a partial result. A row of the workspace is laid out like the result.
        size = math.prod(length for length, stride in zip(result.shape, result.strides, strict=True) if stride)
        counts = [1 if stride else count for count, stride in zip((*batch, *tiles), result.strides, strict=True)]
        steps = [step * size * (count > 1) for step, count in zip(dense_strides(counts), counts, strict=True)]
        partials = builder.workspace((math.prod(counts), size), store.program.dtype_of(output.value))
        strides = [stride or step for stride, step in zip(result.strides[:-2], steps[:-2], strict=True)]
        written = partials._replace(shape=result.shape, strides=(*strides, *result.strides[-2:]))
        # Spanning the tile's own coordinates masks the parts of a tile that lie wholly outside.
        results.append(Result(by_tile(written, steps[-2:]).view(spanning=(-4, -3)), _partial(output)))
        unfinished.append((output, partials, result, math.prod(store.shape) // size))

    tile_extent = tuple(Int(count) if unfinished else None for count in tiles)
    rows, columns = (extent(store.shape[axis], [(tensor, axis) for tensor in store.tensors]) for axis in (-2, -1))
    arguments = tuple(by_tile(argument).view() for argument in store.arguments)
    yield StoreStage(
        (*[None] * len(batch), *tile_extent, rows, columns), jit_function(store.program), arguments, tuple(results)
    )
    for reduction in unfinished:
        finish_partials(builder, *reduction)


def _partial(output: Output) -> str | None:
    return "sum" if output.reduction == "mean" else output.reduction


def finish_partials(builder: PlanBuilder, output: Output, partials: Strided, result: Strided, elements: int) -> None:
    parts, size = partials.shape
    columns = power_of_two(size // builder.device.multiprocessors, 8, 128)
    tile = (min(64, 4096 // columns) if parts <= 128 else 4096 // columns, columns)  # two heights, for few compiles
    arguments = (
        partials.pointer(),
        result.pointer(),
        Int(parts, wide=partials.needs_64_bits),
        extent(size, [(partials, -1)]),
        Int(elements) if output.reduction == "mean" else None,
        _partial(output),
        tile,
    )
    why = f"{output.reduction} of {parts} partial results each, in a fixed order"
    builder.launch(finish_reduction, ceil_div(size, columns), arguments, why, num_warps=4, **builder.overlap)
