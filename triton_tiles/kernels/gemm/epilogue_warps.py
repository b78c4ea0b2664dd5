"""A store stage with warps of its own, which run one tile's epilogue while the consumer multiplies the next.

    consumer ──sums, rounded──▶ shared memory ──a few rows at a time──▶ epilogue warps ◀──▶ global memory

A ping-pong overlaps its epilogues too, but its tile of 128×128 costs more power than one of 128×256. There are only two
such warps, beside the producer: with a fourth warpgroup, ptxas has too few registers for a wgmma of 256 columns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...language import StoreStage, store_tile
from ...language.ordering import await_earlier_kernels_if
from ...runtime.frontend import aggregate
from ...runtime.gluon import barrier, reinterpret
from .block_store import coordinates_of
from .chunks import split_columns
from .schedulers import PersistentScheduler, WorkTile
from .shared_memory import make_barriers

EPILOGUE_WARPS, EPILOGUE_REGISTERS = gl.constexpr(2), gl.constexpr(184)  # which leaves the consumer 160
_CHUNK = gl.constexpr(2048)  # elements of each accumulator. With more, two arguments spill.


@aggregate
class SharedSums:
    """Takes a `Storer`'s place in the consumer. It has a tile's buffer for each accumulator."""

    buffers: gl.tuple
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor

    @gluon.jit
    def within(self, work: WorkTile) -> "SharedSums":
        return self

    @gluon.jit
    def fetch(self, matrix: gl.tuple, row: gl.tensor, column: gl.tensor, is_first: gl.tensor) -> gl.tuple:
        return ()

    @gluon.jit
    def store(
        self,
        panels: gl.tuple,
        fetched: gl.tuple,
        matrix: gl.tuple,
        row: gl.tensor,
        column: gl.tensor,
        done: gl.tensor,
        following: gl.tuple,
    ) -> None:
        accumulators = split_columns(panels[0], self.buffers[0].shape[1])
        mbarrier.wait(self.empty.index(0), done & 1 ^ 1)
        for index in gl.static_range(len(accumulators)):
            self.buffers[index].store(accumulators[index].to(self.buffers[index].dtype))
        barrier()
        mbarrier.arrive(self.full.index(0))


@gluon.jit
def make_shared_sums(dtype: gl.constexpr, tile: gl.constexpr, accumulators: gl.constexpr) -> SharedSums:
    layout: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    buffers: gl.tuple = ()
    for _ in gl.static_range(accumulators):
        buffers += (gl.allocate_shared_memory(dtype, [tile[0], tile[1]], layout),)
    return SharedSums(buffers, make_barriers(1), make_barriers(1))


@gluon.jit
def store_tiles(scheduler: PersistentScheduler, sums: SharedSums, stage: StoreStage) -> None:
    """The epilogue warps' work. Eight lanes cover a cache line of a 16-bit type."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [1, EPILOGUE_WARPS], [1, 0])
    rows: gl.constexpr = _CHUNK // scheduler.tile[1]
    shape: gl.constexpr = [scheduler.tile[0] // rows, rows, scheduler.tile[1]]
    chunks, done = [reinterpret(x, x.dtype, shape, x.layout) for x in sums.buffers], 0
    for index in range(scheduler.start, scheduler.end(), scheduler.stride):
        work = scheduler.work_tile(index)
        await_earlier_kernels_if(index == scheduler.start)
        place = work.batch + (work.tile_row, work.tile_column)
        mbarrier.wait(sums.full.index(0), done & 1)
        for chunk in range(shape[0]):
            at = coordinates_of(place, (work.row + chunk * rows, work.column), shape[1:], layout)
            store_tile(stage, at, [each.index(chunk).load(layout) for each in chunks])
        barrier()
        mbarrier.arrive(sums.empty.index(0))
        done += 1
