"""The loader and the MMA part for quantised weights times 16-bit tokens. The operands are swapped.

The weights reach shared memory as they are stored, and are dequantised into the registers that wgmma takes A from. Of
each eight elements along K it gives two to each lane of a quad. So all four load that word, and each picks its pair.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ...language.formats import FP8
from ...runtime.frontend import length
from ...runtime.gluon import reinterpret, wait_for_own_wgmma
from .block_scales import BlockScales, first_k, load_blocks, prefetch_scales, run_length
from .loaders import TmaTileIterator
from .numeric_conversion import dequantized_pairs
from .pipeline import PanelBuffer, Pipeline, PipelineState
from .schedulers import WorkTile
from .wgmma import Mma, accumulator_layout

_WORD = gl.constexpr(8)  # elements


@gluon.jit
def packed_a_tiles(a: PanelBuffer, work: WorkTile) -> TmaTileIterator:
    """Its descriptors count bytes."""
    for weight in gl.static_range(length(a.panel.scales)):
        prefetch_scales(a.panel.scales[weight], work, a.blocks.shape[-2])
    k = work.k_start if a.panel.scales[0].format == FP8 else work.k_start // 2
    return TmaTileIterator(a, work.operand_batch, work.row, k, work.k_tiles)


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
def load_scales(of: BlockScales, work: WorkTile, k: gl.tensor, rows: gl.constexpr, depth: gl.constexpr) -> gl.tuple:
    """The scales and the zero points of one step."""
    run: gl.constexpr = run_length(of.block[1], depth)
    layout: gl.constexpr = _layout((rows, depth // run), gl.num_warps())
    each_row = work.row + gl.arange(0, rows, gl.SliceLayout(1, layout))[:, None]
    runs = k // depth * (depth // run) + gl.arange(0, depth // run, gl.SliceLayout(0, layout))[None, :]
    columns = runs if run == of.block[1] else runs // (of.block[1] // run)
    scales = load_blocks(of, of.scales, work.operand_batch, each_row, columns)
    return scales, load_blocks(of, of.zero_points, work.operand_batch, each_row, columns)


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
def _load_halves(pipeline: Pipeline, state: PipelineState, weight: gl.constexpr, scales: gl.tuple) -> gl.tuple:
    """One weight's words in a stage, its scales and its zero points, each cut in two along K."""
    a = pipeline.a.blocks
    word: gl.constexpr = gl.int64 if pipeline.a.panel.scales[weight].format == FP8 else gl.int32
    shape: gl.constexpr = (a.shape[0], a.shape[-2], pipeline.bs[0].blocks.shape[-1] // _WORD)
    stored = reinterpret(a, word, shape, gl.NVMMASharedLayout(a.layout.swizzle_byte_width, word.primitive_bitwidth))
    block = stored.index(state.stage * pipeline.a.blocks_per_stage + weight)
    words = block.load(_layout((shape[1], shape[2]), gl.num_warps()))
    return [_halves(x, shape[2]) for x in (words, scales[0], scales[1])]


@gluon.jit
def _multiply(
    pipeline: Pipeline, state: PipelineState, loaded: gl.tuple, half: gl.constexpr, sums: gl.tuple
) -> gl.tuple:
    """Dequantise half a step of each weight, start its wgmmas, and wait for those of the half before."""
    depth: gl.constexpr = loaded[0][0][0].shape[1] * _WORD
    b = pipeline.bs[0].operand(state.stage, k_last=False).slice(half * depth, depth)
    running: gl.tuple = ()
    for weight in gl.static_range(len(sums)):
        pairs = dequantized_pairs(*[x[half] for x in loaded[weight]], pipeline.a.panel.scales[weight].format, b.dtype)
        values = gl.join(*pairs).reshape(sums[0].shape[0], depth)
        values = gl.convert_layout(values, gl.DotOperandLayout(0, sums[0].type.layout, 2), assert_trivial=True)
        running += (warpgroup_mma(values, b, sums[weight], is_async=True),)
    return wait_for_own_wgmma(running, len(sums))


@gluon.jit
def _start(pipeline: Pipeline, state: PipelineState, work: WorkTile) -> gl.tuple:
    """Half a step is dequantised while the half before is multiplied. With quarters, ptxas serialises the wgmmas."""
    a, tokens = pipeline.a, pipeline.bs[0]
    rows: gl.constexpr = a.blocks.shape[-2]
    depth: gl.constexpr = tokens.blocks.shape[-1]
    layout: gl.constexpr = accumulator_layout(tokens.panel.width, gl.num_warps())
    sums = [gl.zeros((rows, tokens.panel.width), gl.float32, layout) for _ in a.panel.scales]
    k = first_k(work)
    upcoming = [load_scales(each, work, k, rows, depth) for each in a.panel.scales]
    gl.assume(work.k_tiles > 0)  # with a path around the loop, ptxas may read the sums before the last wait
    for step in range(work.k_tiles):
        previous, scales = state, upcoming
        if step > 0:
            state = state.next()
        upcoming = [load_scales(each, work, k + (step + 1) * depth, rows, depth) for each in a.panel.scales]
        pipeline.consumer_wait(state)
        loaded: gl.tuple = ()
        for weight in gl.static_range(len(sums)):
            loaded += (_load_halves(pipeline, state, weight, scales[weight]),)
        sums = _multiply(pipeline, state, loaded, 0, sums)
        if step > 0:
            pipeline.consumer_sync()
            pipeline.consumer_release(previous)
        sums = _multiply(pipeline, state, loaded, 1, sums)
    return sums, state


@gluon.jit
def _finish(pipeline: Pipeline, state: PipelineState, running: gl.tuple) -> gl.tuple:
    sums = wait_for_own_wgmma(running)
    pipeline.consumer_sync()
    pipeline.consumer_release(state)
    return sums


MIXED_INPUT = Mma(_start, _finish)
