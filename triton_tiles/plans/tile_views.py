"""Views of tensors in the store stage's coordinates, which have the tile's own row and column before the elements'."""

from collections.abc import Sequence

from ..language import View
from .strided import Strided


def by_tile(tensor: Strided, strides: Sequence[int] = (0, 0)) -> Strided:
    """With two more axes before the last two, for the tile's own row and column."""
    return tensor.inserted(-2, 1, strides[0]).inserted(-2, 1, strides[1])


def argument_view(x: Strided, block_columns: int) -> View:
    """One that has a value for each block of a row is read by the tile's own column, and so once."""
    if x.grouping and x.grouping.period == 1 < x.grouping.size == block_columns:
        by_block = x._replace(strides=(*x.strides[:-1], x.grouping.between), grouping=None)
        return unreduced_view(by_block, (1, block_columns))
    return by_tile(x).view()


def unreduced_view(result: Strided, block: Sequence[int]) -> View:
    """Along an axis of blocks, the tile's own coordinate steps through the result."""
    by_block = [stride if size > 1 else 0 for stride, size in zip(result.strides[-2:], block, strict=True)]
    by_element = [0 if size > 1 else stride for stride, size in zip(result.strides[-2:], block, strict=True)]
    spanning = [axis - 2 * (size > 1) for axis, size in zip((-2, -1), block, strict=True)]
    return by_tile(result._replace(strides=(*result.strides[:-2], *by_element)), by_block).view(spanning)
