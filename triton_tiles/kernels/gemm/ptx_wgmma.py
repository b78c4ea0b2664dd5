"""The MMA part whose wgmma is as wide as the tile, in any multiple of 8. B is one panel, of a 16-bit type."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...runtime import ptx
from .cluster_pipeline import ClusterPipeline
from .pipeline import PanelBuffer, PipelineState
from .schedulers import WorkTile
from .wgmma import Mma, accumulator_layout

TRIM_STEP, MOST_TRIMMED = gl.constexpr(8), gl.constexpr(24)  # columns


@gluon.jit
def _zeros(rows: gl.constexpr, columns: gl.constexpr) -> gl.tuple:
    """Accumulators of one width, the largest power of two that can be, that have so many columns together."""
    width: gl.constexpr = columns & -columns
    sums: gl.tuple = ()
    for _ in gl.static_range(columns // width):
        sums += (gl.zeros((rows, width), gl.float32, accumulator_layout(width, gl.num_warps())),)
    return sums


@gluon.jit
def _at(buffer: PanelBuffer, first: gl.tensor, state: PipelineState) -> gl.tensor:
    rows: gl.constexpr = buffer.blocks_per_stage * buffer.blocks.shape[-2 if buffer.panel.k_major else -1]
    return first + state.stage * (rows * ptx.SLAB // 64)


@gluon.jit
def _main_loop(pipeline: ClusterPipeline, state: PipelineState, k_tiles: gl.tensor, width: gl.constexpr) -> gl.tuple:
    a, b = pipeline.a, pipeline.bs[0]
    first_a, first_b = ptx.matrix_start(a.addresses[0]), ptx.matrix_start(b.addresses[0])
    if gl.num_warps() > 4:
        first_a += ptx.warpgroup() * ptx.SLAB
    first_a += a.panel.start // 64 * ptx.SLAB
    remote_empty = pipeline.remote_empty()
    dtype: gl.constexpr = a.blocks.dtype
    k_major: gl.constexpr = (a.panel.k_major, b.panel.k_major)

    # One loop, neither peeled nor unrolled: where several widths each have two, ptxas often serialises their wgmmas.
    sums, step = _zeros(a.panel.width, b.panel.width), 0
    previous = state.next()  # any but `state`, or Triton would see no change to it, and not carry it round the loop
    while step < k_tiles:
        starts = (_at(a, first_a, state), _at(b, first_b, state))
        pipeline.consumer_wait(state)
        sums = ptx.wgmma(sums, starts, dtype, k_major, width, (0, 1))
        sums = ptx.wgmma_wait(1, sums)
        pipeline.consumer_release(previous, remote_empty, step > 0)
        sums = ptx.wgmma(sums, starts, dtype, k_major, width, (2, 3))
        previous, state, step = state, state.next(), ptx.opaque(step + 1)
    return sums, previous


@gluon.jit
def _trimmed_loop(pipeline: ClusterPipeline, state: PipelineState, k_tiles: gl.tensor, width: gl.constexpr) -> gl.tuple:
    """The main loop for the panel's trimmed width, which is `width` or more. One kernel so serves several widths."""
    if width == pipeline.bs[0].panel.width:  # noqa: SIM114 - this one is decided when compiling
        sums, last = _main_loop(pipeline, state, k_tiles, width)
        sums = ptx.wgmma_wait(0, sums, width)
    elif pipeline.bs[0].panel.trimmed_width == width:
        sums, last = _main_loop(pipeline, state, k_tiles, width)
        sums = ptx.wgmma_wait(0, sums, width)
    else:
        sums, last = _trimmed_loop(pipeline, state, k_tiles, width + TRIM_STEP)
    return sums, last


@gluon.jit
def _start(pipeline: ClusterPipeline, state: PipelineState, work: WorkTile) -> gl.tuple:
    if pipeline.bs[0].panel.trimmed_width is None:
        gl.assume(work.k_tiles > 0)  # a path around the loop would bring zeros to the last wait, which serialises it
        return _main_loop(pipeline, state, work.k_tiles, pipeline.bs[0].panel.width)
    else:
        return _trimmed_loop(pipeline, state, work.k_tiles, pipeline.bs[0].panel.width - MOST_TRIMMED)


@gluon.jit
def _finish(pipeline: ClusterPipeline, state: PipelineState, running: gl.tuple) -> gl.tuple:
    remote_empty = pipeline.remote_empty()
    sums = ptx.wgmma_wait(0, running)
    pipeline.consumer_release(state, remote_empty)
    return sums


ANY_WIDTH = Mma(_start, _finish)
