"""Groups of rows in a trace. Tags then have one more axis, for a row's place in its group.

A stand-in has only a few rows in each group, so where the function names the group's size, torch is given that number.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir.program import MAX_BLOCK
from ...ir.serialization import is_block
from ..refusal import Refusal
from . import tags as tagging


class NeedsRowGroups(BaseException):
    """The function cuts the rows into groups of `size`, so it must be traced again with such groups."""

    def __init__(self, size: int) -> None:
        self.size = size


class RowGroups(NamedTuple):
    """Groups of `size` rows, or none if that is 0. The op's result has `rank` axes of rows, and the tags `sizes`."""

    size: int
    rank: int
    sizes: Sequence[int]

    @property
    def outer(self) -> int:
        """The axis of the tags that counts groups."""
        return self.rank - 1

    @property
    def inner(self) -> int:
        """The axis of the tags that counts the rows of a group."""
        return self.rank

    def with_inner(self, axes: Sequence[int]) -> list[int]:
        """The axes of the tags for these of the op's result."""
        return [*axes, self.inner] if self.size and self.outer in axes else [*axes]

    def without_inner(self, axes: Sequence[int]) -> tuple[int, ...]:
        """The inverse of `with_inner`."""
        if self.size and (self.outer in axes) != (self.inner in axes):
            raise Refusal(
                "it spans groups of rows without each of their rows; return the groups' values, and finish outside"
            )
        return tuple(axis for axis in axes if axis != self.inner)

    def stand_in_size(self, size: Any) -> int:
        """What a stand-in has in place of `size` rows in a group."""
        if type(size) is not int or not is_block((size, 1)):
            raise Refusal(f"a group of rows has a constant size, which is a power of two up to {MAX_BLOCK}")
        if not self.size:
            raise NeedsRowGroups(size)
        if size != self.size:
            raise Refusal(f"all groups of rows have one size, and it has groups of {self.size} and of {size}")
        return self.sizes[self.inner]

    def counts_rows(self, tags: np.ndarray, dim: int) -> bool:
        """Whether an axis of a stand-in runs along the rows of a matrix, and along nothing else."""
        axes = self.with_inner([self.outer])
        return [*tagging.axes_along(tags, dim)] == axes and tags.shape[dim] == math.prod(self.sizes[x] for x in axes)

    def counts_groups(self, tags: np.ndarray, dim: int) -> bool:
        return tagging.axes_along(tags, dim) == (self.outer,) and tags.shape[dim] == self.sizes[self.outer]

    def sizes_for(self, sizes: Sequence[int], tags: np.ndarray, expands: bool) -> list[int]:
        """The `sizes` of a view or an expansion of a stand-in with these tags, with any group's size replaced.

        That one follows an axis that counts the groups, and its own either counts their rows or only repeats.
        """
        for dim in (dim for dim in range(1, len(sizes)) if sizes[dim] == self.size):
            replaced = [*sizes[:dim], self.sizes[self.inner], *sizes[dim:][1:]]
            try:
                found = _expanded(tags, replaced) if expands else tags.reshape(replaced)
            except ValueError:
                continue
            repeats = (found == found.take([0], dim)).all()
            if self.counts_groups(found, dim - 1) and (repeats or tagging.axes_along(found, dim) == (self.inner,)):
                return replaced
        return [*sizes]


def _expanded(tags: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    return np.broadcast_to(tags, np.broadcast_shapes(tags.shape, [1 if size == -1 else size for size in sizes]))
