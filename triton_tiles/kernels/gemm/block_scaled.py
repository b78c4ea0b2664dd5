"""The MMA part for block fp8 on both sides: each step's product is scaled as it is added to the fp32 total.

A tile is multiplied one slice of columns after the other, so that all share the registers of one product. One
warpgroup adds while the other multiplies.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ...runtime.frontend import length
from ...runtime.gluon import wait_for_own_wgmma
from .cluster_pipeline import ClusterPipeline
from .pipeline import PanelBuffer, PipelineState
from .schedulers import WorkTile
from .wgmma import Mma, accumulator_layout, already_finished


@gluon.jit
def _zeros(pipeline: ClusterPipeline) -> gl.tensor:
    """For one slice."""
    layout: gl.constexpr = accumulator_layout(pipeline.bs[0].width, gl.num_warps(), gl.float8e4nv)
    return gl.zeros((pipeline.a.width, pipeline.bs[0].width), gl.float32, layout)


@gluon.jit
def _slice(b: PanelBuffer, stage: gl.tensor, index: gl.constexpr, width: gl.constexpr) -> gl.shared_memory_descriptor:
    return b.operand(stage, k_last=True).slice(index * width, width).permute((1, 0))


@gluon.jit
def _computed_here(x: gl.tensor) -> gl.tensor:
    """Keep LLVM from putting off a sum until after the next wgmma, which would then need registers of its own."""
    return gl.inline_asm_elementwise("// $0", "=f,0", [x], gl.float32, is_pure=False, pack=1)


@gluon.jit
def _scaled_step(pipeline: ClusterPipeline, state: PipelineState, totals: gl.tuple, product: gl.tensor) -> gl.tuple:
    """Each wgmma overwrites the last `product`. If ptxas knew that, it would start one early in new registers."""
    never = pipeline.stage_bytes < 0
    a, b, stage = pipeline.a, pipeline.bs[0], state.stage
    layout: gl.constexpr = totals[0].type.layout
    pipeline.consumer_wait(state)
    of_rows = a.scales_of(stage, 0).load(gl.SliceLayout(1, layout))[:, None]
    sums: gl.tuple = ()
    for index in gl.static_range(b.slices):
        operands = a.data.operand(stage, k_last=True), _slice(b.data, stage, index, b.width)
        running = warpgroup_mma(*operands, product, use_acc=never, is_async=True)
        of_columns = b.scales_of(stage, index).load(gl.SliceLayout(0, layout))[None, :]
        product = wait_for_own_wgmma(running)
        if of_columns.shape[1] == 1:
            sums += (_computed_here(totals[index] + product * (of_rows * of_columns)),)
        else:
            sums += (_computed_here(totals[index] + product * of_rows * of_columns),)
    pipeline.consumer_release(state)
    return sums, product


@gluon.jit
def _linked_step(pipeline: ClusterPipeline, state: PipelineState, totals: gl.tuple) -> gl.tuple:
    """A step of a 16-bit term, which wgmma adds to the totals with all of fp32's bits."""
    a, b = pipeline.a.as_linked(), pipeline.bs[0].as_linked()
    pipeline.consumer_wait(state)
    running: gl.tuple = ()
    for index in gl.static_range(len(totals)):
        operands = a.operand(state.stage, k_last=True), _slice(b, state.stage, index, totals[0].shape[1])
        running += (warpgroup_mma(*operands, totals[index], is_async=True),)
    totals = wait_for_own_wgmma(running)
    pipeline.consumer_release(state)
    return totals


@gluon.jit
def _start(pipeline: ClusterPipeline, state: PipelineState, work: WorkTile) -> gl.tuple:
    links, scaled_steps = pipeline.a.data.panel.links, work.k_tiles
    if length(links) > 0:
        before_links = (2 * links[0].k_start - work.k_start) // pipeline.a.data.blocks.shape[-1]
        scaled_steps = gl.minimum(gl.maximum(before_links, 0), work.k_tiles)
    product = _zeros(pipeline)
    totals = (product,) * pipeline.bs[0].slices
    for _ in range(scaled_steps):
        totals, product = _scaled_step(pipeline, state, totals, product)
        state = state.next()
    layout: gl.constexpr = accumulator_layout(pipeline.bs[0].width, gl.num_warps())
    sums = [gl.convert_layout(total, layout, assert_trivial=True) for total in totals]
    if length(links) > 0:
        for _ in range(scaled_steps, work.k_tiles):
            sums, state = _linked_step(pipeline, state, sums), state.next()
    return sums, state


BLOCK_SCALED = Mma(_start, already_finished)
