"""The pipeline's buffer and the loader for quantised weights that the MMA part dequantises, with their scales.

Scales come into a step's stage by `cp.async` where they make whole words. Any others, and zero points, go straight into
the consumer's registers, a step before their use. Such a load queues behind TMA's, and often takes longer than a step.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ...language.formats import FP8
from ...runtime.frontend import aggregate, length
from ...runtime.gluon import async_load, reinterpret
from .block_scales import BlockScales, first_k, load_blocks, prefetch_blocks, scale_pointers
from .cluster_pipeline import ClusterPipeline, cluster_pipeline_of
from .loaders import TmaTileIterator
from .pipeline import KernelSchedule, Panel, make_buffer
from .schedulers import WorkTile

WORD = gl.constexpr(8)  # elements


@aggregate
class PackedBuffer:
    """The weights' share of every stage. Each has a block of bytes, and of `scales` if those are staged."""

    panel: Panel
    blocks: gl.shared_memory_descriptor
    blocks_per_stage: gl.constexpr
    scales: Any  # for each weight: (stages, rows, a step's scales), or 0

    @gluon.jit
    def words(self, stage: gl.tensor, weight: gl.constexpr) -> gl.shared_memory_descriptor:
        """A weight's block, as words of eight elements."""
        word: gl.constexpr = gl.int64 if self.panel.scales[weight].format == FP8 else gl.int32
        count: gl.constexpr = self.blocks.shape[-1] * 8 // word.primitive_bitwidth
        layout: gl.constexpr = gl.NVMMASharedLayout(self.blocks.layout.swizzle_byte_width, word.primitive_bitwidth)
        stored = reinterpret(self.blocks, word, (self.blocks.shape[0], self.blocks.shape[-2], count), layout)
        return stored.index(stage * self.blocks_per_stage + weight)

    @gluon.jit
    def fetch_scales(self, work: WorkTile, step: gl.tensor, depth: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
        """Start loading each weight's scales and zero points that are not staged. `layout` has a column for a run."""
        runs: gl.constexpr = layout.shape[1]
        rows = work.row + gl.arange(0, layout.shape[0], gl.SliceLayout(1, layout))[:, None]
        each_run = (first_k(work) // depth + step) * runs + gl.arange(0, runs, gl.SliceLayout(0, layout))[None, :]
        return [_fetch(of, work.operand_batch, rows, each_run, depth // runs) for of in self.panel.scales]

    @gluon.jit
    def step_scales(self, stage: gl.tensor, weight: gl.constexpr, fetched: gl.tuple, layout: gl.constexpr) -> gl.tuple:
        """A weight's scales and zero points, once its stage is full."""
        if self.panel.scales[weight].is_staged:
            return self.scales[weight].index(stage).load(layout), fetched[weight][1]
        else:
            return fetched[weight]


@gluon.jit
def _fetch(of: BlockScales, batch: gl.tuple, rows: gl.tensor, runs: gl.tensor, run: gl.constexpr) -> gl.tuple:
    columns = runs if run == of.block[1] else runs // (of.block[1] // run)
    scales = gl.to_tensor(0) if of.is_staged else load_blocks(of, of.scales, batch, rows, columns)
    return scales, load_blocks(of, of.zero_points, batch, rows, columns)


@gluon.jit
def _make_scales(of: BlockScales, schedule: KernelSchedule) -> gl.shared_memory_descriptor:
    if of.is_staged:
        shape: gl.constexpr = (schedule.stages, schedule.tile[0], schedule.tile[2] // of.block[1])
        layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        return gl.allocate_shared_memory(of.scales.pointer.dtype.element_ty, shape, layout)
    else:
        return gl.to_tensor(0)


@gluon.jit
def make_packed_pipeline(
    a: Panel, stage_bytes: gl.tensor, b_panels: gl.tuple, schedule: KernelSchedule
) -> ClusterPipeline:
    data = make_buffer(a, schedule.stages)
    weights = PackedBuffer(a, data.blocks, data.blocks_per_stage, [_make_scales(of, schedule) for of in a.scales])
    return cluster_pipeline_of(weights, (make_buffer(b_panels[0], schedule.stages),), stage_bytes, schedule)


@gluon.jit
def _copy_scales(
    of: BlockScales, batch: gl.tuple, start: gl.tensor, step: gl.tensor, target: gl.shared_memory_descriptor
) -> None:
    """Past the end of K they are zero."""
    count: gl.constexpr = target.shape[1]
    layout: gl.constexpr = gl.BlockedLayout([1, count], [32, 1], [gl.num_warps(), 1], [1, 0])
    rows = start + gl.arange(0, target.shape[0], gl.SliceLayout(1, layout))[:, None]
    columns = step * count + gl.arange(0, count, gl.SliceLayout(0, layout))[None, :]
    pointers = scale_pointers(of, batch, rows, columns)
    async_load(target, pointers, (columns < of.blocks[1]).broadcast_to(pointers.shape))


@aggregate
class PackedTileIterator:
    """Walks the weights along K, which `data` counts in bytes."""

    data: TmaTileIterator
    step: gl.tensor

    @gluon.jit
    def tiles(self) -> gl.tensor:
        return self.data.tiles()

    @gluon.jit
    def load(self, stage: gl.tensor, full: gl.shared_memory_descriptor) -> None:
        """The scales go first. Until the data has come, `full` cannot end its phase without them."""
        weights = self.data.buffer
        for weight in gl.static_range(length(weights.panel.scales)):
            if weights.panel.scales[weight].is_staged:
                target = weights.scales[weight].index(stage)
                _copy_scales(weights.panel.scales[weight], self.data.batch, self.data.start, self.step, target)
                async_copy.mbarrier_arrive(full)
        self.data.load(stage, full)

    @gluon.jit
    def next(self) -> "PackedTileIterator":
        return PackedTileIterator(self.data.next(), self.step + 1)


@gluon.jit
def packed_a_tiles(a: PackedBuffer, work: WorkTile) -> PackedTileIterator:
    rows: gl.constexpr = a.blocks.shape[-2]
    for weight in gl.static_range(length(a.panel.scales)):
        if not a.panel.scales[weight].is_staged:
            prefetch_blocks(a.panel.scales[weight], a.panel.scales[weight].scales, work, rows)
        prefetch_blocks(a.panel.scales[weight], a.panel.scales[weight].zero_points, work, rows)
    per_byte: gl.constexpr = 1 if a.panel.scales[0].format == FP8 else 2
    data = TmaTileIterator(a, work.operand_batch, work.row, work.k_start // per_byte, work.k_tiles)
    return PackedTileIterator(data, first_k(work) // (a.blocks.shape[-1] * per_byte))
