"""Runs what a staged epilogue leaves after the op: arithmetic on reduced values, and the results' last reshapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...epilogues.ir.staged import ARGUMENTS, Slot, Source, Staged
from .arguments import as_tensor
from .op import Call
from .pointwise import pointwise


def source_shape(x: Tensor, source: Source) -> tuple[int, ...]:
    rows = list(x.shape[: source.rank])
    for axis in source.new_axes:
        rows.insert(axis, 1)
    return (*rows, *source.columns)


class LaterStages(NamedTuple):
    """`sizes` are those of the op's result, as the user sees it, up to its columns."""

    staged: Staged
    sizes: Sequence[int]

    @property
    def result_shapes(self) -> list[list[int]]:
        return [[size if size >= -1 else self.sizes[-2 - size] for size in shape] for shape in self.staged.shapes]

    def run(self, results: Sequence[Tensor], args: Sequence[Any]) -> list[Tensor]:
        """From the op's results to the epilogue's, but for their shapes."""
        made: dict[int, Sequence[Any]] = {ARGUMENTS: args, 0: results}

        def tensor(slot: Slot) -> Tensor:
            x = made[slot.stage][slot.position]
            return as_tensor("args", x) if isinstance(x, float | int) else x

        for number, (program, sources, spans) in enumerate(self.staged.stages[1:], 1):
            first, *others = [tensor(x.slot).reshape(source_shape(tensor(x.slot), x)) for x in sources]
            rows = [self.sizes[axis] if axis in spans else 1 for axis in range(max(x.rank for x in sources))]
            made[number] = pointwise(Call([first.expand([*rows, *sources[0].columns])], others, program))
        return [self._as_returned(slot, tensor(slot)) for slot in self.staged.results]

    def is_transposed(self, slot: Slot) -> bool:
        return self.staged.stages[slot.stage].program.outputs[slot.position].transposed

    def _as_returned(self, slot: Slot, x: Tensor) -> Tensor:
        """An op's result keeps the order of its axes, even where it is transposed in memory."""
        if not self.is_transposed(slot):
            return x
        return (x.flatten(-2) if self.staged.stages[slot.stage].program.group else x).mT
