"""The main loop's plumbing: TMA fills a ring of shared-memory stages, and wgmma empties it."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma

from ...runtime.frontend import aggregate
from ...runtime.gluon import reinterpret, tma_load


class Panel(NamedTuple):
    """The strip of an operand that one wgmma reads, `start` rows (of A) or columns (of B) into the tile.

    Tensors have power-of-two sizes, so a tile 192 wide is two panels. A gated pair of weights is one panel with two
    descriptors, whose blocks lie side by side and so share a wgmma.
    """

    descriptors: tuple[Any, ...]
    k_major: bool
    start: int
    width: int


@gluon.constexpr_function
def _operand_shape(block: list, width: int, k_major: bool) -> list:
    return [width, block[-1]] if k_major else [block[-2], width]


@gluon.constexpr_function
def matrix_layout(layout: gl.NVMMASharedLayout) -> gl.NVMMASharedLayout:
    """A descriptor's layout without its batch axes, along which a block has size 1."""
    return gl.NVMMASharedLayout(layout.swizzle_byte_width, layout.element_bitwidth, rank=2)


@gluon.constexpr_function
def bytes_of(buffers: tuple) -> int:
    return sum(buffer.numel * buffer.dtype.primitive_bitwidth // 8 for buffer in buffers)


@gluon.constexpr_function
def stacked(count: int, shape: list) -> list:
    return [count, *shape]


@gluon.constexpr_function
def accumulator_layout(columns: int, warps: int, operand: gl.dtype = gl.float16) -> gl.NVMMADistributedLayout:
    widest = 128 if operand.is_int() else 256  # Triton has no int8 wgmma of 256 columns
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, min(columns, widest), 256 // operand.primitive_bitwidth])


@gluon.jit
def make_barriers(count: gl.constexpr) -> gl.shared_memory_descriptor:
    """Make no unused one: the compiler would give its memory to a buffer, where the hardware may still write."""
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(barriers.index(index), count=1)
    return barriers


@gluon.jit
def block_at(descriptor: gl.tensor, matrix: gl.tuple, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    """A descriptor has size 1 along the batch axes on which its tensor is broadcast."""
    coordinates: gl.tuple = ()
    for axis in gl.static_range(len(matrix)):
        coordinates += (gl.minimum(matrix[axis], descriptor.shape[axis] - 1),)
    return coordinates + (row, column)


@aggregate
class Ring:
    """One panel's share of every stage: as TMA's blocks, and the same memory as wgmma's operands."""

    panel: Panel
    blocks: gl.shared_memory_descriptor
    operands: gl.shared_memory_descriptor

    @gluon.jit
    def fill(self, stage: gl.tensor, matrix: gl.tuple, corner: gl.tensor, k: gl.tensor, full: gl.tensor) -> None:
        count: gl.constexpr = len(self.panel.descriptors)
        start = corner + self.panel.start
        for index in gl.static_range(count):
            source = self.panel.descriptors[index]
            at = block_at(source, matrix, start, k) if self.panel.k_major else block_at(source, matrix, k, start)
            tma_load(source, at, full, self.blocks.index(stage * count + index))

    @gluon.jit
    def operand(self, stage: gl.tensor, k_last: gl.constexpr) -> gl.shared_memory_descriptor:
        if self.panel.k_major == k_last:
            return self.operands.index(stage)
        else:
            return self.operands.index(stage).permute((1, 0))


@gluon.jit
def make_ring(panel: Panel, stages: gl.constexpr) -> Ring:
    source = panel.descriptors[0]
    count: gl.constexpr = len(panel.descriptors)
    blocks = gl.allocate_shared_memory(source.dtype, stacked(stages * count, source.block_shape), source.layout)
    shape: gl.constexpr = stacked(stages, _operand_shape(source.block_shape, panel.width, panel.k_major))
    return Ring(panel, blocks, reinterpret(blocks, source.dtype, shape, matrix_layout(source.layout)))


@aggregate
class Pipeline:
    """Steps are counted across tiles. Step s uses stage s % stages, on lap s // stages of that stage's barriers.

    TMA is slower to write zeros than data. So where A has few rows, only `a_quarters` of its block are loaded, and
    the rest holds whatever it held. That spoils only rows of the result that are never stored.
    """

    a_ring: Ring
    b_rings: gl.tuple
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    stages: gl.constexpr
    a_quarters: gl.tensor

    @gluon.jit
    def fill(self, step: gl.tensor, matrix: gl.tuple, row: gl.tensor, column: gl.tensor, k: gl.tensor) -> None:
        stage = step % self.stages
        # Waiting for the lap before the first succeeds at once, so the ring starts out empty.
        mbarrier.wait(self.empty.index(stage), (step // self.stages & 1) ^ 1)
        full = self.full.index(stage)
        a_bytes: gl.constexpr = bytes_of((self.a_ring.blocks,)) // self.stages
        b_bytes: gl.constexpr = bytes_of([ring.blocks for ring in self.b_rings]) // self.stages
        for quarters in gl.static_range(1, 5):  # the count must be a constant
            mbarrier.expect(full, a_bytes * quarters // 4 + b_bytes, pred=self.a_quarters == quarters)
        self.a_ring.fill(stage, matrix, row, k, full)
        for index in gl.static_range(len(self.b_rings)):
            self.b_rings[index].fill(stage, matrix, column, k, full)

    @gluon.jit
    def zeros(self) -> gl.tuple:
        """An accumulator for each panel of B."""
        operand: gl.constexpr = self.a_ring.blocks.dtype
        sums: gl.tuple = ()
        for index in gl.static_range(len(self.b_rings)):
            sums += (
                gl.zeros(
                    (self.a_ring.panel.width, self.b_rings[index].panel.width),
                    gl.int32 if operand.is_int() else gl.float32,
                    accumulator_layout(self.b_rings[index].panel.width, gl.num_warps(), operand),
                ),
            )
        return sums

    @gluon.jit
    def multiply(self, step: gl.tensor, sums: gl.tuple, accumulate: gl.constexpr) -> gl.tuple:
        """Start one wgmma per panel of B, and return while they run."""
        stage = step % self.stages
        mbarrier.wait(self.full.index(stage), step // self.stages & 1)
        a = self.a_ring.operand(stage, k_last=True)
        running: gl.tuple = ()
        for index in gl.static_range(len(sums)):
            b = self.b_rings[index].operand(stage, k_last=False)
            running += (warpgroup_mma(a, b, sums[index], use_acc=accumulate, is_async=True),)
        return running

    @gluon.jit
    def release(self, step: gl.tensor) -> None:
        mbarrier.arrive(self.empty.index(step % self.stages))
