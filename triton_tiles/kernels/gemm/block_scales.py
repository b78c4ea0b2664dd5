"""The scales of a quantised panel. TMA would need rows of 16 bytes, and a step has only a few scales for each row."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...language import View
from ...language.view import pointers_at
from ...runtime.frontend import is_tensor
from .prefetch import FETCH_BITS, prefetch
from .schedulers import WorkTile


class BlockScales(NamedTuple):
    """One of the `scales` for each `block` of an operand in some `format`, whose K runs along its rows.

    `blocks` counts them, down and across. There are no `zero_points` if their view holds the number 0.
    A weight that is dequantised may have its scales in the pipeline's stages, and then `is_staged`.
    """

    scales: View
    zero_points: View
    blocks: tuple[Any, Any]
    block: tuple[Any, int]
    format: int
    is_staged: bool = False


@gluon.constexpr_function
def run_length(block: int, depth: int) -> int:
    """How many elements along K surely share a scale."""
    return min(block & -block, depth)


@gluon.jit
def first_k(work: WorkTile) -> gl.tensor:
    """Where a tile's scales start. One that sums nothing must read none, since zero times NaN is NaN."""
    return gl.where(work.k_start < work.k_end, work.k_start, 1 << 30)


@gluon.jit
def scale_pointers(of: BlockScales, batch: gl.tuple, rows: gl.tensor, block_columns: gl.tensor) -> gl.tensor:
    """Rows past the last repeat it, and spoil only results that are never stored."""
    return pointers_at(of.scales, batch + (gl.minimum(rows // of.block[0], of.blocks[0] - 1), block_columns))


@gluon.jit
def prefetch_blocks(of: BlockScales, view: View, work: WorkTile, rows: gl.constexpr) -> None:
    """Bring a tile's scales or zero points into the L2 cache. A step is over sooner than memory answers."""
    if is_tensor(view.pointer):
        lanes = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        step: gl.constexpr = FETCH_BITS // view.pointer.dtype.element_ty.primitive_bitwidth
        last = gl.minimum(gl.cdiv(work.k_end, of.block[1]), of.blocks[1]) - 1
        for column in range(work.k_start // of.block[1], last + step, step):  # a row may start anywhere in a fetch
            for row in range(work.row, work.row + rows, lanes.shape[0]):
                block_rows = gl.minimum((row + lanes) // of.block[0], of.blocks[0] - 1)
                prefetch(pointers_at(view, work.operand_batch + (block_rows, gl.minimum(column, last))))


@gluon.jit
def load_blocks(of: BlockScales, view: View, batch: gl.tuple, rows: gl.tensor, block_columns: gl.tensor) -> gl.tensor:
    """As they are stored, since converting them would wait for the load. Outside the operand they are zero."""
    if is_tensor(view.pointer):
        block_rows = rows // of.block[0]
        inside = (block_rows < of.blocks[0]) & (block_columns < of.blocks[1])
        return gl.load(pointers_at(view, batch + (block_rows, block_columns)), inside, 0)
    else:
        return gl.to_tensor(0)
