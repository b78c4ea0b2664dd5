"""The MMA part for quantised weights times 16-bit tokens. The operands are swapped.

The weights reach shared memory as they are stored, and are dequantised into the registers that wgmma takes A from. Of
each eight elements along K it gives two to each lane of a quad. So all four load that word, and each picks its pair.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ...runtime.gluon import wait_for_own_wgmma
from .block_scales import run_length
from .cluster_pipeline import ClusterPipeline
from .numeric_conversion import dequantized_pairs
from .packed_loaders import WORD, PackedBuffer
from .pipeline import PipelineState
from .schedulers import WorkTile
from .wgmma import Mma, accumulator_layout


@gluon.constexpr_function
def _layout(shape: tuple, warps: int) -> gl.DistributedLinearLayout:
    """The rows lie as in an accumulator, and a lane holds the whole of its rows. A third axis lies across a quad."""
    sizes = [int(size) for size in shape]

    def bases(axis: int, start: int, end: int) -> list:
        steps = [1 << bit for bit in range(9) if start <= 1 << bit < end]
        return [[step * (each == axis) for each in range(len(sizes))] for step in steps]

    registers = bases(1, 1, sizes[1]) + bases(0, 8, 16) + bases(0, 16 * warps, sizes[0])
    return gl.DistributedLinearLayout(registers, bases(2, 1, 4) + bases(0, 1, 8), bases(0, 16, 16 * warps), [], sizes)


@gluon.jit
def _halves(x: gl.tensor, words: gl.constexpr) -> gl.tuple:
    """Cut (rows, n) in two along K, after repeating its elements until each of a step's `words` has one."""
    if len(x.shape) == 0:
        return x, x
    elif x.shape[1] < words:
        return _halves(gl.join(x, x).reshape(x.shape[0], 2 * x.shape[1]), words)
    else:
        layout: gl.constexpr = gl.SliceLayout(2, _layout((x.shape[0], words // 2, 4), gl.num_warps()))
        halves = x.reshape(x.shape[0], 2, words // 2).permute(0, 2, 1).split()
        return [gl.convert_layout(half, layout, assert_trivial=True)[:, :, None] for half in halves]


@gluon.jit
def _load_halves(a: PackedBuffer, stage: gl.tensor, weight: gl.constexpr, scales: gl.tuple) -> gl.tuple:
    """One weight's words in a stage, its scales and its zero points, each cut in two along K."""
    block = a.words(stage, weight)
    words = block.load(_layout(block.shape, gl.num_warps()))
    return [_halves(x, block.shape[1]) for x in (words, scales[0], scales[1])]


@gluon.jit
def _multiply(
    pipeline: ClusterPipeline, state: PipelineState, loaded: gl.tuple, half: gl.constexpr, sums: gl.tuple
) -> gl.tuple:
    """Dequantise half a step of each weight, start its wgmmas, and wait for those of the half before."""
    depth: gl.constexpr = loaded[0][0][0].shape[1] * WORD
    b = pipeline.bs[0].operand(state.stage, k_last=False).slice(half * depth, depth)
    running: gl.tuple = ()
    for weight in gl.static_range(len(sums)):
        pairs = dequantized_pairs(*[x[half] for x in loaded[weight]], pipeline.a.panel.scales[weight].format, b.dtype)
        values = gl.join(*pairs).reshape(sums[0].shape[0], depth)
        values = gl.convert_layout(values, gl.DotOperandLayout(0, sums[0].type.layout, 2), assert_trivial=True)
        running += (warpgroup_mma(values, b, sums[weight], is_async=True),)
    return wait_for_own_wgmma(running, len(sums))


@gluon.jit
def _start(pipeline: ClusterPipeline, state: PipelineState, work: WorkTile) -> gl.tuple:
    """Half a step is dequantised while the half before is multiplied. Quarters are no faster."""
    a, tokens = pipeline.a, pipeline.bs[0]
    rows: gl.constexpr = a.blocks.shape[-2]
    depth: gl.constexpr = tokens.blocks.shape[-1]
    layout: gl.constexpr = accumulator_layout(tokens.panel.width, gl.num_warps())
    sums = [gl.zeros((rows, tokens.panel.width), gl.float32, layout) for _ in a.panel.scales]
    of_scales: gl.constexpr = _layout((rows, depth // run_length(a.panel.scales[0].block[1], depth)), gl.num_warps())
    upcoming = a.fetch_scales(work, 0, depth, of_scales)
    gl.assume(work.k_tiles > 0)  # with a path around the loop, ptxas may read the sums before the last wait
    for step in range(work.k_tiles):
        previous, fetched = state, upcoming
        if step > 0:
            state = state.next()
        upcoming = a.fetch_scales(work, step + 1, depth, of_scales)
        pipeline.consumer_wait(state)
        loaded: gl.tuple = ()
        for weight in gl.static_range(len(sums)):
            scales = a.step_scales(state.stage, weight, fetched, of_scales)
            loaded += (_load_halves(a, state.stage, weight, scales),)
        sums = _multiply(pipeline, state, loaded, 0, sums)
        if step > 0:
            pipeline.consumer_release(previous)
        sums = _multiply(pipeline, state, loaded, 1, sums)
    return sums, state


@gluon.jit
def _finish(pipeline: ClusterPipeline, state: PipelineState, running: gl.tuple) -> gl.tuple:
    sums = wait_for_own_wgmma(running)
    pipeline.consumer_release(state)
    return sums


MIXED_INPUT = Mma(_start, _finish)
