"""Cuts and joins accumulators in wgmma's layout. Each lane keeps its own elements, so none costs an instruction."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .wgmma import accumulator_layout


@gluon.jit
def split_columns(x: gl.tensor, columns: gl.constexpr) -> gl.tuple:
    """Cut an accumulator into chunks of so many columns."""
    if x.shape[1] == columns:
        return (gl.convert_layout(x, accumulator_layout(columns, gl.num_warps()), assert_trivial=True),)
    else:
        left, right = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
        return split_columns(left, columns) + split_columns(right, columns)


@gluon.jit
def split_rows(x: gl.tensor) -> gl.tuple:
    """Cut an accumulator into its upper and its lower half."""
    upper, lower = x.reshape(2, x.shape[0] // 2, x.shape[1]).permute(1, 2, 0).split()
    return split_columns(upper, x.shape[1]) + split_columns(lower, x.shape[1])


@gluon.jit
def join_columns(chunks: gl.tuple) -> gl.tensor:
    """Put chunks of an accumulator side by side."""
    if len(chunks) == 1:
        return chunks[0]
    else:
        left, right = join_columns(chunks[: len(chunks) // 2]), join_columns(chunks[len(chunks) // 2 :])
        both = gl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])
        return gl.convert_layout(both, accumulator_layout(both.shape[1], gl.num_warps()), assert_trivial=True)


@gluon.constexpr_function
def _common_width(filled: int) -> int:
    """The largest power of two that divides it."""
    return filled & -filled


@gluon.jit
def cut_into_chunks(panels: gl.tuple, filled: gl.constexpr, columns: gl.constexpr) -> gl.tuple:
    """Chunks of so many `columns`. Each starts with the panels' next `filled` columns, and ends in zeros."""
    width: gl.constexpr = _common_width(filled)
    pieces: gl.tuple = ()
    for index in gl.static_range(len(panels)):
        pieces += split_columns(panels[index], width)
    chunks: gl.tuple = ()
    for first in gl.static_range(0, len(pieces), filled // width):
        chunks += (fill_chunk(pieces[first : first + filled // width], columns),)
    return chunks


@gluon.jit
def fill_chunk(pieces: gl.tuple, columns: gl.constexpr) -> gl.tensor:
    """The pieces side by side, then zeros up to a power of two, and all that repeated up to so many `columns`."""
    if len(pieces) & (len(pieces) - 1) != 0:
        return fill_chunk(pieces + (gl.zeros_like(pieces[0]),), columns)
    elif len(pieces) * pieces[0].shape[1] < columns:
        return fill_chunk(pieces + pieces, columns)
    else:
        return join_columns(pieces)
