"""Persistent, warp-specialised matrix multiply: a producer loads, and consumer warpgroups multiply and store."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ...language import StoreStage
from ...language.ordering import await_earlier_kernels_if
from ...runtime.frontend import is_none, rearranging
from .bands import BAND_ROWS, band_of_pipeline, store_band
from .cluster_pipeline import ClusterPipeline
from .concatenation import pipeline_for, within_segment
from .epilogue_warps import EPILOGUE_REGISTERS, EPILOGUE_WARPS, make_shared_sums, store_tiles
from .parts import Parts
from .pipeline import KernelSchedule, OrderBarrier, Panel, Pipeline, PipelineState, make_order_barrier
from .prefetch import Prefetcher
from .schedulers import PersistentPartition, PersistentScheduler, WorkTile
from .staging import Staging
from .store_stage import Storer, make_storers
from .stream_k import is_stream_k, store_or_publish


@gluon.jit
def _await_before(work: WorkTile, is_first: gl.tensor) -> None:
    """Wait for earlier kernels only once the first tile is found, which takes half a microsecond of divisions."""
    await_earlier_kernels_if(is_first & ((work.row | work.column | work.k_start) >= 0))


@gluon.constexpr_function
def _is_among(operand: int, operands: tuple) -> bool:
    return operand in operands


@gluon.jit
def _fill_round_the_wait(
    pipeline: Pipeline,
    state: PipelineState,
    loaders: gl.tuple,
    work: WorkTile,
    is_first: gl.tensor,
    constant: gl.constexpr,
) -> gl.tuple:
    """The first stages get their `constant` operands while earlier kernels still run, and the others afterwards."""
    steps = gl.where(is_first, gl.minimum(work.k_tiles, pipeline.stages), 0)
    early, early_state = loaders, state
    for _ in range(steps):
        full = pipeline.producer_acquire(early_state)
        for operand in gl.static_range(len(loaders)):
            if _is_among(operand, constant):
                early[operand].load(early_state.stage, full)
        early, early_state = [loader.next() for loader in early], early_state.next()
    _await_before(work, is_first)
    for _ in range(steps):
        for operand in gl.static_range(len(loaders)):
            if not _is_among(operand, constant):
                loaders[operand].load(state.stage, pipeline.acquired(state))
        loaders, state = [loader.next() for loader in loaders], state.next()
    return loaders, state


@gluon.jit
def _produce(
    scheduler: PersistentScheduler,
    pipeline: Pipeline,
    segments: gl.tuple,
    parts: Parts,
    prefetcher: Prefetcher,
    constant: gl.constexpr,
) -> None:
    state = pipeline.producer_start()
    for index in range(scheduler.start, scheduler.end(), scheduler.stride):
        work = scheduler.work_tile(index)
        own, within = pipeline_for(work, segments, pipeline), within_segment(work, segments)
        if len(constant) == 0:
            _await_before(work, index == scheduler.start)
        loaders = [parts.make_a_tiles(own.a, within)] + [parts.make_b_tiles(b, within) for b in own.bs]
        if len(constant) > 0:
            loaders, state = _fill_round_the_wait(pipeline, state, loaders, work, index == scheduler.start, constant)
        prefetcher.start(work)
        for _ in range(loaders[0].tiles()):
            full = pipeline.producer_acquire(state)
            for operand in gl.static_range(len(pipeline.bs) + 1):
                loaders[operand].load(state.stage, full)
            loaders, state = [loader.next() for loader in loaders], state.next()
            prefetcher.step(work, loaders[0].tiles())
    pipeline.producer_tail(state)


@gluon.jit
def _following(scheduler: PersistentScheduler, index: gl.tensor) -> gl.tuple:
    """The program's work tile after this one, and whether there is one."""
    exists = index + scheduler.stride < scheduler.end()
    return scheduler.work_tile(gl.where(exists, index + scheduler.stride, index)), exists


@gluon.jit
def _consume(
    scheduler: PersistentScheduler,
    pipeline: Pipeline,
    segments: gl.tuple,
    parts: Parts,
    order: OrderBarrier,
    storer: Storer,
    consumer: gl.constexpr,
) -> None:
    state, tiles_done = pipeline.consumer_start(), 0
    if consumer == 1:
        state = state.advance(scheduler.k_tiles(scheduler.start))
    first = scheduler.start + consumer * scheduler.stride
    for index in range(first, scheduler.end(), order.consumers * scheduler.stride):
        work = scheduler.work_tile(index)
        _await_before(work, index == first)
        tile_storer = storer.within(work)
        fetched = tile_storer.fetch(work.batch, work.row, work.column, index == scheduler.start)

        order.wait(consumer, tiles_done)
        sums, last = parts.mma.start(pipeline_for(work, segments, pipeline), state, within_segment(work, segments))
        order.arrive(consumer)
        accumulators = parts.mma.finish(pipeline, last, sums)

        if is_stream_k(scheduler):
            store_or_publish(scheduler, work, tile_storer, accumulators, fetched, tiles_done)
        else:
            following = _following(scheduler, index) if order.consumers == 2 else None
            tile_storer.store(accumulators, fetched, work.batch, work.row, work.column, tiles_done, following)
        # Not `last.next()`: if the state outlives the main loop, Triton 3.6's ptxas makes that loop a third longer.
        skipped = scheduler.k_tiles(index + scheduler.stride) if order.consumers == 2 else 0  # the other's tile
        state, tiles_done = state.advance(work.k_tiles + skipped), tiles_done + 1
    tma.store_wait(0)


