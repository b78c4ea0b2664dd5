"""The store stage in Gluon. It works through a tile in chunks of columns, which keeps registers and buffers small.

Full-size tensors that TMA can address pass through shared memory. All else is the portable store stage's work.
A load from global memory in mid-store would stall the consumer for a microsecond, so arguments are fetched before the
main loop wherever there is room to hold them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ...language import Result, StoreStage, View
from ...language.reductions import combine
from ...language.store_stage import reduce_tile
from ...language.view import read, write
from ...runtime.frontend import aggregate, inspecting, is_none, is_tuple, length
from ...runtime.gluon import barrier, reinterpret, tma_store
from .block_store import coordinates_of, is_transposed, store_blocks, write_column
from .chunks import cut_into_chunks, split_columns, split_rows
from .schedulers import WorkTile, clipped
from .shared_memory import ragged_block_at, stacked
from .staged_arguments import StagedArguments, make_staged_arguments
from .staging import Staging, allocate_blocks, allocate_vector, as_matrix, is_vector, vector_size
from .wgmma import accumulator_layout


@gluon.constexpr_function
def _coalesced_layout(columns: int, warps: int, transposed: bool) -> gl.BlockedLayout:
    if transposed:
        return gl.BlockedLayout([1, 1], [32, 1], [1, warps], [0, 1])
    lanes = min(columns, 32)
    return gl.BlockedLayout([1, 1], [32 // lanes, lanes], [warps, 1], [1, 0])


@inspecting
def _is_full_size(result: Result) -> bool:
    return is_none(result.reduction) and not is_tuple(result.view.strides[-1])


@aggregate
class Storer:
    """One consumer's store stage, for tiles of `rows` by `chunks` chunks."""

    stage: StoreStage
    staging: Staging
    arguments: StagedArguments
    vector_buffers: gl.tuple
    result_buffers: gl.tuple
    rows: gl.constexpr
    chunks: gl.constexpr

    @gluon.jit
    def within(self, work: WorkTile) -> "Storer":
        """The storer for one work tile, which may end before the matrix does."""
        buffers = (self.arguments, self.vector_buffers, self.result_buffers)
        return Storer(clipped(self.stage, work), self.staging, *buffers, self.rows, self.chunks)

    @gluon.jit
    def in_memory(self, row: gl.tensor, column: gl.tensor) -> gl.tuple:
        return (column, row) if self.staging.transposed else (row, column)

    @gluon.jit
    def padded(self, column: gl.tensor) -> gl.tensor:
        """The store stage's column, for the product's column at which a chunk starts."""
        if self.staging.filled_columns < self.staging.chunk_columns:
            column = column // self.staging.filled_columns * self.staging.chunk_columns
        return column

    @gluon.jit
    def unpadded(self, column: gl.tensor) -> gl.tensor:
        if self.staging.filled_columns < self.staging.chunk_columns:
            column = column // self.staging.chunk_columns * self.staging.filled_columns
        return column

    @gluon.jit
    def place(self, matrix: gl.tuple, row: gl.tensor, column: gl.tensor) -> gl.tuple:
        """The store stage's coordinates up to those of the elements."""
        width = self.staging.span * self.staging.chunk_columns
        if self.staging.trimmed_width is not None:
            width = self.staging.trimmed_width
        return matrix + (row // self.rows, column // width)

    @gluon.jit
    def coordinates(self, matrix: gl.tuple, row: gl.tensor, column: gl.tensor, layout: gl.constexpr) -> gl.tuple:
        """The store stage's coordinates for the chunk that starts at `column`."""
        shape: gl.constexpr = (self.rows, self.staging.chunk_columns)
        return coordinates_of(self.place(matrix, row, column), (row, column), shape, layout)

    @gluon.jit
    def fetch(self, matrix: gl.tuple, row: gl.tensor, column: gl.tensor, is_first: gl.tensor = False) -> gl.tuple:
        """Start loading the tile's arguments. Those that stay in registers meanwhile are returned.

        A ping-pong says whether the tile `is_first` in its program.
        """
        column = self.padded(column)
        self.arguments.fetch((matrix, row, column), is_first)
        return [self.fetch_small(view, matrix, row, column) for view in self.stage.arguments]

    @gluon.jit
    def fetch_small(self, view: View, matrix: gl.tuple, row: gl.tensor, column: gl.tensor) -> gl.tensor:
        if view.strides[-1] is None:  # one value for each row or for all, in each span
            layout: gl.constexpr = accumulator_layout(self.staging.chunk_columns, gl.num_warps())
            found: gl.tuple = ()
            for chunk in gl.static_range(0, 1 if view.strides[-3] is None else self.chunks, self.staging.span):
                at = self.coordinates(matrix, row, column + chunk * self.staging.chunk_columns, layout)
                found += (read(view, at, self.stage.extent),)
            return found
        elif is_vector(view):  # spread over the lanes, they take a register or two
            size: gl.constexpr = vector_size(self.chunks * self.staging.chunk_columns)
            columns = column + gl.arange(0, size, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
            return read(view, matrix + (row, column, row, columns), self.stage.extent)
        else:
            return 0

    @gluon.jit
    def share_vectors(self, fetched: gl.tuple) -> None:
        """Before any argument is loaded, which would have to stay in registers across the barrier."""
        for index in gl.static_range(len(fetched)):
            if is_vector(self.stage.arguments[index]):
                self.vector_buffers[index].store(fetched[index].to(self.vector_buffers[index].dtype))
                barrier()

    @gluon.jit
    def argument(self, index: gl.constexpr, fetched: gl.tensor, chunk: gl.constexpr, at: gl.tuple) -> gl.tensor:
        """A chunk of an argument that TMA does not move."""
        width: gl.constexpr = self.staging.chunk_columns
        if self.stage.arguments[index].strides[-1] is None:
            return fetched[chunk // self.staging.span % len(fetched)]
        elif is_vector(self.stage.arguments[index]):
            layout: gl.constexpr = gl.SliceLayout(0, accumulator_layout(width, gl.num_warps()))
            return self.vector_buffers[index].slice(chunk * width, width).load(layout)[None, :]
        else:
            return read(self.stage.arguments[index], at, self.stage.extent)

    @gluon.jit
    def load_prefetched(self, matrix: gl.tuple, row: gl.tensor, column: gl.tensor) -> gl.tuple:
        at = self.coordinates(matrix, row, column, accumulator_layout(self.staging.chunk_columns, gl.num_warps()))
        return [read(view, at, self.stage.extent) for view in self.stage.arguments[: self.staging.prefetched]]

    @gluon.jit
    def skip(self, done: gl.tensor) -> None:
        """Leave the buffers as `store` would, for a tile that was fetched and that another program stores."""
        self.arguments.wait(0, done)
        tma.store_wait(0)

    @gluon.jit
    def store(
        self,
        panels: gl.tuple,
        fetched: gl.tuple,
        matrix: gl.tuple,
        row: gl.tensor,
        column: gl.tensor,
        done: gl.tensor,
        following: gl.tuple = None,
    ) -> None:
        """Run the epilogue on a tile's accumulators, and store its results. This consumer has stored `done` tiles.

        A ping-pong gives the program's `following` work tile, and whether there is one.
        """
        width: gl.constexpr = self.staging.chunk_columns
        layout: gl.constexpr = accumulator_layout(width, gl.num_warps())
        totals: gl.tuple = ()
        held: gl.tuple = ()
        if panels[0].shape[0] > self.rows:  # a swapped pair of weights, one above the other
            panels = [split_rows(panel)[0] for panel in panels] + [split_rows(panel)[1] for panel in panels]
        chunks, column = cut_into_chunks(panels, self.staging.filled_columns, width), self.padded(column)
        self.share_vectors(fetched)
        ahead: gl.tuple = ()
        for chunk in gl.static_range(self.staging.lookahead):
            ahead += (self.load_prefetched(matrix, row, column + chunk * width),)
        for chunk in gl.static_range(self.chunks):
            self.arguments.wait(chunk, done)
            if chunk + self.staging.lookahead < self.chunks:
                ahead += (self.load_prefetched(matrix, row, column + self.staging.lookahead * width),)
            # A gated pair has twice the chunks: the first weight's, and then the second's.
            inputs = chunks[chunk :: self.chunks]
            inputs += self.arguments.read(chunk)
            inputs += ahead[chunk]
            for index in gl.static_range(self.staging.prefetched, len(fetched)):
                inputs += (self.argument(index, fetched[index], chunk, self.coordinates(matrix, row, column, layout)),)
            values = self.stage.epilogue(*inputs)
            self.store_staged(values, matrix, row, column, done, chunk)
            totals = self.store_unstaged(values, totals, matrix, row, column, chunk)
            if length(self.stage.blocks) > 0:
                like, place = gl.zeros((self.rows, width), gl.int1, layout), self.place(matrix, row, column)
                held = store_blocks(self.stage, place, (row, column), held + (values,), like, self.staging.span)
            if self.staging.hands_on:
                self.hand_on(chunk, *following)
            column += width

    @gluon.jit
    def hand_on(self, stored: gl.constexpr, following: WorkTile, exists: gl.tensor) -> None:
        """After a chunk is `stored`, load the following tile's arguments into the buffers that are now free.

        TMA has read all chunks but the last `slots`. After the tile's last chunk, it is worth waiting for those.
        """
        if len(self.result_buffers) == 0:  # `store_staged` has not had the warps meet
            fence_async_shared()
            barrier()
        end: gl.constexpr = self.chunks if stored == self.chunks - 1 else stored - self.staging.slots + 1
        corner = (following.batch, following.row, following.column)
        if exists:
            for chunk in gl.static_range(stored - self.staging.slots, end):
                if chunk > stored - self.staging.slots:
                    tma.store_wait((stored - chunk) * len(self.result_buffers))
                    barrier()
                if chunk >= 0:
                    self.arguments.load_chunk(corner, chunk, 1 - self.arguments.consumer)

    @gluon.jit
    def store_staged(
        self,
        values: gl.tuple,
        matrix: gl.tuple,
        row: gl.tensor,
        column: gl.tensor,
        done: gl.tensor,
        chunk: gl.constexpr,
    ) -> None:
        """Store a chunk's results by TMA, block by block."""
        count: gl.constexpr = len(self.result_buffers)
        if count > 0:
            layout: gl.constexpr = accumulator_layout(self.staging.chunk_columns, gl.num_warps())
            shaped = gl.zeros((self.rows, self.staging.chunk_columns), gl.int1, layout)
            width: gl.constexpr = self.staging.block_columns
            blocks = [split_columns(gl.broadcast(value, shaped)[0], width) for value in values[:count]]
            blocks, column = [each[: self.staging.filled_columns // width] for each in blocks], self.unpadded(column)
            left_over: gl.constexpr = self.chunks * len(blocks[0]) % self.staging.slots  # by each tile; mostly none
            for block in gl.static_range(len(blocks[0])):
                slot = (done * left_over + chunk * len(blocks[0]) + block) % self.staging.slots
                at = matrix + self.in_memory(row, column + block * width)
                if self.staging.ragged_rows:
                    end = self.stage.extent[-1 if self.staging.transposed else -2]
                    at = ragged_block_at(self.staging.results[0], at[-2], end, at[-1])
                tma.store_wait((self.staging.slots - 1) * count)
                barrier()
                slots = [slot if argument is None else chunk for argument in self.staging.reused]
                for index in gl.static_range(count):
                    matrix_block = as_matrix(
                        self.result_buffers[index],
                        slots[index],
                        self.staging.transposed != self.staging.crosswise[index],
                    )
                    matrix_block.store(blocks[index][block])
                fence_async_shared()
                barrier()
                for index in gl.static_range(count):
                    buffer = self.result_buffers[index].index(slots[index])
                    if len(self.staging.last_results) > 0 and chunk == self.chunks - 1 and block == len(blocks[0]) - 1:
                        tma_store(self.staging.last_results[index], at, buffer)
                    elif self.staging.crosswise[index]:
                        tma_store(self.staging.results[index], at[:-2] + (at[-1], at[-2]), buffer)
                    else:
                        tma_store(self.staging.results[index], at, buffer)

    @gluon.jit
    def coalesced(self, x: gl.tensor, view: View, matrix: gl.tuple, row: gl.tensor, column: gl.tensor) -> gl.tuple:
        """A chunk and its coordinates, with neighbouring lanes at neighbouring addresses of the view."""
        layout: gl.constexpr = _coalesced_layout(self.staging.chunk_columns, gl.num_warps(), is_transposed(view))
        return gl.convert_layout(x, layout), self.coordinates(matrix, row, column, layout)

    @gluon.jit
    def store_unstaged(
        self,
        values: gl.tuple,
        totals: gl.tuple,
        matrix: gl.tuple,
        row: gl.tensor,
        column: gl.tensor,
        chunk: gl.constexpr,
    ) -> gl.tuple:
        """A reduction along the rows is carried from chunk to chunk in `totals`, and written after the last."""
        in_place: gl.constexpr = accumulator_layout(self.staging.chunk_columns, gl.num_warps())
        carried: gl.tuple = ()
        for index in gl.static_range(length(self.stage.results)):
            value = values[len(self.result_buffers) + index]
            if _is_full_size(self.stage.results[index]) and len(value.shape) > 0:
                # In wgmma's layout a warp's store would touch eight rows.
                value, at = self.coalesced(value, self.stage.results[index].view, matrix, row, column)
            else:
                at = self.coordinates(matrix, row, column, in_place)
            value = reduce_tile(self.stage.results[index], at, self.stage.extent, value)
            if self.stage.results[index].view.strides[-1] is not None:
                write(self.stage.results[index].view, at, self.stage.extent, value)
            else:
                if chunk % self.staging.span > 0:
                    value = combine(totals[index], value, self.stage.results[index].reduction)
                if (chunk + 1) % self.staging.span == 0:
                    write_column(self.stage.results[index].view, at, self.stage.extent, value)
            carried += (value,)
        return carried


@gluon.jit
def _result_buffer(arguments: StagedArguments, index: gl.constexpr) -> gl.shared_memory_descriptor:
    descriptor = arguments.staging.results[index]
    if arguments.staging.reused[index] is None:
        return allocate_blocks(descriptor, arguments.staging.slots)
    else:
        shape: gl.constexpr = stacked(arguments.chunks, descriptor.block_shape)
        buffer = arguments.buffers[arguments.staging.reused[index]]
        return reinterpret(buffer, descriptor.dtype, shape, descriptor.layout)


@gluon.jit
def make_storers(
    stage: StoreStage, staging: Staging, rows: gl.constexpr, columns: gl.constexpr, count: gl.constexpr
) -> gl.tuple:
    chunks: gl.constexpr = columns // staging.filled_columns
    storers: gl.tuple = ()
    for consumer in gl.static_range(count):
        if staging.hands_on and consumer > 0:
            arguments = storers[0].arguments.for_consumer(consumer)
        else:
            arguments = make_staged_arguments(staging, chunks)
        vectors = [allocate_vector(view, chunks * staging.chunk_columns) for view in stage.arguments]
        results: gl.tuple = ()
        for index in gl.static_range(length(staging.results)):
            results += (_result_buffer(arguments, index),)
        storers += (Storer(stage, staging, arguments, vectors, results, rows, chunks),)
    return storers
