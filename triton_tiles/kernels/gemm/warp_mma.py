"""The MMA part for 4-bit weights and very few tokens, where instructions are the limit. Each warp runs `mma.sync`.

A sum over K may take any order. So a lane keeps a whole word of eight codes, which `mixed_input` would share among a
quad, and takes them in the pairs that one mask gives. The tokens' elements are put in that order too:

    word    7 6 5 4 3 2 1 0        pairs    (0, 4)  (1, 5)  (2, 6)  (3, 7)

The codes are multiplied as they are. Each run of K that shares a scale has a sum of its own, which is scaled in fp32.
That leaves 2¼ instructions for a pair, where dequantising takes 4. In MXFP4 it leaves 4¼ of 7.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ...language.formats import INT4
from ...runtime.gluon import reinterpret
from .block_scales import first_k, run_length
from .mixed_input import load_scales
from .numeric_conversion import int4_codes, int4_gain, mxfp4_codes
from .pipeline import PanelBuffer, Pipeline, PipelineState
from .schedulers import WorkTile
from .wgmma import Mma, accumulator_layout

_WORD = gl.constexpr(8)  # elements
QUAD_RUN = 32  # elements: a word in each lane of a quad, which one MMA sums over
SHORTEST_RUN = 64  # elements of int4. With shorter ones, scaling their sums costs more than it saves.


@gluon.constexpr_function
def _mma_layout(warps: int, rank: int) -> gl.NVMMADistributedLayout:
    """The rows lie as wgmma's would. A leading axis, for the runs, lies in registers."""
    runs = [1] * (rank - 2)
    return gl.NVMMADistributedLayout([2, 0], [*runs, warps, 1], [*runs, 16, 8])


@gluon.jit
def _by_runs(x: gl.tensor) -> gl.tensor:
    """Scales or zero points as (runs, rows). They are loaded the other way, in which a row's make one vector."""
    if len(x.shape) == 0:
        return x
    else:
        layout: gl.constexpr = gl.SliceLayout(2, _mma_layout(gl.num_warps(), 3))
        return gl.convert_layout(x.permute(1, 0), layout, assert_trivial=True)


@gluon.jit
def _in_fp32(scales: gl.tensor) -> gl.tensor:
    """As `decode_scales`, in fewer instructions. Adding zero times the scale turns only Inf into NaN."""
    if scales.dtype == gl.uint8:
        powers = gl.maximum(scales.to(gl.int32) << 23, 1 << 22).to(gl.float32, bitcast=True)
        return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, 0f00000000, $1;", "=f,f", (powers,), gl.float32, True, 1)
    else:
        return scales.to(gl.float32)


@gluon.jit
def _load_tokens(tokens: PanelBuffer, stage: gl.tensor, runs: gl.constexpr) -> gl.tensor:
    """As (runs, K, tokens), with each word's elements in the order of its pairs."""
    x = tokens.operand(stage, k_last=False).load(gl.DotOperandLayout(1, _mma_layout(gl.num_warps(), 2), _WORD))
    depth: gl.constexpr = x.shape[0]
    x = x.reshape(depth // _WORD, 2, 4, x.shape[1]).permute(0, 2, 1, 3).reshape(runs, depth // runs, x.shape[1])
    return gl.convert_layout(x, gl.DotOperandLayout(1, _mma_layout(gl.num_warps(), 3), _WORD), assert_trivial=True)


@gluon.jit
def _load_codes(
    weights: PanelBuffer, block: gl.tensor, runs: gl.constexpr, zero_points: gl.tensor, dtype: gl.constexpr
) -> gl.tensor:
    """As (runs, rows, K)."""
    shape: gl.constexpr = (weights.blocks.shape[0], weights.blocks.shape[-2], weights.blocks.shape[-1] // 4)
    layout: gl.constexpr = gl.NVMMASharedLayout(weights.blocks.layout.swizzle_byte_width, 32)
    stored = reinterpret(weights.blocks, gl.int32, shape, layout).index(block)
    words = stored.load(gl.DotOperandLayout(0, _mma_layout(gl.num_warps(), 2), 1))
    words = words.reshape(shape[1], runs, shape[2] // runs).permute(1, 0, 2)
    if len(zero_points.shape) > 0:
        zero_points = gl.convert_layout(zero_points, gl.SliceLayout(2, words.type.layout), assert_trivial=True)
        zero_points = zero_points[:, :, None]
    codes = int4_codes(words, zero_points, dtype) if weights.panel.scales[0].format == INT4 else mxfp4_codes(words)
    codes = codes.reshape(runs, shape[1], shape[2] // runs * _WORD)
    return gl.convert_layout(codes, gl.DotOperandLayout(0, _mma_layout(gl.num_warps(), 3), _WORD), assert_trivial=True)


@gluon.jit
def _start(pipeline: Pipeline, state: PipelineState, work: WorkTile) -> gl.tuple:
    """A stage is released a step late, once its values are used. No barrier waits for a load that is only issued."""
    a, tokens = pipeline.a, pipeline.bs[0]
    rows: gl.constexpr = a.blocks.shape[-2]
    depth: gl.constexpr = tokens.blocks.shape[-1]
    width: gl.constexpr = tokens.panel.width
    runs: gl.constexpr = depth // run_length(a.panel.scales[0].block[1], depth)
    layout: gl.constexpr = _mma_layout(gl.num_warps(), 3)
    sums = [gl.zeros((rows, width), gl.float32, gl.SliceLayout(0, layout)) for _ in a.panel.scales]
    k = first_k(work)
    upcoming = [load_scales(each, work, k, rows, depth) for each in a.panel.scales]
    for step in range(work.k_tiles):
        current = upcoming
        if step > 0:
            pipeline.consumer_sync()
            pipeline.consumer_release(state)
            state = state.next()
        upcoming = [load_scales(each, work, k + (step + 1) * depth, rows, depth) for each in a.panel.scales]
        pipeline.consumer_wait(state)
        x = _load_tokens(tokens, state.stage, runs)
        added: gl.tuple = ()
        for weight in gl.static_range(len(sums)):
            scales, zero_points = _by_runs(current[weight][0]), _by_runs(current[weight][1])
            codes = _load_codes(a, state.stage * a.blocks_per_stage + weight, runs, zero_points, x.dtype)
            products = mma_v2(codes, x, gl.zeros((runs, rows, width), gl.float32, layout))
            added += (sums[weight] + gl.sum(products * _in_fp32(scales)[:, :, None], 0),)
        sums = added
    return sums, state


@gluon.jit
def _finish(pipeline: Pipeline, state: PipelineState, sums: gl.tuple) -> gl.tuple:
    pipeline.consumer_sync()
    pipeline.consumer_release(state)
    gain: gl.constexpr = int4_gain(pipeline.bs[0].blocks.dtype) if pipeline.a.panel.scales[0].format == INT4 else 1.0
    layout: gl.constexpr = accumulator_layout(sums[0].shape[1], gl.num_warps())
    return [gl.convert_layout(each * gain, layout, assert_trivial=True) for each in sums]


WARP_MMA = Mma(_start, _finish)
