"""Matrix multiply on predicated iterators: any strides, any GPU, and the interpreter."""

import triton
import triton.language as tl

from ...language import StoreStage, View, make_tile_iterator, make_tile_scheduler, math, store_tile
from ...language.iterator import TileIterator
from ...language.view import pointers_at
from ..pointwise import tile_coordinates


@triton.jit
def _multiply(a: tl.tensor, bs: tl.tuple, accumulators: tl.tuple, precision: tl.constexpr) -> tl.tuple:
    if precision == "tf32":
        a, bs = math.round_to_tf32(a), [math.round_to_tf32(b) for b in bs]
    if a.dtype.is_fp8():  # exact, and fp16 products add up in fp32 on every GPU
        a, bs = a.to(tl.float16), [b.to(tl.float16) for b in bs]
    if accumulators[0].dtype == tl.float64:
        a, bs = a.to(tl.float64), [b.to(tl.float64) for b in bs]
    sums: tl.tuple = ()
    for index in tl.static_range(len(bs)):
        sums += (tl.dot(a, bs[index], accumulators[index], precision, out_dtype=accumulators[index].dtype),)
    return sums


@triton.jit
def _tiles(
    operand: View,
    matrix: tl.tuple,
    extent: tl.tuple,
    offset: tl.tuple,
    tile: tl.constexpr,
    advance_rank: tl.constexpr,
    layout: tl.constexpr,
) -> TileIterator:
    strides = operand.strides[-2:] if layout is None else operand.strides[layout.strided_axis - 2]
    return make_tile_iterator(pointers_at(operand, matrix), extent, strides, offset, tile, advance_rank, layout)


@triton.jit
def portable_gemm(
    a: View,
    bs: tl.tuple,
    batch: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    k_per_split: tl.tensor,
    stage: StoreStage,
    tile: tl.constexpr,
    accumulator: tl.constexpr,
    precision: tl.constexpr,
    a_layout: tl.constexpr,
    b_layout: tl.constexpr,
) -> None:
    """One tile per program, with an accumulator for each of `bs`. With `k_per_split`, batch axis 0 divides K.

    An operand has a layout only if it is interleaved. Its stride along that axis is then from one group to the next.
    """
    matrix, tile_row, tile_column = make_tile_scheduler((m, n), tile, batch).place(tl.program_id(0))
    row, column = tile_row.to(m.dtype) * tile[0], tile_column.to(n.dtype) * tile[1]
    k_start = 0
    if k_per_split is not None:
        k_start = matrix[0] * k_per_split
        k = tl.minimum(k, k_start + k_per_split)

    a_tiles = _tiles(a, matrix, (m, k), (row, k_start), (tile[0], tile[2]), 1, a_layout)
    b_tiles = [_tiles(b, matrix, (k, n), (k_start, column), (tile[2], tile[1]), 0, b_layout) for b in bs]
    accumulators = [tl.zeros((tile[0], tile[1]), accumulator) for b in bs]
    for _ in range(a_tiles.whole_tiles()):
        a_tile = a_tiles.load(whole=True)
        accumulators = _multiply(a_tile, [tiles.load(whole=True) for tiles in b_tiles], accumulators, precision)
        a_tiles, b_tiles = a_tiles.next(), [tiles.next() for tiles in b_tiles]
    if a_tiles.remaining() > 0:
        accumulators = _multiply(a_tiles.load(), [tiles.load() for tiles in b_tiles], accumulators, precision)

    store_tile(stage, matrix + tile_coordinates(tile_row, tile_column, m, n, tile), accumulators)
