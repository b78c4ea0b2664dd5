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
