"""Persistent, warp-specialised matrix multiply: one warp feeds the pipeline, and teams of warps multiply and store."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma_wait

from ...language import StoreStage, make_tile_scheduler
from ...language.ordering import await_earlier_kernels
from ...language.scheduler import TileScheduler
from ...runtime.frontend import aggregate
from ...runtime.gluon import barrier
from .pipeline import Panel, Pipeline, make_barriers, make_ring
from .store_stage import Staging, Storer, make_storer

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = gl.constexpr(40), gl.constexpr(232)
_GROUP = gl.constexpr(16)  # rows of tiles. A wave of the largest then covers a square, and reads the least from memory.


class Schedule(NamedTuple):
    """Compile-time choices. With `splits_k`, batch axis 0 divides K; `promotes` picks the accurate loop for fp8."""

    tile: tuple[int, int, int]
    stages: int
    teams: int
    splits_k: bool
    promotes: bool


class Depth(NamedTuple):
    """Steps along K: in the first of its parts, and in each other.

    Where the tiles would fill only most of the multiprocessors, the first `leaders` programs take one long first part
    each, and the other programs share the short second parts. Otherwise there are no leaders, and all parts are alike.
    """

    first_steps: Any
    steps: Any
    leaders: Any


@aggregate
class Work:
    """A program's share of the tiles: every `stride`-th from its own number on, each `steps` steps deep.

    No tile starts past `last_corner`, so one that would overhang the matrix overlaps its neighbour.
    """

    scheduler: TileScheduler
    last_corner: gl.tuple
    stride: gl.tensor
    steps: gl.tensor
    depth: Depth
    schedule: Schedule

    @gluon.jit
    def corner(self, number: gl.tensor) -> gl.tuple:
        matrix, row, column = self.scheduler.place(number)
        if row // _GROUP % 2 == 1:  # to and fro, so that a wave across two groups shares its columns
            column = self.scheduler.tile_columns - 1 - column
        tile: gl.constexpr = self.schedule.tile
        return matrix, gl.minimum(row * tile[0], self.last_corner[0]), gl.minimum(column * tile[1], self.last_corner[1])


@gluon.jit
def _share_out(scheduler: TileScheduler, last_corner: gl.tuple, depth: Depth, schedule: Schedule) -> Work:
    leads = gl.program_id(0) < depth.leaders
    stride = gl.where(leads, scheduler.count(), gl.num_programs(0) - depth.leaders)
    return Work(scheduler, last_corner, stride, gl.where(leads, depth.first_steps, depth.steps), depth, schedule)


@gluon.jit
def _produce(work: Work, pipeline: Pipeline) -> None:
    step = 0
    for tile in range(gl.program_id(0), work.scheduler.count(), work.stride):
        matrix, row, column = work.corner(tile)
        first = 0
        if work.schedule.splits_k:
            first = gl.where(matrix[0] == 0, 0, work.depth.first_steps + (matrix[0] - 1) * work.depth.steps)
            matrix = matrix[1:]
        for k in range(first, first + work.steps):
            pipeline.fill(step, matrix, row, column, k * work.schedule.tile[2])
            step += 1


@gluon.jit
def _start_sums(pipeline: Pipeline, first: gl.tensor, steps: gl.tensor) -> gl.tuple:
    """The main loop. Its last wgmmas still run on return, and their stage is not yet released."""
    running = pipeline.multiply(first, pipeline.zeros(), False)
    for step in range(first + 1, first + steps):
        running = pipeline.multiply(step, running, True)
        warpgroup_mma_wait(len(running), running)  # for all but those just started
        pipeline.release(step - 1)
    return running


@gluon.jit
def _promoted_sums(pipeline: Pipeline, first: gl.tensor, steps: gl.tensor) -> gl.tuple:
    """The main loop for fp8, whose wgmma adds with too few bits: each step starts from zero and is added in fp32.

    One warpgroup should add while the other multiplies, so they meet only just after starting a wgmma. Before a
    release, the barrier says that both have read the stage. The others keep the compiler from adding worse ones.
    """
    total = warpgroup_mma_wait(0, pipeline.multiply(first, pipeline.zeros(), False))
    barrier()
    for step in range(first + 1, first + steps):
        running = pipeline.multiply(step, pipeline.zeros(), False)
        barrier()
        pipeline.release(step - 1)
        barrier()
        total += warpgroup_mma_wait(0, running)
    barrier()
    pipeline.release(first + steps - 1)
    return (total,)


@gluon.jit
def _consume(work: Work, pipeline: Pipeline, storer: Storer, turns: gl.tensor, team: gl.constexpr) -> None:
    teams: gl.constexpr = work.schedule.teams
    lap = 0
    for tile in range(gl.program_id(0) + team * work.stride, work.scheduler.count(), teams * work.stride):
        matrix, row, column = work.corner(tile)
        fetched = storer.fetch(matrix, row, column)

        first = (lap * teams + team) * work.steps
        if teams == 2:
            mbarrier.wait(turns.index(team), (lap & 1) ^ (1 - team))
        if work.schedule.promotes:
            sums = _promoted_sums(pipeline, first, work.steps)
        else:
            sums = _start_sums(pipeline, first, work.steps)
        if teams == 2:
            mbarrier.arrive(turns.index(1 - team))
        if not work.schedule.promotes:
            sums = [warpgroup_mma_wait(0, (running,)) for running in sums]
            pipeline.release(first + work.steps - 1)

        storer.store(sums, fetched, matrix, row, column, lap)
        lap += 1
    tma.store_wait(0)


@gluon.jit
def hopper_gemm(
    a: Panel,
    a_quarters: gl.tensor,
    b_panels: gl.tuple,
    batch: gl.tuple,
    m: gl.tensor,
    n: gl.tensor,
    last_corner: gl.tuple,
    depth: Depth,
    stage: StoreStage,
    staging: Staging,
    schedule: Schedule,
) -> None:
    """With two teams, they take alternate tiles, and one's store stage overlaps the other's main loop."""
    tile: gl.constexpr = schedule.tile
    work = _share_out(make_tile_scheduler((m, n), tile, batch, _GROUP), last_corner, depth, schedule)
    a_ring, b_rings = make_ring(a, schedule.stages), [make_ring(panel, schedule.stages) for panel in b_panels]
    full, empty = make_barriers(schedule.stages), make_barriers(schedule.stages)
    turns = make_barriers(2) if schedule.teams == 2 else 0
    pipeline = Pipeline(a_ring, b_rings, full, empty, schedule.stages, a_quarters)
    first = make_storer(stage, staging, tile[0], tile[1])
    if schedule.teams == 2:
        second = make_storer(stage, staging, tile[0], tile[1])
    fence_async_shared()
    await_earlier_kernels()
    if schedule.teams == 1:
        gl.warp_specialize(
            [(_consume, (work, pipeline, first, turns, 0)), (_produce, (work, pipeline))], [1], [_PRODUCER_REGISTERS]
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (work, pipeline, first, turns, 0)),
                (_consume, (work, pipeline, second, turns, 1)),
                (_produce, (work, pipeline)),
            ],
            [gl.num_warps(), 1],
            [_CONSUMER_REGISTERS, _PRODUCER_REGISTERS],
        )
