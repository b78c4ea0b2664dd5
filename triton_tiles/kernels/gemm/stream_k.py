"""The stream-K scheduler: the tiles of a last, partial wave are cut along K into an equal share for each program.

The program that reaches a tile's end adds the others' partial sums, always in the same order, and runs the epilogue. It
waits only for programs with lower numbers, which compute that partial sum first. As CUTLASS does, this assumes that the
card starts programs in order.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...runtime.frontend import aggregate, inspecting
from ...runtime.gluon import barrier
from .cluster import log_size
from .schedulers import PersistentPartition, PersistentScheduler, WorkTile, make_persistent_scheduler
from .store_stage import Storer

MOST_SHARES = gl.constexpr(8)  # of a tile, since one program adds them all up
_LOADED_REGISTERS = 64


class StreamK(NamedTuple):
    """Besides `waves` of whole tiles, each cluster takes a `share` of the steps that are left, at most one tile's.

    Each program has room for a tile in `partials`, and an int64 in `flags`.
    """

    whole: PersistentPartition
    waves: Any
    share: Any
    partials: Any
    flags: Any
    most_shares: int = MOST_SHARES.value  # without a constant after `whole`, Triton 3.6 would forget those inside it


@gluon.jit
def _raised(flag: gl.tensor) -> gl.tensor:
    """What a raised flag holds: 64 arbitrary bits, mixed with its address so that no stray copy of them counts.

    Its reader lowers it. So no flag is raised between launches, and new ones need no launch to clear them.
    """
    return flag.to(gl.int64) ^ 0x5D1F_A7C3_9E4B_6281


@gluon.jit
def _await_and_lower(flags: gl.tensor) -> None:
    """Wait until all are raised. Each lane polls its own, so that their trips to memory overlap."""
    text: gl.constexpr = """{
        .reg .pred lowered;
        poll: ld.acquire.gpu.global.b64 $0, [$1]; setp.ne.b64 lowered, $0, $2; @lowered bra poll;
    }"""
    gl.inline_asm_elementwise(text, "=&l,l,l", (flags.to(gl.int64), _raised(flags)), gl.int64, False, 1)
    barrier()
    gl.store(flags, ~_raised(flags))


@gluon.jit
def _partial_pointers(partials: gl.tensor, like: gl.tensor) -> gl.tensor:
    """An order in which each of a warp's accesses is contiguous."""
    rows = gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))[:, None]
    columns = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
    offsets = columns // 8 * (8 * like.shape[0]) + rows * 8 + columns % 8
    return partials + gl.max_contiguous(gl.multiple_of(offsets, (1, 2)), (1, 2))


@gluon.constexpr_function
def _elements(tensors: tuple) -> int:
    return sum(int(x.numel) for x in tensors)


@gluon.constexpr_function
def _loads_at_once(sums: tuple, warps: int) -> int:
    """How many partial sums there are registers for."""
    return min(max(_LOADED_REGISTERS * 32 * warps // _elements(sums), 1), MOST_SHARES.value)


@aggregate
class StreamKScheduler:
    """Numbers a program's own work: its steps from `first` to `last`, the later tile first, and then its whole tiles.

    In that order the producer loads on while a consumer waits for partial sums.
    """

    whole: PersistentScheduler
    stream: StreamK
    first: gl.tensor
    last: gl.tensor
    start: gl.tensor
    stride: gl.tensor

    @gluon.jit
    def shared_tiles(self) -> gl.tensor:
        depth = self.stream.whole.k_tiles
        return gl.where(self.first > self.last, 0, self.last // depth - self.first // depth + 1)

    @gluon.jit
    def end(self) -> gl.tensor:
        return self.shared_tiles() + self.stream.waves

    @gluon.jit
    def work_tile(self, index: gl.tensor) -> WorkTile:
        depth, wave = self.stream.whole.k_tiles, index - self.shared_tiles()
        cluster = 1 << log_size(self.stream.whole.cluster)
        shared = self.last // depth - index
        number = self.stream.waves * gl.num_programs(0) + shared * cluster + (gl.program_id(0) & (cluster - 1))
        work = self.whole.work_tile(gl.where(wave < 0, number, wave * gl.num_programs(0) + gl.program_id(0)))
        start = gl.where(wave < 0, gl.maximum(self.first - shared * depth, 0), 0)
        end = gl.where(wave < 0, gl.minimum(self.last + 1 - shared * depth, depth), depth)
        place = (work.batch, work.operand_batch, work.tile_row, work.tile_column, work.row, work.column)
        step: gl.constexpr = self.whole.tile[2]
        return WorkTile(*place, start * step, end * step, end - start, work.row_end, work.column_end)

    @gluon.jit
    def publish(self, sums: gl.tuple) -> None:
        partials = self.stream.partials + gl.program_id(0) * _elements(sums)
        for index in gl.static_range(len(sums)):
            gl.store(_partial_pointers(partials + _elements(sums[:index]), sums[index]), sums[index])
        barrier()
        flag = self.stream.flags + gl.program_id(0)
        gl.atomic_xchg(flag, _raised(flag), sem="release")

    @gluon.jit
    def fixup(self, work: WorkTile, sums: gl.tuple) -> gl.tuple:
        """Add what the programs before this one have summed of the tile."""
        count = gl.cdiv(work.k_start // self.whole.tile[2], self.stream.share)
        if count > 0:
            others = gl.arange(0, self.stream.most_shares, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
            _await_and_lower(self.stream.flags + self.earlier_program(others, count))
        at_once: gl.constexpr = _loads_at_once(sums, gl.num_warps())
        for first in range(0, count, at_once):
            for other in gl.static_range(at_once):
                partials = self.stream.partials + self.earlier_program(first + other, count) * _elements(sums)
                added: gl.tuple = ()
                for index in gl.static_range(len(sums)):
                    pointers = _partial_pointers(partials + _elements(sums[:index]), sums[index])
                    added += (sums[index] + gl.load(pointers, first + other < count, 0, cache_modifier=".cg"),)
                sums = added
        return sums

    @gluon.jit
    def earlier_program(self, number: gl.tensor, count: gl.tensor) -> gl.tensor:
        """One of the `count` before this one that share its tile, the nearest first. Later numbers repeat the last."""
        return gl.program_id(0) - (gl.minimum(number + 1, count) << log_size(self.stream.whole.cluster))


is_stream_k = inspecting(lambda scheduler: isinstance(scheduler, StreamKScheduler))


@gluon.jit
def store_or_publish(
    scheduler: StreamKScheduler, work: WorkTile, storer: Storer, sums: gl.tuple, fetched: gl.tuple, done: gl.tensor
) -> None:
    """In place of `Storer.store`, which only the program that has reached the tile's end calls."""
    if work.k_end == scheduler.stream.whole.k_tiles * scheduler.whole.tile[2]:
        storer.store(scheduler.fixup(work, sums), fetched, work.batch, work.row, work.column, done)
    else:
        scheduler.publish(sums)
        storer.skip(done)


@gluon.jit
def make_stream_k_scheduler(batch: gl.tuple, extent: gl.tuple, stream: StreamK, tile: gl.constexpr) -> StreamKScheduler:
    whole = make_persistent_scheduler(batch, extent, stream.whole, tile)
    log_programs = log_size(stream.whole.cluster)
    steps = ((whole.end() - stream.waves * gl.num_programs(0)) >> log_programs) * stream.whole.k_tiles
    first = (gl.program_id(0) >> log_programs) * stream.share
    last = gl.minimum(first + stream.share, steps) - 1
    return StreamKScheduler(whole, stream, first, last, gl.to_tensor(0), gl.to_tensor(1))
