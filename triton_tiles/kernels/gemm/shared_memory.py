"""What the Hopper kernel's parts share about shared memory: TMA's blocks, their layouts, and barriers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

WINDOW = gl.constexpr(2**30)  # rows, in a ragged descriptor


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


@gluon.jit
def make_barriers(count: gl.constexpr, arrivals: gl.constexpr = 1) -> gl.shared_memory_descriptor:
    """Allocate mbarriers whose phase ends with this many arrivals.

    Make no unused one: the compiler would give its memory to a buffer, where the hardware may still write.
    """
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(barriers.index(index), count=arrivals)
    return barriers


@gluon.jit
def block_at(descriptor: gl.tensor, batch: gl.tuple, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    """The coordinates of a block. A descriptor has size 1 along the batch axes on which its tensor is broadcast."""
    coordinates: gl.tuple = ()
    for axis in gl.static_range(len(batch)):
        coordinates += (gl.minimum(batch[axis], descriptor.shape[axis] - 1),)
    return coordinates + (row, column)


@gluon.jit
def ragged_block_at(descriptor: gl.tensor, row: gl.tensor, end: gl.tensor, column: gl.tensor) -> gl.tuple:
    """The coordinates of a block that TMA must cut off at row `end`. See `Strided.ragged_descriptor`."""
    end = gl.minimum(end, row + descriptor.block_shape[-2])
    return WINDOW, end, WINDOW - (end - row), column
