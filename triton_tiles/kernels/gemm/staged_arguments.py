"""The arguments of an epilogue that TMA brings into shared memory, a whole tile ahead of their use.

A ping-pong's consumers are in their store stages at different times, so one set of buffers serves both. As a consumer
is done with a chunk, it loads that chunk of the following tile, which is the other's.

    consumer 0   main loop 0 │ store 0, load 1 │ main loop 2     │ store 2, load 3
    consumer 1               │ main loop 1     │ store 1, load 2 │ main loop 3
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ...runtime.frontend import aggregate, length
from ...runtime.gluon import barrier, tma_load
from .chunks import fill_chunk
from .shared_memory import block_at, bytes_of, make_barriers
from .staging import Staging, allocate_blocks, as_matrix
from .wgmma import accumulator_layout


@gluon.constexpr_function
def _blocks(table_blocks: tuple, index: int, chunks: int) -> int:
    """In an argument's buffer."""
    return table_blocks[index] if index < len(table_blocks) else chunks


@aggregate
class StagedArguments:
    """As one `consumer` sees them. Buffers that are handed on have a barrier for each consumer and chunk.

    A tile's `corner` is its matrix, its row and its column.
    """

    staging: Staging
    buffers: gl.tuple
    arrived: gl.shared_memory_descriptor
    chunks: gl.constexpr
    consumer: gl.constexpr

    @gluon.jit
    def for_consumer(self, consumer: gl.constexpr) -> "StagedArguments":
        return StagedArguments(self.staging, self.buffers, self.arrived, self.chunks, consumer)

    @gluon.jit
    def load(self, index: gl.constexpr, corner: gl.tuple, block: gl.constexpr, arrived: gl.tensor) -> None:
        matrix, row, column = corner
        source = self.staging.arguments[index]
        if index < len(self.staging.table_blocks):
            column = block * source.block_shape[-1]
        else:
            column += block * self.staging.chunk_columns
        at = (column, row) if self.staging.transposed else (row, column)
        tma_load(source, block_at(source, matrix, *at), arrived, self.buffers[index].index(block))

    @gluon.jit
    def load_chunk(self, corner: gl.tuple, chunk: gl.constexpr, consumer: gl.constexpr) -> None:
        """Into buffers that are handed on. No warp and no TMA store may still be reading that chunk."""
        arrived = self.arrived.index(consumer * self.chunks + chunk)
        mbarrier.expect(arrived, bytes_of(self.buffers) // self.chunks)
        for index in gl.static_range(len(self.buffers)):
            self.load(index, corner, chunk, arrived)

    @gluon.jit
    def fetch(self, corner: gl.tuple, is_first: gl.tensor) -> None:
        """Before a main loop, start loading its tile's, unless the other consumer does."""
        if self.staging.hands_on:
            if is_first:
                for chunk in gl.static_range(self.chunks):
                    self.load_chunk(corner, chunk, self.consumer)
        elif len(self.buffers) > 0:
            fence_async_shared()
            barrier()  # every warp has read the last tile's
            mbarrier.expect(self.arrived.index(0), bytes_of(self.buffers))
            for index in gl.static_range(len(self.buffers)):
                for block in gl.static_range(_blocks(self.staging.table_blocks, index, self.chunks)):
                    self.load(index, corner, block, self.arrived.index(0))

    @gluon.jit
    def wait(self, chunk: gl.constexpr, done: gl.tensor) -> None:
        """Until a chunk has arrived. This consumer has stored `done` tiles."""
        if self.staging.hands_on:
            mbarrier.wait(self.arrived.index(self.consumer * self.chunks + chunk), done & 1)
        elif len(self.buffers) > 0 and chunk == 0:
            mbarrier.wait(self.arrived.index(0), done & 1)

    @gluon.jit
    def read(self, chunk: gl.constexpr) -> gl.tuple:
        """A chunk of each."""
        width: gl.constexpr = self.staging.chunk_columns
        values: gl.tuple = ()
        for index in gl.static_range(len(self.buffers)):
            if index < len(self.staging.table_blocks):
                pieces: gl.tuple = ()
                for block in gl.static_range(self.staging.table_blocks[index]):
                    pieces += (self.read_block(index, block),)
                values += (fill_chunk(pieces, width),)
            else:
                values += (self.read_block(index, chunk),)
        return values

    @gluon.jit
    def read_block(self, index: gl.constexpr, block: gl.constexpr) -> gl.tensor:
        matrix = as_matrix(self.buffers[index], block, self.staging.transposed)
        return matrix.load(accumulator_layout(matrix.shape[1], gl.num_warps()))


@gluon.jit
def make_staged_arguments(staging: Staging, chunks: gl.constexpr) -> StagedArguments:
    buffers: gl.tuple = ()
    for index in gl.static_range(length(staging.arguments)):
        buffers += (allocate_blocks(staging.arguments[index], _blocks(staging.table_blocks, index, chunks)),)
    arrived = make_barriers(2 * chunks if staging.hands_on else 1) if len(buffers) > 0 else 0
    return StagedArguments(staging, buffers, arrived, chunks, 0)
