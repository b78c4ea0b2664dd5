"""The MMA part for block fp8 on both sides: each step's product is scaled as it is added to the fp32 total.

A step lies within one block of either operand, and a tile's columns within one block of each weight.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...language.formats import decode_scales
from ...runtime.frontend import length
from ...runtime.gluon import wait_for_own_wgmma
from .block_scales import first_k, load_blocks
from .pipeline import Pipeline, PipelineState
from .schedulers import WorkTile
from .wgmma import Mma, already_finished, multiply, zeros


@gluon.jit
def _load_scales(pipeline: Pipeline, work: WorkTile, k: gl.tensor, like: gl.tensor) -> gl.tuple:
    """A's for each row, and one for each weight."""
    a, batch = pipeline.a.panel.scales[0], work.operand_batch
    rows = work.row + gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))
    found: gl.tuple = (load_blocks(a, a.scales, batch, rows, k // a.block[1]),)
    for index in gl.static_range(length(pipeline.bs[0].panel.scales)):
        b = pipeline.bs[0].panel.scales[index]
        found += (load_blocks(b, b.scales, batch, work.column, k // b.block[1]),)
    return found


@gluon.jit
def _factors(scales: gl.tuple, like: gl.tensor) -> gl.tensor:
    by_row = [decode_scales(scales[0])[:, None] * decode_scales(each) for each in scales[1:]]
    columns = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
    return gl.where(columns < like.shape[1] // len(by_row), by_row[0], by_row[-1])


@gluon.jit
def _start(pipeline: Pipeline, state: PipelineState, work: WorkTile) -> gl.tuple:
    """The warpgroups meet where they do in the promoted main loop, and for the same reasons."""
    depth: gl.constexpr = pipeline.a.blocks.shape[-1]
    total, k = zeros(pipeline)[0], first_k(work)
    scales, upcoming = _load_scales(pipeline, work, k, total), _load_scales(pipeline, work, k + depth, total)
    total = wait_for_own_wgmma(multiply(pipeline, state, zeros(pipeline), False)[0]) * _factors(scales, total)
    pipeline.consumer_sync()
    for step in range(1, work.k_tiles):
        previous, state = state, state.next()
        running = multiply(pipeline, state, zeros(pipeline), False)
        pipeline.consumer_sync()
        pipeline.consumer_release(previous)
        pipeline.consumer_sync()
        factors, upcoming = _factors(upcoming, total), _load_scales(pipeline, work, k + (step + 1) * depth, total)
        total += wait_for_own_wgmma(running[0]) * factors
    pipeline.consumer_sync()
    pipeline.consumer_release(state)
    return (total,), state


BLOCK_SCALED = Mma(_start, already_finished)
