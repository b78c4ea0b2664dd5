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

_UNROLLED = gl.constexpr(2)  # steps. The scales of four would spill.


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
def _steps(pipeline: Pipeline, state: PipelineState, total: gl.tensor, scales: gl.tuple) -> gl.tuple:
    """One for each of the `scales`. A step is multiplied while the one before is added."""
    running = multiply(pipeline, state, zeros(pipeline), False)[0]
    for step in gl.static_range(len(scales)):
        product, factors = running, _factors(scales[step], total)
        if step + 1 < len(scales):
            running = multiply(pipeline, state.next(), zeros(pipeline), False)[0]
        product = wait_for_own_wgmma(product, 1 if step + 1 < len(scales) else 0)
        pipeline.consumer_sync()
        pipeline.consumer_release(state)
        total, state = total + product * factors, state.next()
    return total, state


@gluon.jit
def _next_scales(pipeline: Pipeline, work: WorkTile, k: gl.tensor, like: gl.tensor) -> gl.tuple:
    scales: gl.tuple = ()
    for step in gl.static_range(_UNROLLED):
        scales += (_load_scales(pipeline, work, k + step * pipeline.a.blocks.shape[-1], like),)
    return scales


@gluon.jit
def _start(pipeline: Pipeline, state: PipelineState, work: WorkTile) -> gl.tuple:
    """No wgmma runs on from one pass of the loop into the next, or ptxas would serialise them all."""
    total, k = zeros(pipeline)[0], first_k(work)
    upcoming = _next_scales(pipeline, work, k, total)
    for _ in range(work.k_tiles // _UNROLLED):
        k += _UNROLLED * pipeline.a.blocks.shape[-1]
        scales, upcoming = upcoming, _next_scales(pipeline, work, k, total)
        total, state = _steps(pipeline, state, total, scales)
    for step in gl.static_range(_UNROLLED - 1):
        if step < work.k_tiles % _UNROLLED:
            total, state = _steps(pipeline, state, total, upcoming[step : step + 1])
    return (total,), state


BLOCK_SCALED = Mma(_start, already_finished)
