"""Matrix multiply on predicated iterators: any strides, any GPU, and the interpreter."""

from typing import Any

import triton
import triton.language as tl

from ...language import StoreStage, View, store_tile
from ...runtime.frontend import length, select
from .concatenation import segment_of, within_segment
from .parts import Parts
from .schedulers import WorkTile, clipped


@triton.jit
def _b_tiles(
    parts: Parts, bs: tl.tuple, n: tl.tensor, work: WorkTile, tile: tl.constexpr, layout: tl.constexpr
) -> list[Any]:
    return [parts.make_b_tiles(b, work, n, tile, layout) for b in bs]


@triton.jit
def portable_gemm(
    a: View,
    bs: tl.tuple,
    segments: tl.tuple,
    batch: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    partition: tl.tensor,
    stage: StoreStage,
    tile: tl.constexpr,
    accumulator: tl.constexpr,
    precision: tl.constexpr,
    a_layout: tl.constexpr,
    b_layout: tl.constexpr,
    parts: Parts,
) -> None:
    """Multiply one work tile per program, with an accumulator for each of `bs`. Only the last step of K is masked."""
    work = parts.make_scheduler(batch, (m, n, k), partition, tile).work_tile(tl.program_id(0))
    a_tiles = parts.make_a_tiles(a, work, m, tile, a_layout)
    if length(segments) > 0:
        number, local = segment_of(work, segments), within_segment(work, segments)
        # Assigning the operands to a name would make tensors of a quantised weight's constants.
        b_tiles = _b_tiles(parts, *select(number, [each.operands for each in segments]), local, tile, b_layout)
    else:
        b_tiles = _b_tiles(parts, bs, n, work, tile, b_layout)

    sums = [tl.zeros((tile[0], tile[1]), accumulator) for b in bs]
    for _ in range(a_tiles.whole_tiles()):
        sums = parts.mma(a_tiles.load(whole=True), [tiles.load(whole=True) for tiles in b_tiles], sums, precision)
        a_tiles, b_tiles = a_tiles.next(), [tiles.next() for tiles in b_tiles]
    if a_tiles.remaining() > 0:
        sums = parts.mma(a_tiles.load(), [tiles.load() for tiles in b_tiles], sums, precision)

    rows, columns = work.row + tl.arange(0, tile[0])[:, None], work.column + tl.arange(0, tile[1])[None, :]
    place = (work.row // tile[0], work.column // tile[1])  # a grouped product's work tiles count from their group
    store_tile(clipped(stage, work), work.batch + place + (rows, columns), sums)
