"""The pipeline's buffers and the loaders for block fp8. A step's scales come into its stage with its data.

The producer copies them with `cp.async`, which takes any strides and any first row. TMA would need 16 bytes of both.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ...language.formats import decode_scales
from ...runtime import ptx
from ...runtime.frontend import aggregate, length
from ...runtime.gluon import async_load, reinterpret
from .block_scales import BlockScales, first_k, scale_pointers
from .cluster_pipeline import ClusterPipeline, cluster_pipeline_of
from .loaders import ChainedTileIterator, TmaTileIterator
from .pipeline import KernelSchedule, Panel, PanelBuffer, make_buffer
from .schedulers import WorkTile

WIDEST_SLICE = gl.constexpr(128)  # columns. Registers hold the product of no more beside a tile's totals.


@aggregate
class ScaledBuffer:
    """A panel's share of every stage, in `slices` of `width` that each lie within one operand.

    A slice has a vector of `scales`: one for each of its rows, or just one if they lie in one block.
    """

    data: PanelBuffer
    scales: gl.shared_memory_descriptor
    slices: gl.constexpr
    width: gl.constexpr

    @gluon.jit
    def scales_of(self, stage: gl.tensor, index: gl.constexpr) -> gl.shared_memory_descriptor:
        return self.scales.index(stage * self.slices + index)

    @gluon.jit
    def first_linked_k(self) -> gl.tensor:
        """Where the fp8 operands end. A link counts K in its own elements, of two bytes."""
        return 2 * self.data.panel.links[0].k_start

    @gluon.jit
    def as_linked(self) -> PanelBuffer:
        """The same memory in the 16-bit type of the panel's links."""
        like, blocks, operands = self.data.panel.links[0].descriptors[0], self.data.blocks, self.data.operands
        blocks = reinterpret(blocks, like.dtype, _halved(blocks.shape), like.layout)
        operands = reinterpret(operands, like.dtype, _halved(operands.shape), like.layout)
        return PanelBuffer(self.data.panel, blocks, operands, self.data.blocks_per_stage, self.data.addresses, None)


@gluon.constexpr_function
def _halved(shape: list) -> list:
    return [*shape[:-1], shape[-1] // 2]


@gluon.jit
def _make_scaled_buffer(panel: Panel, stages: gl.constexpr, by_row: gl.constexpr) -> ScaledBuffer:
    share: gl.constexpr = panel.width // length(panel.scales)
    width: gl.constexpr = share if share < WIDEST_SLICE else WIDEST_SLICE
    shape: gl.constexpr = (stages * panel.width // width, width if by_row else 1)
    scales = gl.allocate_shared_memory(gl.float32, shape, gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return ScaledBuffer(make_buffer(panel, stages), scales, panel.width // width, width)


@gluon.jit
def make_scaled_pipeline(
    a: Panel, stage_bytes: gl.tensor, b_panels: gl.tuple, schedule: KernelSchedule
) -> ClusterPipeline:
    ptx.start_turns()  # by the warps that go on to be the consumer
    b = _make_scaled_buffer(b_panels[0], schedule.stages, b_panels[0].scales[0].block[0] == 1)
    return cluster_pipeline_of(_make_scaled_buffer(a, schedule.stages, True), (b,), stage_bytes, schedule)


@gluon.jit
def _copy_scales(
    of: BlockScales, batch: gl.tuple, start: gl.tensor, k: gl.tensor, target: gl.shared_memory_descriptor
) -> None:
    """Past the end of K they are zero."""
    rows = start + gl.arange(0, target.shape[0], gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    block_column = k // of.block[1]
    pointers, inside = scale_pointers(of, batch, rows, block_column), block_column < of.blocks[1]
    if pointers.dtype.element_ty == gl.float32:
        async_load(target, pointers, inside)
    else:  # cp.async moves no fewer than four bytes
        target.store(decode_scales(gl.load(pointers, inside, 0)))


@aggregate
class ScaledTileIterator:
    """Walks along K through a panel's fp8 operands, and then through its links, which have no scales."""

    buffer: ScaledBuffer
    data: TmaTileIterator

    @gluon.jit
    def tiles(self) -> gl.tensor:
        return self.data.tiles()

    @gluon.jit
    def load(self, stage: gl.tensor, full: gl.shared_memory_descriptor) -> None:
        if length(self.buffer.data.panel.links) == 0:  # noqa: SIM114 - this one is decided when compiling
            self.load_scaled(stage, full)
        elif self.data.k < self.buffer.first_linked_k():
            self.load_scaled(stage, full)
        else:
            at = (self.data.batch, self.data.start, self.data.k // 2)
            linked = TmaTileIterator(self.buffer.as_linked(), *at, self.data.remaining_tiles)
            ChainedTileIterator(linked).load_link(0, stage, full)

    @gluon.jit
    def load_scaled(self, stage: gl.tensor, full: gl.shared_memory_descriptor) -> None:
        """The scales go first. Until the data has come, `full` cannot end its phase without them."""
        operands = self.buffer.data.panel.scales
        each: gl.constexpr = self.buffer.slices // length(operands)
        for index in gl.static_range(self.buffer.slices):
            start, target = self.data.start + index % each * self.buffer.width, self.buffer.scales_of(stage, index)
            _copy_scales(operands[index // each], self.data.batch, start, self.data.k, target)
        async_copy.mbarrier_arrive(full)
        self.data.load(stage, full)

    @gluon.jit
    def next(self) -> "ScaledTileIterator":
        return ScaledTileIterator(self.buffer, self.data.next())


@gluon.jit
def scaled_a_tiles(a: ScaledBuffer, work: WorkTile) -> ScaledTileIterator:
    return ScaledTileIterator(a, TmaTileIterator(a.data, work.operand_batch, work.row, first_k(work), work.k_tiles))


@gluon.jit
def scaled_b_tiles(b: ScaledBuffer, work: WorkTile) -> ScaledTileIterator:
    return ScaledTileIterator(b, TmaTileIterator(b.data, work.operand_batch, work.column, first_k(work), work.k_tiles))
