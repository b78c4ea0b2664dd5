"""The Hopper kernel's MMA parts: main loops that multiply one tile's stages of the pipeline."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...runtime.gluon import barrier, wait_for_own_wgmma
from .pipeline import Pipeline, PipelineState
from .schedulers import WorkTile


class Mma(NamedTuple):
    """A main loop in two halves, between which a ping-pong consumer lets the other start.

    `start(pipeline, state, work)` issues every wgmma, and returns the sums and the state of the last stage that it
    read. `finish(pipeline, state, sums)` returns an accumulator for each panel of B, with every stage released.
    """

    start: Any
    finish: Any


@gluon.constexpr_function
def accumulator_layout(columns: int, warps: int, operand: gl.dtype = gl.float16) -> gl.NVMMADistributedLayout:
    widest = 128 if operand.is_int() else 256  # Triton has no int8 wgmma of 256 columns
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, min(columns, widest), 256 // operand.primitive_bitwidth])


@gluon.jit
def zeros(pipeline: Pipeline) -> gl.tuple:
    """An accumulator for each panel of B."""
    operand: gl.constexpr = pipeline.a.blocks.dtype
    sums: gl.tuple = ()
    for index in gl.static_range(len(pipeline.bs)):
        sums += (
            gl.zeros(
                (pipeline.a.panel.width, pipeline.bs[index].panel.width),
                gl.int32 if operand.is_int() else gl.float32,
                accumulator_layout(pipeline.bs[index].panel.width, gl.num_warps(), operand),
            ),
        )
    return sums


@gluon.jit
def multiply(pipeline: Pipeline, state: PipelineState, sums: gl.tuple, accumulate: gl.constexpr) -> gl.tuple:
    """Wait for a stage, start one wgmma per panel of B, and return while they run."""
    pipeline.consumer_wait(state)
    a = pipeline.a.operand(state.stage, k_last=True)
    running: gl.tuple = ()
    for index in gl.static_range(len(sums)):
        b = pipeline.bs[index].operand(state.stage, k_last=False)
        running += (warpgroup_mma(a, b, sums[index], use_acc=accumulate, is_async=True),)
    return running


@gluon.jit
def _start_plain(pipeline: Pipeline, state: PipelineState, work: WorkTile) -> gl.tuple:
    running = multiply(pipeline, state, zeros(pipeline), False)
    for _ in range(1, work.k_tiles):
        previous, state = state, state.next()
        running = multiply(pipeline, state, running, True)
        warpgroup_mma_wait(len(running), running)  # for all but those just started
        pipeline.consumer_release(previous)
    return running, state


@gluon.jit
def _finish_plain(pipeline: Pipeline, state: PipelineState, running: gl.tuple) -> gl.tuple:
    sums = [warpgroup_mma_wait(0, (each,)) for each in running]
    pipeline.consumer_release(state)
    return sums


@gluon.jit
def _start_promoted(pipeline: Pipeline, state: PipelineState, work: WorkTile) -> gl.tuple:
    """The main loop that adds each step's product to an fp32 total.

    One warpgroup should add while the other multiplies, so they meet only just after starting a wgmma. Before a
    release, the barrier says that both have read the stage. The others keep the compiler from adding worse ones.
    """
    total = wait_for_own_wgmma(multiply(pipeline, state, zeros(pipeline), False)[0])
    barrier()
    for _ in range(1, work.k_tiles):
        previous, state = state, state.next()
        running = multiply(pipeline, state, zeros(pipeline), False)
        barrier()
        pipeline.consumer_release(previous)
        barrier()
        total += wait_for_own_wgmma(running[0])
    barrier()
    pipeline.consumer_release(state)
    return (total,), state


@gluon.jit
def already_finished(pipeline: Pipeline, state: PipelineState, sums: gl.tuple) -> gl.tuple:
    return sums


# The sums stay in the tensor cores' accumulator, and one step's wgmmas run while the next step's are issued.
PLAIN = Mma(_start_plain, _finish_plain)
# For fp8, whose wgmma adds with too few bits: each step starts from zero, and is added to the total in fp32.
PROMOTED = Mma(_start_promoted, already_finished)
