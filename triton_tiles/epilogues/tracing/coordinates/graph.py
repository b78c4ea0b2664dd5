"""The graph of a whole epilogue, in which reduced values are used like any others."""

from collections.abc import Sequence
from enum import Flag, auto
from typing import NamedTuple

import torch

from ...ir.program import GROUP_REDUCTIONS, Builder, Node
from ..refusal import Refusal
from .tags import MAX_COLUMNS


class NeedsWholeRows(BaseException):
    """A reduction over all columns is used again, so the whole row must be one group."""


class Origin(Flag):
    """What a value is computed from."""

    ACCUMULATORS = auto()  # in the same kernel
    UNREDUCED = auto()  # the same, and on some path through no reduction
    ROW_TOTAL = auto()  # a reduction over all the columns of each row
    OTHER_TOTAL = auto()  # any other result of an earlier kernel
    TOTAL = ROW_TOTAL | OTHER_TOTAL


class Total(NamedTuple):
    """A reduction that no tile can finish, so that only a later kernel can read it. Without one, the value itself.

    It reduces the rows along `axes`, out of those that the value `spans`. Of the columns, it keeps the first `width`,
    and reduces into each those that lie a multiple of `width` further on. Without a reduction it may be stored once for
    each `block` of rows, and `transposed`.
    """

    value: int
    reduction: str | None
    spans: tuple[int, ...]
    axes: tuple[int, ...]
    width: int
    block: int = 1
    transposed: bool = False


class EpilogueGraph(Builder):
    """A builder with "total" nodes. The `rank` axes of the rows come before those of the groups, if it has columns."""

    def __init__(
        self, inputs: Sequence[torch.dtype], widths: Sequence[int], accumulators: int, rank: int, has_columns: bool
    ) -> None:
        super().__init__(inputs, widths)
        self.accumulators, self.rank, self.has_columns = accumulators, rank, has_columns
        self.origins = [Origin.ACCUMULATORS | Origin.UNREDUCED] * accumulators + [Origin(0)] * (
            len(inputs) - accumulators
        )
        self.totals: dict[int, Total] = {}

    def axes_from_end(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(axis - self.rank - 2 * self.has_columns for axis in axes)

    def add(self, node: Node) -> int:
        origin = Origin(0)
        for operand in node.operands:
            origin |= self.origins[operand]
        if Origin.ACCUMULATORS in origin and Origin.OTHER_TOTAL in origin:
            raise Refusal(
                "it combines a reduced value, which no single tile has, with the tile; return it and finish outside"
            )
        if Origin.ACCUMULATORS in origin and Origin.ROW_TOTAL in origin:
            raise NeedsWholeRows
        if node.width(self.widths) > (MAX_COLUMNS if self.has_columns else 1):
            raise Refusal("it makes more columns than the store stage can hold; do that outside")
        if (value := super().add(node)) == len(self.origins):
            self.origins.append(origin & ~Origin.UNREDUCED if node.op in GROUP_REDUCTIONS else origin)
        return value

    def add_total(self, total: Total) -> int:
        if total.spans != tuple(range(self.rank)) and not self.origins[total.value] & Origin.TOTAL:
            raise Refusal("it reduces a value that is smaller than the op's result; do that outside")
        value = self.add(Node("total", self.node_of(total.value).dtype, literal=repr(total)))
        within_rows = self.has_columns and not total.axes and Origin.OTHER_TOTAL not in self.origins[total.value]
        self.origins[value] = Origin.ROW_TOTAL if within_rows else Origin.OTHER_TOTAL
        self.totals[value], self.widths[value] = total, total.width
        return value
