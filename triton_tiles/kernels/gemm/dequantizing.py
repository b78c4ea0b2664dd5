"""A loader that dequantises a weight in registers, and a kernel that does only that."""

import math as host_math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...language import StoreStage, View, make_tile_scheduler, math, store_tile
from ...language.formats import FP8, decode, decode_scales
from ...language.iterator import view_iterator
from ...language.ordering import await_earlier_kernels
from ...language.view import pointers_at
from ...runtime.frontend import aggregate, is_tensor
from ..pointwise import tile_coordinates
from .schedulers import WorkTile


class QuantizedMatrix(NamedTuple):
    """A batch of matrices of `extent`, whose rows lie in `row_bytes` bytes each: low half first, if two share a byte.

    Each `block` has a scale, and a zero point unless their view holds the number 0. Elements come out as `dtype`. A
    product reads it as it lies if K `runs_down` its rows, and otherwise transposed, as a linear layer's weight.
    """

    data: View
    scales: View
    zero_points: View
    extent: tuple[Any, Any]
    row_bytes: Any
    block: tuple[Any, int]
    format: int
    dtype: Any
    runs_down: bool = False


@triton.constexpr_function
def _common_run(first: int, second: int) -> int:
    return host_math.gcd(first, second)


@triton.jit
def load_dequantized(
    matrix: QuantizedMatrix,
    batch: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> tl.tensor:
    """The tile whose corner is a multiple of its shape. Outside the extent it is finite wherever its block is."""
    per_byte: tl.constexpr = 1 if matrix.format == FP8 else 2
    extent, corner = (matrix.extent[0], matrix.row_bytes), (row, column // columns * (columns // per_byte))
    codes = view_iterator(matrix.data, batch, extent, corner, (rows, columns // per_byte), 1, "end").load(other=0)
    if per_byte == 2:
        codes = tl.interleave(codes & 15, codes >> 4)
    run: tl.constexpr = _common_run(matrix.block[1], columns)  # of columns that surely share a scale
    values = decode(codes.to(tl.int32), matrix.format).reshape(rows, columns // run, run)

    each_row, each_run = row + tl.arange(0, rows)[:, None], column + tl.arange(0, columns // run)[None, :] * run
    blocks = batch + (each_row // matrix.block[0], each_run // matrix.block[1])
    inside = (each_row < matrix.extent[0]) & (each_run < matrix.extent[1])
    if is_tensor(matrix.zero_points.pointer):
        values -= tl.load(pointers_at(matrix.zero_points, blocks), inside, 0).to(tl.float32)[:, :, None]
    values *= decode_scales(tl.load(pointers_at(matrix.scales, blocks), inside, 0))[:, :, None]
    return math.convert(values.reshape(rows, columns), matrix.dtype)


@aggregate
class DequantizingTileIterator:
    """Walks B along K, and gives tiles in the other operand's type."""

    matrix: QuantizedMatrix
    batch: tl.tuple
    column: tl.tensor
    k: tl.tensor
    tile: tl.constexpr

    @triton.jit
    def load(self, whole: tl.constexpr = False) -> tl.tensor:
        if self.matrix.runs_down:
            return load_dequantized(self.matrix, self.batch, self.k, self.column, self.tile[2], self.tile[1])
        else:
            return load_dequantized(self.matrix, self.batch, self.column, self.k, self.tile[1], self.tile[2]).T

    @triton.jit
    def next(self) -> "DequantizingTileIterator":
        return DequantizingTileIterator(self.matrix, self.batch, self.column, self.k + self.tile[2], self.tile)


@triton.jit
def dequantized_b_tiles(
    b: QuantizedMatrix, work: WorkTile, n: tl.tensor, tile: tl.constexpr, layout: tl.constexpr
) -> DequantizingTileIterator:
    return DequantizingTileIterator(b, work.operand_batch, work.column, work.k_start + 0 * n, tile)


@triton.jit
def dequantize(matrix: QuantizedMatrix, batch: tl.tuple, stage: StoreStage, tile: tl.constexpr) -> None:
    await_earlier_kernels()
    m, n = matrix.extent
    which, row, column = make_tile_scheduler((m, n), tile, batch, group=1).place(tl.program_id(0))
    values = load_dequantized(matrix, which, row * tile[0], column * tile[1], tile[0], tile[1])
    store_tile(stage, which + tile_coordinates(row, column, m, n, tile), (values,))
