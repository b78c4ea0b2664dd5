"""Kernels written as an author would write them, and launched with `kernel[grid](...)`."""

import pytest
import triton
import triton.language as tl

from tests.support import HAS_GPU
from triton_tiles import language as tiles

launches = pytest.mark.skipif(
    not (HAS_GPU or triton.knobs.runtime.interpret), reason="test_environments.py runs it under TRITON_INTERPRET=1"
)


@triton.jit
def numbered(shape: tl.constexpr):
    size: tl.constexpr = tl.zeros(shape, tl.int32).numel
    return tl.arange(0, size).reshape(shape)


@triton.jit
def move_block(
    source,
    seen,
    target,
    shape,
    strides,
    offsets,
    step,
    block: tl.constexpr,
    axes: tl.constexpr,
    padding: tl.constexpr,
    ours: tl.constexpr,
):
    """The same lines under both prefixes."""
    if ours:
        window = tiles.advance(tiles.make_block_ptr(source, shape, strides, offsets, block, axes), step)
        values = tiles.load(window, boundary_check=axes, padding_option=padding)
        window = tiles.make_block_ptr(target, shape, strides, offsets, block, axes).advance(step)
        tiles.store(window, (values + 1).to(window.dtype.element_ty), boundary_check=axes)
    else:
        window = tl.advance(tl.make_block_ptr(source, shape, strides, offsets, block, axes), step)
        values = tl.load(window, boundary_check=axes, padding_option=padding)
        window = tl.make_block_ptr(target, shape, strides, offsets, block, axes).advance(step)
        tl.store(window, (values + 1).to(window.dtype.element_ty), boundary_check=axes)
    tl.store(seen + numbered(block), values)


@triton.jit
def running_sums(source, target, size):
    """Bare numbers for a vector, keywords, cache hints, and ordinary pointers under the same prefix."""
    window = tiles.make_block_ptr(base=source, shape=size, strides=1, offsets=0, block_shape=16, order=0)
    total = tl.zeros((16,), tl.float32)
    for _ in range(tl.cdiv(size, 16)):
        total += tiles.load(window, boundary_check=(0,), padding_option="zero", cache_modifier=".cg")
        window = tiles.advance(window, [16])
    lanes = tl.arange(0, 16)
    total += tiles.load(target + lanes, mask=lanes < 4, other=0.0, eviction_policy="evict_first")
    tiles.store(target + lanes, total, lanes < 12)


@triton.jit
def misuse(source, mistake: tl.constexpr):
    window = tiles.make_block_ptr(source, (8, 8), (8, 1), (0, 0), (8, 8), (1, 0))
    if mistake == "has 2 axes":
        tiles.load(window, boundary_check=(2,))
    if mistake == "padding_option must be":
        tiles.load(window, boundary_check=(0,), padding_option="one")
    if mistake == "needs a floating-point type":
        tiles.load(window, boundary_check=(0,), padding_option="nan")
    if mistake == "not mask or other":
        tiles.load(window, tl.arange(0, 8) < 3)
    if mistake == "one offset for each axis":
        tiles.advance(window, (8,))
    if mistake == "the same length":
        tiles.make_block_ptr(source, (8, 8), (1,), (0, 0), (8, 8), (1, 0))
    if mistake == "residue must be":
        tiles.make_tile_iterator(source, (8, 8), (8, 1), (0, 0), (8, 8), 0, residue="middle")
    if mistake == "overhang must be":
        tiles.make_tile_iterator(source, (8, 8), (8, 1), (0, 0), (8, 8), 0, overhang="end, end, end")
    if mistake == "more axes than the extent":
        tiles.make_tile_iterator(source, (8,), (1,), (0,), (8, 8), 0)
    if mistake == "whose tile is ()":
        tiles.make_tile_iterator(source, (8, 8), (8, 1), (0, 0), (8, 8), 0).load_halo(1, 1, access_size=2)
    if mistake == "five matrix layouts":
        tiles.make_tile_iterator(source, (8, 8), 8, (0, 0), (8, 8), 0, layout="rows")


