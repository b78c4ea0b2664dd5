"""Tile schedulers: which tiles of the result a program computes, and over what range of K.

They compute only scalars, so they compile in Triton and in Gluon alike.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...language import StoreStage
from ...language.scheduler import TileScheduler, make_tile_scheduler
from ...runtime.frontend import aggregate, is_none, is_tensor, rearranging, replaced
from .cluster import Cluster, log_size, place_in

_GROUP = tl.constexpr(16)  # rows of tiles. A wave of the largest then covers a square, and reads the least from memory.


@aggregate
class WorkTile:
    """One tile of the result, and the part of K that is summed into it.

    `batch` indexes the result's batch axes and `operand_batch` the operands'. `tile_row` and `tile_column` count tiles;
    `row`, `column`, `k_start` and `k_end` count elements. `k_tiles` is the number of steps of the main loop.
    Nothing is stored from `row_end` or `column_end` on. They are None where only the matrix's edge bounds the tile.
    """

    batch: tl.tuple
    operand_batch: tl.tuple
    tile_row: tl.tensor
    tile_column: tl.tensor
    row: tl.tensor
    column: tl.tensor
    k_start: tl.tensor
    k_end: tl.tensor
    k_tiles: tl.tensor
    row_end: tl.tensor
    column_end: tl.tensor


@rearranging
def clipped(stage: StoreStage, work: WorkTile) -> StoreStage:
    """The store stage, with an extent that ends where the work tile must."""
    *leading, rows, columns = stage.extent
    ends = (
        work.row_end if is_tensor(work.row_end) else rows,
        work.column_end if is_tensor(work.column_end) else columns,
    )
    return replaced(stage, "extent", (*leading, *ends))


@aggregate
class DataParallelScheduler:
    """Gives each program one tile. With a `k_per_split`, batch axis 0 of the result and of the operands divides K."""

    order: TileScheduler
    mnk: tl.tuple
    k_per_split: tl.tensor
    tile: tl.constexpr

    @triton.jit
    def work_tile(self, index: tl.tensor) -> WorkTile:
        m, n, k_end = self.mnk
        batch, tile_row, tile_column = self.order.place(index)
        row, column = tile_row.to(m.dtype) * self.tile[0], tile_column.to(n.dtype) * self.tile[1]
        k_start = 0
        if self.k_per_split is not None:
            k_start = batch[0] * self.k_per_split
            k_end = tl.minimum(k_end, k_start + self.k_per_split)
        k_tiles = (k_end - k_start + self.tile[2] - 1) // self.tile[2]
        return WorkTile(batch, batch, tile_row, tile_column, row, column, k_start, k_end, k_tiles, None, None)


@triton.jit
def make_data_parallel_scheduler(
    batch: tl.tuple, mnk: tl.tuple, k_per_split: tl.tensor, tile: tl.constexpr
) -> DataParallelScheduler:
    return DataParallelScheduler(make_tile_scheduler(mnk[:2], tile, batch), mnk, k_per_split, tile)


class PersistentPartition(NamedTuple):
    """How the persistent scheduler cuts up the product.

    No tile starts past `last_corner`, so one that would overhang the matrix overlaps its neighbour. With `splits_k`,
    batch axis 0 of the result divides K: its first part is `first_k_tiles` steps deep, and each other `k_tiles`.

    Uneven split-K is for tiles that would fill only most of the SMs. The first `long_programs` programs take one long
    first part each, and the others share the short second parts. In an even split, `long_programs` is 0.

    The programs of a `cluster` take a block of tiles. The last row and column of tiles are repeated to fill it.
    Tiles with a `trimmed_width` have that many columns, and not as many as the kernel was compiled for.
    """

    last_corner: tuple[Any, Any]
    first_k_tiles: Any
    k_tiles: Any
    long_programs: Any
    splits_k: bool
    cluster: Any = None  # a `Cluster`
    trimmed_width: Any = None


@triton.jit
def _count(order: TileScheduler, cluster: Cluster) -> tl.tensor:
    return order.count() if is_none(cluster) else order.count() << cluster.log_columns


@aggregate
class PersistentScheduler:
    """Keeps each program on its SM, and gives it the tiles numbered `range(start, end(), stride)`."""

    order: TileScheduler
    partition: PersistentPartition
    start: tl.tensor
    stride: tl.tensor
    own_k_tiles: tl.tensor
    columns: tl.tensor
    tile: tl.constexpr

    @triton.jit
    def end(self) -> tl.tensor:
        return _count(self.order, self.partition.cluster)

    @triton.jit
    def k_tiles(self, index: tl.tensor) -> tl.tensor:
        """The depth of a tile, which a ping-pong consumer needs to skip the other's. `index` may be past the end."""
        return self.own_k_tiles

    @triton.jit
    def work_tile(self, index: tl.tensor) -> WorkTile:
        cluster = self.partition.cluster
        if not is_none(cluster):  # the order has only the first column of each cluster
            row_within, column_within = place_in(cluster)
            index = (index >> log_size(cluster) << cluster.log_rows) + row_within
        batch, tile_row, tile_column = self.order.place(index)
        if tile_row // _GROUP % 2 == 1:  # serpentine, so that a wave across two groups shares its columns
            tile_column = self.order.tile_columns - 1 - tile_column
        if not is_none(cluster):
            tile_column = (tile_column << cluster.log_columns) + column_within
        row = tl.minimum(tile_row * self.tile[0], self.partition.last_corner[0])
        width = self.tile[1] if self.partition.trimmed_width is None else self.partition.trimmed_width
        column = tl.minimum(tile_column * width, self.partition.last_corner[1])
        operand_batch, skipped = batch, 0
        if self.partition.splits_k:
            operand_batch = batch[1:]
            skipped = tl.where(batch[0] == 0, 0, self.partition.first_k_tiles + (batch[0] - 1) * self.partition.k_tiles)
        k_start, k_end = skipped * self.tile[2], (skipped + self.own_k_tiles) * self.tile[2]
        fields = (batch, operand_batch, tile_row, tile_column, row, column, k_start, k_end, self.own_k_tiles)
        if self.partition.trimmed_width is None:
            return WorkTile(*fields, None, None)
        else:
            return WorkTile(*fields, None, tl.minimum(column + width, self.columns))


@triton.jit
def make_persistent_scheduler(
    batch: tl.tuple, extent: tl.tuple, partition: PersistentPartition, tile: tl.constexpr
) -> PersistentScheduler:
    width = tile[1] if partition.trimmed_width is None else partition.trimmed_width
    order = make_tile_scheduler(extent, (tile[0], width), batch, _GROUP)
    if not is_none(partition.cluster):
        log_rows, log_columns = partition.cluster
        down, across = ((order.tile_rows - 1) >> log_rows) + 1, ((order.tile_columns - 1) >> log_columns) + 1
        order = TileScheduler(order.batch, down << log_rows, across, _GROUP)
    is_long = tl.program_id(0) < partition.long_programs
    stride = tl.where(is_long, _count(order, partition.cluster), tl.num_programs(0) - partition.long_programs)
    k_tiles = tl.where(is_long, partition.first_k_tiles, partition.k_tiles)
    return PersistentScheduler(order, partition, tl.program_id(0), stride, k_tiles, extent[1], tile)