@gluon.jit
def _consume_band(
    scheduler: PersistentScheduler,
    pipeline: Pipeline,
    segments: gl.tuple,
    parts: Parts,
    order: OrderBarrier,
    storer: Storer,
    band: gl.constexpr,
) -> None:
    pipeline = band_of_pipeline(pipeline, band)
    state, tiles_done = pipeline.consumer_start(), 0
    for index in range(scheduler.start, scheduler.end(), scheduler.stride):
        work = scheduler.work_tile(index)
        _await_before(work, index == scheduler.start)
        tile_storer, row = storer.within(work), work.row + band * BAND_ROWS
        fetched = tile_storer.fetch(work.batch, row, work.column)
        sums, last = parts.mma.start(pipeline, state, work)
        store_band(tile_storer, parts.mma.finish(pipeline, last, sums), fetched, work, row, tiles_done)
        state, tiles_done = state.advance(work.k_tiles), tiles_done + 1
    tma.store_wait(0)


@gluon.jit
def _idle(pipeline: ClusterPipeline) -> None:
    """For the warps that fill up the producer's warpgroup."""
    pipeline.join_cluster()


@rearranging
def _partitions(consumer: Any, storers: Any, others: Any, workers: Any) -> list[tuple[Any, Any]]:
    """Each partition's function and arguments. A consumer's end with its storer and its number."""
    consume, shared = consumer
    consumers = [(consume.value, (*shared, storer, gl.constexpr(index))) for index, storer in enumerate(storers)]
    return [*consumers, *others][: 1 + int(workers)]


@gluon.constexpr_function
def _worker_warps(
    consumers: int, consumer_warps: int, producer_warps: int, is_alone: bool, has_epilogue_warps: bool
) -> list:
    """Of each partition after the first. Partitions come in powers of two, so three spare warps make two."""
    spare = [EPILOGUE_WARPS.value] if has_epilogue_warps else [1, 2] * (not is_alone)
    return [consumer_warps] * (consumers - 1) + [producer_warps] + spare


@gluon.constexpr_function
def _worker_registers(consumers: int, workers: int, has_epilogue_warps: bool) -> list:
    """The producer's warpgroup gives most of its share to the consumers, unless it runs the epilogue too."""
    if has_epilogue_warps:
        return [EPILOGUE_REGISTERS.value] * workers
    consumer, producer = (160, 32) if consumers == 3 else (232, 40)
    return [consumer] * (consumers - 1) + [producer] * (workers - consumers + 1)


@gluon.jit
def hopper_gemm(
    a: Panel,
    loaded: gl.tensor,
    b_panels: gl.tuple,
    segments: gl.tuple,
    batch: gl.tuple,
    m: gl.tensor,
    n: gl.tensor,
    partition: PersistentPartition,
    stage: StoreStage,
    staging: Staging,
    schedule: KernelSchedule,
    parts: Parts,
) -> None:
    """Set up shared memory, and then give each group of warps its role. `loaded` is for the pipeline."""
    tile: gl.constexpr = schedule.tile
    pipeline = parts.make_pipeline(a, loaded, b_panels, schedule)
    prefetcher = Prefetcher(stage.arguments[: staging.prefetched], (m, n), tile)
    order = make_order_barrier(schedule.consumers)
    if schedule.epilogue_warps:
        storers = (make_shared_sums(pipeline.a.blocks.dtype, tile, len(b_panels[0].descriptors)),)
    else:
        storers = make_storers(stage, staging, tile[0] // schedule.bands, tile[1], schedule.consumers * schedule.bands)
    fence_async_shared()
    scheduler = parts.make_scheduler(batch, (m, n), partition, tile)
    consume: gl.constexpr = _consume_band if schedule.bands > 1 else _consume
    warps: gl.constexpr = _worker_warps(
        len(storers), gl.num_warps(), schedule.producer_warps, is_none(schedule.cluster), schedule.epilogue_warps
    )
    gl.warp_specialize(
        _partitions(
            (consume, (scheduler, pipeline, segments, parts, order)),
            storers,
            [
                (_produce, (scheduler, pipeline, segments, parts, prefetcher, schedule.constant)),
                (store_tiles, (scheduler, storers[0], stage)) if schedule.epilogue_warps else (_idle, (pipeline,)),
                (_idle, (pipeline,)),
            ],
            len(warps),
        ),
        warps,
        _worker_registers(len(storers), len(warps), schedule.epilogue_warps),
    )
