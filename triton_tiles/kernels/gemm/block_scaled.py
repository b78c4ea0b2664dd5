"""The MMA part for block fp8 on both sides: each step's product is scaled as it is added to the fp32 total.

A tile is multiplied one slice of columns after the other, so that all share the registers of one product. Two
warpgroups take turns: one adds while the other multiplies, and has barely time to. So only the addition lies between
two wgmmas. Scales are read, stages are awaited and released, and the loop jumps back while one runs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ...runtime import ptx
from ...runtime.frontend import length
from ...runtime.gluon import wait_for_own_wgmma
from .cluster_pipeline import ClusterPipeline
from .pipeline import PanelBuffer, PipelineState
from .schedulers import WorkTile
from .wgmma import Mma, accumulator_layout, already_finished


@gluon.jit
def _operands(a: PanelBuffer, b: PanelBuffer, stage: gl.tensor, index: gl.constexpr, width: gl.constexpr) -> gl.tuple:
    """A, and one slice of B."""
    columns = b.operand(stage, k_last=True).slice(index * width, width)
    return a.operand(stage, k_last=True), columns.permute((1, 0))


@gluon.jit
def _end_basic_block(never: gl.tensor) -> None:
    """A branch that is never taken. Without one, ptxas may move the wait for a turn ahead of the promotion."""
    text: gl.constexpr = """{
        .reg .pred taken; setp.ne.s32 taken, $1, 0;
        again: @taken nanosleep.u32 1; @taken bra.uni again; // $0
    }"""
    gl.inline_asm_elementwise(text, "=r,r", (never.to(gl.int32),), gl.int32, is_pure=False, pack=1)


@gluon.jit
def _multiply(pipeline: ClusterPipeline, state: PipelineState, index: gl.constexpr, product: gl.tensor) -> gl.tensor:
    """Start a wgmma that overwrites the last `product`. If ptxas knew so, it would start it early, in new registers."""
    never = pipeline.stage_bytes < 0
    a, b = _operands(pipeline.a.data, pipeline.bs[0].data, state.stage, index, product.shape[1])
    if index > 0:
        _end_basic_block(never)
    ptx.await_turn()
    running = warpgroup_mma(a, b, product, use_acc=never, is_async=True)
    ptx.pass_turn()
    return running


@gluon.jit
def _promote(total: gl.tensor, product: gl.tensor, row_scales: gl.tensor, column_scales: gl.tensor) -> gl.tensor:
    if column_scales.shape[0] == 1:
        total += product * (row_scales[:, None] * column_scales[None, :])
    else:  # a factor for each element would take registers
        total += product * row_scales[:, None] * column_scales[None, :]
    # No instruction, but it keeps LLVM from putting off the sum until after the next wgmma.
    return gl.inline_asm_elementwise("// $0", "=f,0", [total], gl.float32, is_pure=False, pack=1)


@gluon.jit
def _scaled_step(
    pipeline: ClusterPipeline, state: PipelineState, totals: gl.tuple, running: gl.tensor, is_last: gl.constexpr
) -> gl.tuple:
    """Finish a step whose first slice is `running`, and start the next one's."""
    layout: gl.constexpr = totals[0].type.layout
    row_scales = pipeline.a.scales_of(state.stage, 0).load(gl.SliceLayout(1, layout))
    sums: gl.tuple = ()
    for index in gl.static_range(len(totals)):
        column_scales = pipeline.bs[0].scales_of(state.stage, index).load(gl.SliceLayout(0, layout))
        if index + 1 == len(totals) and not is_last:
            pipeline.consumer_wait(state.next())
        product = wait_for_own_wgmma(running)
        sums += (_promote(totals[index], product, row_scales, column_scales),)
        if index + 1 < len(totals):
            running = _multiply(pipeline, state, index + 1, product)
        elif not is_last:
            running = _multiply(pipeline, state.next(), 0, product)
    pipeline.consumer_release(state)
    return sums, running


@gluon.jit
def _scaled_steps(pipeline: ClusterPipeline, state: PipelineState, zeros: gl.tuple, count: gl.tensor) -> gl.tuple:
    """There is at least one."""
    pipeline.consumer_wait(state)
    totals, running = zeros, _multiply(pipeline, state, 0, zeros[0])
    for _ in range(1, count):
        totals, running = _scaled_step(pipeline, state, totals, running, False)
        state = state.next()
    return _scaled_step(pipeline, state, totals, running, True)[0]


@gluon.jit
def _linked_step(pipeline: ClusterPipeline, state: PipelineState, totals: gl.tuple) -> gl.tuple:
    """A step of a 16-bit term, which wgmma adds to the totals with all of fp32's bits."""
    pipeline.consumer_wait(state)
    running: gl.tuple = ()
    for index in gl.static_range(len(totals)):
        a, b = _operands(pipeline.a.as_linked(), pipeline.bs[0].as_linked(), state.stage, index, totals[0].shape[1])
        running += (warpgroup_mma(a, b, totals[index], is_async=True),)
    totals = wait_for_own_wgmma(running)
    pipeline.consumer_release(state)
    return totals


@gluon.jit
def _as_16_bit_sums(totals: gl.tuple) -> gl.tuple:
    """Only the layout's name changes."""
    layout: gl.constexpr = accumulator_layout(totals[0].shape[1], gl.num_warps())
    return [gl.convert_layout(total, layout, assert_trivial=True) for total in totals]


@gluon.jit
def _start(pipeline: ClusterPipeline, state: PipelineState, work: WorkTile) -> gl.tuple:
    a, b = pipeline.a, pipeline.bs[0]
    layout: gl.constexpr = accumulator_layout(b.width, gl.num_warps(), gl.float8e4nv)
    totals = (gl.zeros((a.width, b.width), gl.float32, layout),) * b.slices
    if length(a.data.panel.links) == 0:
        return _as_16_bit_sums(_scaled_steps(pipeline, state, totals, work.k_tiles)), state
    else:
        scaled = (a.first_linked_k() - work.k_start) // a.data.blocks.shape[-1]
        scaled = gl.minimum(gl.maximum(scaled, 0), work.k_tiles)
        if scaled > 0:
            totals = _scaled_steps(pipeline, state, totals, scaled)
        sums, state = _as_16_bit_sums(totals), state.advance(scaled)
        for _ in range(scaled, work.k_tiles):
            sums, state = _linked_step(pipeline, state, sums), state.next()
        return sums, state


BLOCK_SCALED = Mma(_start, already_finished)
