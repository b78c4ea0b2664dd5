"""The part of the Hopper kernel's store stage that reduces blocks, as a cast to fp8 with block scales does.

In wgmma's layout a row lies in four lanes, but a column in every warp. So blocks along rows are reduced where they
are, once all their chunks have been computed. Blocks down columns go through shared memory first, a chunk at a time,
to a layout in which a lane has 16 neighbouring rows. Those are also one vector of a transposed fp8 result.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...language import StoreStage, View
from ...language.store_stage import BlockEpilogue, run_block_epilogue, with_all_rows
from ...language.view import write
from ...runtime.frontend import inspecting, is_none, is_tensor, length
from .chunks import join_columns

_VECTOR = 16  # bytes


@gluon.constexpr_function
def _down_columns_layout(rows: int, columns: int, warps: int) -> gl.BlockedLayout:
    """Pairs of columns stay together where there are enough, since wgmma's layout has such pairs too."""
    lanes = 32 // (rows // _VECTOR)
    pair = 2 if columns >= 2 * lanes * warps else 1
    return gl.BlockedLayout([_VECTOR, pair], [32 // lanes, lanes], [1, warps], [0, 1])


@gluon.constexpr_function
def _along_rows_layout(columns: int, dtype: gl.dtype, warps: int) -> gl.BlockedLayout:
    vector = _VECTOR // max(dtype.primitive_bitwidth // 8, 1)
    lanes = min(columns // vector, 32)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps, 1], [1, 0])


@inspecting
def is_transposed(view: View) -> bool:
    """Whether neighbouring rows are adjacent in memory. A stride of 1 is the only one known at compile time."""
    return not (is_none(view.strides[-2]) or is_tensor(view.strides[-2])) and view.strides[-2] == 1


@gluon.jit
def coordinates_of(place: gl.tuple, corner: gl.tuple, shape: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    """The store stage's coordinates for a piece of a tile. `place` has all but those of the elements."""
    rows = corner[0] + gl.arange(0, shape[0], gl.SliceLayout(1, layout))
    columns = corner[1] + gl.arange(0, shape[1], gl.SliceLayout(0, layout))
    return place + (rows[:, None], columns[None, :])


@gluon.jit
def write_column(view: View, at: gl.tuple, extent: gl.tuple, column: gl.tensor) -> None:
    """Store a value for each row once. In wgmma's layout it is repeated in many registers of a lane."""
    if view.strides[-2] is None:
        write(view, at, extent, column)
    else:
        once: gl.constexpr = gl.SliceLayout(1, at[-2].type.layout)
        rows = gl.convert_layout(at[-2].reshape(at[-2].shape[0]), once)
        column = gl.broadcast(column, at[-2])[0]
        write(view, at[:-2] + (rows, at[0]), extent, gl.convert_layout(column.reshape(rows.shape), once))


@gluon.jit
def _write_row(view: View, at: gl.tuple, extent: gl.tuple, row: gl.tensor) -> None:
    """Store a value for each column once, likewise."""
    once: gl.constexpr = gl.SliceLayout(0, at[-1].type.layout)
    columns = gl.convert_layout(at[-1].reshape(at[-1].shape[1]), once)
    row = gl.broadcast(row, at[-1])[0]
    write(view, at[:-2] + (at[0], columns), extent, gl.convert_layout(row.reshape(columns.shape), once))


@gluon.jit
def _write_in_vectors(view: View, place: gl.tuple, corner: gl.tuple, extent: gl.tuple, value: gl.tensor) -> None:
    if is_transposed(view):
        layout: gl.constexpr = _down_columns_layout(value.shape[0], value.shape[1], gl.num_warps())
    else:
        layout: gl.constexpr = _along_rows_layout(value.shape[1], value.dtype, gl.num_warps())  # type: ignore[no-redef]
    write(view, coordinates_of(place, corner, value.shape, layout), extent, gl.convert_layout(value, layout))


@gluon.jit
def _run(
    stage: StoreStage, part: BlockEpilogue, place: gl.tuple, corner: gl.tuple, inputs: gl.tuple, like: gl.tensor
) -> None:
    layout: gl.constexpr = like.type.layout
    at = coordinates_of(place, corner, like.shape, layout)
    values = run_block_epilogue(part, at, stage.extent, inputs)
    for index in gl.static_range(len(values)):
        if part.results[index].view.strides[-1] is None:
            write_column(part.results[index].view, at, stage.extent, values[index])
        elif part.results[index].view.strides[-2] is None:
            _write_row(part.results[index].view, at, stage.extent, values[index])
        else:
            value = gl.broadcast(values[index], like)[0]
            _write_in_vectors(part.results[index].view, place, corner, stage.extent, value)


@gluon.jit
def _store(
    stage: StoreStage, part: BlockEpilogue, place: gl.tuple, corner: gl.tuple, inputs: gl.tuple, like: gl.tensor
) -> None:
    if part.block[0] == 1:
        _run(stage, part, place, corner, inputs, like)
    elif corner[0] + part.block[0] <= stage.extent[-2]:
        _run(with_all_rows(stage), part, place, corner, inputs, like)
    else:
        _run(stage, part, place, corner, inputs, like)


@gluon.jit
def _converted(x: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    return x if len(x.shape) == 0 else gl.convert_layout(x, layout)


@gluon.jit
def _store_down_columns(
    stage: StoreStage, part: BlockEpilogue, place: gl.tuple, corner: gl.tuple, values: gl.tuple, like: gl.tensor
) -> None:
    """Run a part whose blocks have one column, on the epilogue's values for the chunk that starts at `corner`."""
    layout: gl.constexpr = _down_columns_layout(like.shape[0], like.shape[1], gl.num_warps())
    inputs = [_converted(values[index], layout) for index in part.inputs]
    _store(stage, part, place, corner, inputs, gl.zeros(like.shape, gl.int1, layout))


@gluon.jit
def _of_each_chunk(chunks: gl.tuple, index: gl.constexpr, like: gl.tensor) -> gl.tuple:
    return [gl.broadcast(values[index], like)[0] for values in chunks]


@gluon.jit
def _store_along_rows(
    stage: StoreStage, part: BlockEpilogue, place: gl.tuple, corner: gl.tuple, chunks: gl.tuple, like: gl.tensor
) -> None:
    """Run a part whose blocks span `chunks`, each of which holds the epilogue's values in the shape of `like`."""
    inputs = [join_columns(_of_each_chunk(chunks, index, like)) for index in part.inputs]
    _store(stage, part, place, corner, inputs, inputs[0])


@gluon.jit
def store_blocks(
    stage: StoreStage, place: gl.tuple, corner: gl.tuple, held: gl.tuple, like: gl.tensor, span: gl.constexpr
) -> gl.tuple:
    """Run what can run after the chunk at `corner`, and return the values that must wait for the rest of the `span`.

    `held` has the epilogue's values for each chunk of the span so far.
    """
    for index in gl.static_range(length(stage.blocks)):
        if stage.blocks[index].block[1] == 1:
            _store_down_columns(stage, stage.blocks[index], place, corner, held[-1], like)
    if len(held) < span:
        return held
    else:
        first = (corner[0], corner[1] - (span - 1) * like.shape[1])
        for index in gl.static_range(length(stage.blocks)):
            if stage.blocks[index].block[1] > 1:
                _store_along_rows(stage, stage.blocks[index], place, first, held, like)
        return ()
