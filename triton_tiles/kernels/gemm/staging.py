"""What the Hopper kernel's store stage passes through shared memory, and the buffers for it."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...language import View
from ...runtime.frontend import inspecting, is_none, is_tuple
from ...runtime.gluon import reinterpret
from .shared_memory import matrix_layout, stacked


class Staging(NamedTuple):
    """Descriptors of the epilogue's leading arguments and results. The `StoreStage` holds those that follow.

    The epilogue runs on chunks that hold whole groups of columns, and results leave in blocks that may be narrower.
    The first arguments are tables, which are the same for every chunk of a row, as a rotary embedding's angles are.
    Each has so many `table_blocks`, and is repeated if it is narrower than a chunk. The accumulators fill
    `filled_columns` of a chunk. The rest is padding, which the `StoreStage` counts and the descriptors do not.

    The `StoreStage`'s first `prefetched` arguments are of full size too. They come through the L2 cache into registers,
    `lookahead` chunks before their use. With `ragged_rows`, the results' descriptors are ragged ones.

    The tile of a product with swapped operands is `transposed`: descriptors see it as it lies in memory, and all else
    as the accumulators hold it. If it has a `trimmed_width`, its last block leaves through `last_results`.
    The results that are `crosswise` lie in memory the other way than the tile's other tensors.

    The `StoreStage` takes `span` chunks for one of its tiles: all of them, or those of one block of its epilogue.

    A ping-pong that `hands_on` its arguments' buffers has one set for both consumers. A result may then be written over
    an argument, and `reused` has that argument's number for it.
    """

    arguments: tuple[Any, ...]
    results: tuple[Any, ...]
    chunk_columns: int
    filled_columns: int
    block_columns: int
    slots: int
    table_blocks: tuple[int, ...]
    prefetched: int
    lookahead: int
    ragged_rows: bool
    transposed: bool
    trimmed_width: Any
    last_results: tuple[Any, ...]
    crosswise: tuple[bool, ...]
    span: int
    hands_on: bool
    reused: tuple[int | None, ...]


@gluon.jit
def allocate_blocks(descriptor: gl.tensor, count: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, stacked(count, descriptor.block_shape), descriptor.layout)


@gluon.jit
def as_matrix(
    blocks: gl.shared_memory_descriptor, index: gl.tensor, transposed: gl.constexpr
) -> gl.shared_memory_descriptor:
    """One block of a buffer, with the accumulators' rows and columns."""
    shape: gl.constexpr = (blocks.shape[0], blocks.shape[-2], blocks.shape[-1])
    block = reinterpret(blocks, blocks.dtype, shape, matrix_layout(blocks.layout)).index(index)
    return block.permute((1, 0)) if transposed else block


@inspecting
def is_vector(view: View) -> bool:
    """Whether an argument has one value in memory for each column."""
    return is_none(view.strides[-2]) and not is_none(view.strides[-1]) and not is_tuple(view.pointer)


@gluon.constexpr_function
def vector_size(columns: int) -> int:
    return 1 << (columns - 1).bit_length()


@gluon.jit
def allocate_vector(view: View, columns: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for an argument that has one value for each column."""
    if is_vector(view):
        dtype: gl.constexpr = gl.int8 if view.pointer.dtype.element_ty.is_int1() else view.pointer.dtype.element_ty
        return gl.allocate_shared_memory(dtype, [vector_size(columns)], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    else:
        return 0
