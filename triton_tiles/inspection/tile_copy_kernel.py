"""A copy in which every layout is given: registers, shared memory, and registers again.

It cannot use the tile iterator, which leaves layouts to the compiler.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..runtime.gluon import barrier


@gluon.jit
def _offsets(pitch: gl.tensor, tile: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    rows, columns = gl.arange(0, tile[0], gl.SliceLayout(1, layout)), gl.arange(0, tile[1], gl.SliceLayout(0, layout))
    return rows[:, None] * pitch + columns[None, :]


@gluon.jit
def tile_copy(
    source: gl.tensor,
    target: gl.tensor,
    source_pitch: gl.tensor,
    target_pitch: gl.tensor,
    tiles_across: gl.tensor,
    tile: gl.constexpr,
    writer: gl.constexpr,
    shared: gl.constexpr,
    reader: gl.constexpr,
    between: gl.constexpr,
) -> None:
    """Copy a tile through shared memory. Any jit function `between` gets the values on their way in and out."""
    row = (gl.program_id(0) // tiles_across).to(gl.int64) * tile[0]
    column = (gl.program_id(0) % tiles_across).to(gl.int64) * tile[1]
    values = gl.load(source + (row * source_pitch + column) + _offsets(source_pitch, tile, writer))
    if between is not None:
        between(values)
    staged = gl.allocate_shared_memory(values.dtype, values.shape, shared, values)
    barrier()
    values = staged.load(reader)
    if between is not None:
        between(values)
    gl.store(target + (row * target_pitch + column) + _offsets(target_pitch, tile, reader), values)
