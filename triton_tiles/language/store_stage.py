"""The store stage: every kernel's way out. It loads the epilogue's arguments, calls it, and stores its results.

The epilogue is a pure function of values. Addresses, masks and reductions all belong here.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..runtime.frontend import constant, inspecting, length, rearranging, replaced
from .reductions import checked, identity, reduce_axis
from .view import View, pointers_at, read, write


class Result(NamedTuple):
    """Where one value of the epilogue goes.

    With a `reduction` ("sum", "amax", "amin" or "logsumexp"), the tile is first reduced along each of its axes that
    `view` does not span. Tiles never add into the same address: a view that reduces needs a stride along some
    coordinate that tells them apart.
    """

    view: View
    reduction: str | None = None


class BlockEpilogue(NamedTuple):
    """A part of an epilogue that starts with reductions over blocks of shape `block`, and has `results` of its own.

    `function(rows, columns, row_end, column_end, *values)` takes the epilogue's values numbered `inputs`. Along an axis
    on which a block has several elements, a tile is one block, and its own coordinate tells the blocks apart.
    """

    function: Any
    inputs: tuple[int, ...]
    results: tuple[Result, ...]
    block: tuple[int, int]
    has_short_columns: bool  # whether the extent ends inside a block


class StoreStage(NamedTuple):
    """`epilogue(*accumulators, *arguments)` is a jit function that returns a tuple, one value per result.

    `extent` and every view have one entry per coordinate. A coordinate whose extent is None is always in bounds.
    Any further values of the epilogue are for its `blocks`.
    """

    extent: tuple[Any, ...]
    epilogue: Any
    arguments: tuple[View, ...]
    results: tuple[Result, ...]
    blocks: tuple[BlockEpilogue, ...] = ()


@triton.constexpr_function
def _is_flat(shape: list, axis: int) -> bool:
    return len(shape) == 0 or shape[axis] == 1


@triton.jit
def reduce_tile(result: Result, coordinates: tl.tuple, extent: tl.tuple, value: tl.tensor) -> tl.tensor:
    """What the tile has to write for this result."""
    if result.reduction is not None:
        checked(result.reduction)
        # Masked after the epilogue, which may turn the zeros outside the extent into anything.
        for axis in tl.static_range(len(coordinates)):
            if result.view.strides[axis] is None:
                if extent[axis] is None:
                    value = tl.broadcast(value, coordinates[axis] + constant(0, tl.int32))[0]
                else:
                    value = tl.where(coordinates[axis] < extent[axis], value, identity(result.reduction, value.dtype))
        pointers = pointers_at(result.view, coordinates)
        for axis in tl.static_range(len(value.shape)):
            if _is_flat(pointers.shape, axis):
                value = reduce_axis(value, axis, result.reduction)
    return value


@triton.jit
def run_epilogue(stage: StoreStage, coordinates: tl.tuple, accumulators: tl.tuple) -> tl.tuple:
    """Load the arguments at the coordinates, and return the epilogue's values."""
    inputs = accumulators
    for index in tl.static_range(length(stage.arguments)):
        inputs += (read(stage.arguments[index], coordinates, stage.extent),)
    return stage.epilogue(*inputs)


@triton.jit
def store_result(result: Result, coordinates: tl.tuple, extent: tl.tuple, value: tl.tensor) -> None:
    write(result.view, coordinates, extent, reduce_tile(result, coordinates, extent, value))


@rearranging
def with_all_rows(stage: StoreStage) -> StoreStage:
    """For a tile whose rows are all inside the extent."""
    *leading, _, columns = stage.extent
    return replaced(stage, "extent", (*leading, None, columns))


@triton.jit
def run_block_epilogue(part: BlockEpilogue, coordinates: tl.tuple, extent: tl.tuple, inputs: tl.tuple) -> tl.tuple:
    if part.has_short_columns:
        return part.function(coordinates[-2], coordinates[-1], extent[-2], extent[-1], *inputs)
    else:
        return part.function(coordinates[-2], coordinates[-1], extent[-2], None, *inputs)


@triton.jit
def _store_blocks(stage: StoreStage, coordinates: tl.tuple, values: tl.tuple) -> None:
    for part in tl.static_range(length(stage.blocks)):
        inputs = [values[index] for index in stage.blocks[part].inputs]
        found = run_block_epilogue(stage.blocks[part], coordinates, stage.extent, inputs)
        for index in tl.static_range(len(found)):
            store_result(stage.blocks[part].results[index], coordinates, stage.extent, found[index])


@inspecting
def _has_blocks_of_rows(stage: StoreStage) -> bool:
    return any(part.block[0] > 1 for part in stage.blocks)


@triton.jit
def store_tile(stage: StoreStage, coordinates: tl.tuple, accumulators: tl.tuple) -> None:
    """Run the store stage on one tile. Each coordinate is a scalar or a block of indices that broadcasts to it."""
    tl.static_assert(len(coordinates) == length(stage.extent), "give a coordinate for each entry of stage.extent")
    values = run_epilogue(stage, coordinates, accumulators)
    for index in tl.static_range(length(stage.results)):
        store_result(stage.results[index], coordinates, stage.extent, values[index])
    if _has_blocks_of_rows(stage):
        rows_left = stage.extent[-2] - coordinates[-4] * coordinates[-2].shape[0]
        # A mask along a transposed result's contiguous axis would narrow every store to one element.
        if rows_left >= coordinates[-2].shape[0]:
            _store_blocks(with_all_rows(stage), coordinates, values)
        elif rows_left > 0:
            _store_blocks(stage, coordinates, values)
    elif length(stage.blocks) > 0:
        _store_blocks(stage, coordinates, values)