@triton.jit
def walk(
    source,
    offsets,
    masks,
    values,
    extent,
    stride,
    offset,
    shift,
    tile: tl.constexpr,
    advance_rank: tl.constexpr,
    layout: tl.constexpr,
    residue: tl.constexpr,
):
    """Records each tile's offsets, mask and values."""
    it = tiles.make_tile_iterator(source, extent, stride, offset, tile, advance_rank, layout, residue)
    it = it.add_pointer_offset(shift)
    for step in range(it.tiles()):
        record = step * tile[0] * tile[1] + numbered(tile)
        tl.store(offsets + record, (it.pointers().to(tl.int64) - source.to(tl.int64)) // 4)
        tl.store(masks + record, it.get_mask())
        tl.store(values + record, it.load(other=-1))
        it = it.next()


@triton.jit
def steer_masks(source, masks, rows, columns, stop):
    """A 4 × 8 tile walks to the right. Records the mask after each change."""
    it, record = tiles.make_tile_iterator(source, (rows, columns), (64, 1), (0, 0), (4, 8), 1), numbered((4, 8))
    tl.store(masks + record, it.enable_mask().get_mask())
    tl.store(masks + 32 + record, it.enable_mask().next().get_mask())
    tl.store(masks + 64 + record, it.clear_mask().next().get_mask())
    tl.store(masks + 96 + record, it.set_mask(record % 3 == 0).get_mask())
    tl.store(masks + 128 + record, it.set_mask(record % 3 == 0).next().get_mask())
    for step in range(it.tiles()):
        it = it.clear_mask(step == stop)
        it.store(tl.full((4, 8), 1, tl.int32))
        it = it.next()


@triton.jit
def gather_rows(source, index, target, rows, columns, stride):
    """Walks along 8 rows that an index chooses, 4 columns at a time."""
    chosen = tl.load(index + tl.arange(0, 8))[:, None]
    it = tiles.make_tile_iterator(source, (rows, columns), (stride, 1), (chosen, 0), (1, 4), 1)
    for step in range(it.tiles()):
        tl.store(target + step * 32 + numbered((8, 4)), it.load(other=-1))
        it = it.next()


@triton.jit
def load_neighbour(source, target, extent, stride, offset, distance, axis: tl.constexpr, shift: tl.constexpr):
    it = tiles.make_tile_iterator(source, extent, (stride, 1), offset, (4, 8), 0, overhang="end").advance(distance)
    tl.store(target + numbered((4, 8)), it.load_halo(axis, shift, other=-1))


@triton.jit
def load_pairs(source, target, size, shift: tl.constexpr):
    """Each of 8 lanes has its own even position, and loads two elements near it."""
    it = tiles.make_tile_iterator(source, (size,), (1,), (2 * tl.arange(0, 8)[:, None],), (), 0, overhang="none")
    tl.store(target + numbered((8, 2)), it.load_halo(0, shift, other=-1, access_size=2))


@triton.jit
def record_mask(masks, overhang: tl.constexpr):
    """The tile passes every side of its 2 × 4 extent."""
    it = tiles.make_tile_iterator(masks, (2, 4), (8, 1), (-1, -2), (4, 8), 0, overhang=overhang)
    tl.store(masks + numbered((4, 8)), it.get_mask())


@triton.jit
def list_tiles(places, batch, m, n, group: tl.constexpr):
    scheduler = tiles.make_tile_scheduler((m, n), (16, 32), (batch,), group)
    for tile in range(tl.program_id(0), scheduler.count(), tl.num_programs(0)):
        matrix, row, column = scheduler.place(tile)
        tl.store(places + 3 * tile, matrix[0])
        tl.store(places + 3 * tile + 1, row)
        tl.store(places + 3 * tile + 2, column)


@triton.jit
def scale_and_shift(acc, scale, bias):
    y = acc * scale + bias
    return y, y


@triton.jit
def outer_product(u, v, m, n, stage):
    """The host describes the store stage. A tile spans whole rows, so it can reduce them."""
    _, row, _ = tiles.make_tile_scheduler((m, n), (16, 32)).place(tl.program_id(0))
    rows, columns = row * 16 + tl.arange(0, 16)[:, None], tl.arange(0, 32)[None, :]
    tiles.store_tile(stage, (rows, columns), (tl.load(u + rows, rows < m) * tl.load(v + columns, columns < n),))


def outer_product_stage(y, peaks, scale, bias):
    arguments = (tiles.View(scale, (None, None)), tiles.View(bias, (None, 1)))
    results = (
        tiles.Result(tiles.View(y, y.stride())),
        tiles.Result(tiles.View(peaks, (1, None)), tl.constexpr("amax")),
    )
    return tiles.StoreStage(tuple(y.shape), scale_and_shift, arguments, results)
