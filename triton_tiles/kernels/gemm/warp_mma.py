"""The MMA part for 4-bit weights and very few tokens, where instructions are the limit. Each warp runs `mma.sync`.

A sum over K may take any order. So a lane keeps a whole word of eight codes, which `mixed_input` would share among a
quad, and takes them in the pairs that one mask gives. The tokens' elements are put in that order too:

    word    7 6 5 4 3 2 1 0        pairs    (0, 4)  (1, 5)  (2, 6)  (3, 7)

A step is cut into spans of K, each with a sum of its own that is scaled in fp32. So int4's codes are multiplied as they
are, which leaves 2¼ instructions for a pair where dequantising takes 4. In MXFP4 it leaves 4¼ of 7.

Every warp loads the tokens for itself, and takes 32 rows so that this pays. Where a tile has too few rows for that, the
warps slice K: they take different spans, and add up their sums at the tile's end.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ...language.formats import INT4, decode_scales
from .block_scales import run_length
from .cluster_pipeline import ClusterPipeline
from .numeric_conversion import int4_codes, int4_gain, mxfp4_factors, mxfp4_values
from .packed_loaders import WORD
from .pipeline import PanelBuffer, PipelineState
from .schedulers import WorkTile
from .wgmma import Mma, accumulator_layout

QUAD_RUN = gl.constexpr(32)  # elements: a word in each lane of a quad, and a block of MXFP4
SHORTEST_SPAN, LONGEST_SPAN = 64, gl.constexpr(128)  # elements. Scaling shorter ones' sums costs more than it saves.
_WARP_ROWS = 32


@gluon.constexpr_function
def k_slices(rows: int, warps: int) -> int:
    """Among how many warps each of a tile's `rows` is sliced along K. Those of a pair of weights count together."""
    return max(warps * _WARP_ROWS // rows, 1)


@gluon.constexpr_function
def _mma_layout(warps: int, slices: int) -> gl.NVMMADistributedLayout:
    """Of (spans, rows, tokens)."""
    return gl.NVMMADistributedLayout([2, 0], [slices, warps // slices, 1], [1, 16, 8])


@gluon.constexpr_function
def _layout(shape: tuple, lanes: list, mma: gl.NVMMADistributedLayout, down: list, span: list) -> Any:
    """A matrix, in which each bit of a lane's or a warp's number makes a step. Registers make the other steps.

    The warps that have neighbouring rows in `mma` lie a step `down` apart, and its slices a `span`.
    """
    slices, row_warps, _ = mma.warps_per_cta
    rows, columns = (int(size) for size in shape)

    def doublings(step: list, count: int) -> list:
        return [[int(size) << bit for size in step] for bit in range(count.bit_length() - 1)]

    warps = doublings(down, row_warps) + doublings(span, slices)
    registers = [step for step in doublings([0, 1], columns) + doublings([1, 0], rows) if step not in lanes + warps]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, columns])


@gluon.constexpr_function
def _weights_layout(shape: tuple, spans: int, mma: gl.NVMMADistributedLayout, quad_step: int) -> Any:
    """Of words, which differ within a quad, or of scales, which do not."""
    lanes = [[0, quad_step], [0, 2 * quad_step], [1, 0], [2, 0], [4, 0]]
    return _layout(shape, lanes, mma, [16, 0], [0, int(shape[1]) // spans])


@gluon.constexpr_function
def _tokens_layout(shape: tuple, spans: int, mma: gl.NVMMADistributedLayout) -> Any:
    """Two neighbouring quads load at once, and only tokens that are four apart lie in different banks."""
    return _layout(shape, [[8, 0], [16, 0], [0, 4], [0, 2], [0, 1]], mma, [0, 0], [int(shape[0]) // spans, 0])


@gluon.jit
def _with_tokens_swapped(x: gl.tensor) -> gl.tensor:
    """From the order of the columns to that of the quads in `_tokens_layout`, or back."""
    return x.reshape(x.shape[0], x.shape[1] // 8, 2, 2, 2).permute(0, 1, 4, 3, 2).reshape(x.shape)


@gluon.jit
def _load_tokens(tokens: PanelBuffer, stage: gl.tensor, spans: gl.constexpr, mma: gl.constexpr) -> gl.tensor:
    """As (spans, K, tokens), with each word's elements in the order of its pairs."""
    block = tokens.operand(stage, k_last=False)
    x = _with_tokens_swapped(block.load(_tokens_layout(block.shape, spans, mma)))
    depth: gl.constexpr = x.shape[0]
    x = x.reshape(depth // WORD, 2, 4, x.shape[1]).permute(0, 2, 1, 3).reshape(spans, depth // spans, x.shape[1])
    return gl.convert_layout(x, gl.DotOperandLayout(1, mma, WORD), assert_trivial=True)


@gluon.jit
def _for_each_word(x: gl.tensor, words: gl.tensor) -> gl.tensor:
    """From a number for each run of a quad, as (rows, runs), to one that broadcasts with (rows, runs, 4)."""
    if len(x.shape) == 0:
        return x
    elif x.shape[1] < words.shape[1]:
        return _for_each_word(gl.join(x, x).reshape(x.shape[0], 2 * x.shape[1]), words)
    else:
        return gl.convert_layout(x, gl.SliceLayout(2, words.type.layout), assert_trivial=True)[:, :, None]


@gluon.jit
def _multiply(
    block: gl.shared_memory_descriptor, scales: gl.tensor, zero_points: gl.tensor, format: gl.constexpr, x: gl.tensor
) -> gl.tensor:
    """One weight's scaled products with the tokens, as (spans, rows, tokens)."""
    spans: gl.constexpr = x.shape[0]
    rows: gl.constexpr = block.shape[0]
    layout: gl.constexpr = x.type.layout.parent
    words = block.load(_weights_layout(block.shape, spans, layout, 1)).reshape(rows, block.shape[1] // 4, 4)
    if format == INT4:
        values, gains = int4_codes(words, _for_each_word(zero_points, words), x.dtype), decode_scales(scales)
    else:
        factors, gains = mxfp4_factors(scales)
        values = mxfp4_values(words, _for_each_word(factors, words))
    values = values.reshape(rows, spans, x.shape[1]).permute(1, 0, 2)
    values = gl.convert_layout(values, gl.DotOperandLayout(0, layout, WORD), assert_trivial=True)
    products = mma_v2(values, x, gl.zeros((spans, rows, x.shape[2]), gl.float32, layout))
    gains = gl.convert_layout(gains.permute(1, 0), gl.SliceLayout(2, layout), assert_trivial=True)
    return products * gains[:, :, None]


@gluon.jit
def _start(pipeline: ClusterPipeline, state: PipelineState, work: WorkTile) -> gl.tuple:
    """A stage is released a step late, once its values are used. No barrier waits for a load that is only issued."""
    a, tokens = pipeline.a, pipeline.bs[0]
    format: gl.constexpr = a.panel.scales[0].format
    rows: gl.constexpr = a.blocks.shape[-2]
    depth: gl.constexpr = tokens.blocks.shape[-1]
    run: gl.constexpr = run_length(a.panel.scales[0].block[1], LONGEST_SPAN) if format == INT4 else QUAD_RUN
    spans: gl.constexpr = depth // (run if format == INT4 else LONGEST_SPAN)
    layout: gl.constexpr = _mma_layout(gl.num_warps(), k_slices(a.panel.width, gl.num_warps()))
    of_scales: gl.constexpr = _weights_layout((rows, depth // run), spans, layout, 0)
    sums = [gl.zeros((spans, rows, tokens.panel.width), gl.float32, layout) for _ in a.panel.scales]
    upcoming = a.fetch_scales(work, 0, depth, of_scales)
    for step in range(work.k_tiles):
        fetched = upcoming
        if step > 0:
            pipeline.consumer_release(state)
            state = state.next()
        upcoming = a.fetch_scales(work, step + 1, depth, of_scales)
        pipeline.consumer_wait(state)
        x = _load_tokens(tokens, state.stage, spans, layout)
        added: gl.tuple = ()
        for weight in gl.static_range(len(sums)):
            scales, zero_points = a.step_scales(state.stage, weight, fetched, of_scales)
            added += (sums[weight] + _multiply(a.words(state.stage, weight), scales, zero_points, format, x),)
        sums = added
    return sums, state


@gluon.jit
def _total(sums: gl.tensor) -> gl.tensor:
    """Of the spans, as wgmma would hold it. The slices meet in one trip through shared memory."""
    slices: gl.constexpr = sums.type.layout.warps_per_cta[0]
    rows: gl.constexpr = sums.shape[1]
    width: gl.constexpr = sums.shape[2]
    own = gl.sum(sums.reshape(sums.shape[0] // slices, slices * rows, width), 0)
    met = gl.convert_layout(_with_tokens_swapped(own).reshape(slices, rows, width), _mma_layout(gl.num_warps(), 1))
    return gl.convert_layout(gl.sum(met, 0), accumulator_layout(width, gl.num_warps()), assert_trivial=True)


@gluon.jit
def _finish(pipeline: ClusterPipeline, state: PipelineState, sums: gl.tuple) -> gl.tuple:
    pipeline.consumer_release(state)
    gain: gl.constexpr = int4_gain(pipeline.bs[0].blocks.dtype) if pipeline.a.panel.scales[0].format == INT4 else 1.0
    return [_total(each) * gain for each in sums]


WARP_MMA = Mma(_start, _finish)
