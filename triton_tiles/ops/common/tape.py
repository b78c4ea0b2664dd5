"""Records which executables a function ran on which tensors, so that later calls can skip the Python in between."""

import contextvars
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.execution import Executable

Tensors = Sequence[Tensor | None]

_runs = contextvars.ContextVar[list[tuple[Executable, Sequence[Tensor], list[Tensor]]] | None]("runs", default=None)


class Returned(NamedTuple):
    slot: int
    view: tuple[torch.Size, tuple[int, ...]] | None  # its shape and strides, unless they are the slot's

    def among(self, slots: Sequence[Tensor]) -> Tensor:
        return slots[self.slot].as_strided(*self.view) if self.view else slots[self.slot]


class Tape(NamedTuple):
    """Slots number the function's inputs and then each step's results."""

    steps: list[tuple[Executable, list[int]]]
    returned: list[Returned | None]

    def replay(self, inputs: Sequence[Tensor]) -> Tensors:
        """The inputs must have the types, shapes, strides and alignments of those recorded."""
        slots = [*inputs]
        for executable, sources in self.steps:
            slots += executable([slots[source] for source in sources])
        return [each and each.among(slots) for each in self.returned]


def execute(executable: Executable, inputs: Sequence[Tensor]) -> list[Tensor]:
    results = executable(inputs)
    if (runs := _runs.get()) is not None:
        runs.append((executable, inputs, results))
    return results


def record(function: Callable[[], Tensors], inputs: Sequence[Tensor]) -> tuple[Tensors, Tape | None]:
    """The function must not write in place, nor branch on values.

    Tensors are told apart by their addresses. There is no tape if that fails: where two inputs share one, or where
    the function makes a tensor by other means than an executable or a view that starts at the same address.
    """
    runs: list[tuple[Executable, Sequence[Tensor], list[Tensor]]] = []
    token = _runs.set(runs)
    try:
        returned = function()
    finally:
        _runs.reset(token)

    slots = [*inputs, *(result for *_, results in runs for result in results)]
    slot_at = {(x.data_ptr(), x.dtype): slot for slot, x in enumerate(slots)}
    used = [x for x in (*returned, *(x for _, given, _ in runs for x in given)) if x is not None]
    if len(slot_at) < len(slots) or any((x.data_ptr(), x.dtype) not in slot_at for x in used):
        return returned, None

    def place(x: Tensor) -> Returned:
        slot, view = slot_at[x.data_ptr(), x.dtype], (x.shape, x.stride())
        return Returned(slot, None if view == (slots[slot].shape, slots[slot].stride()) else view)

    steps = [(executable, [place(x).slot for x in given]) for executable, given, _ in runs]
    return returned, Tape(steps, [None if x is None else place(x) for x in returned])
