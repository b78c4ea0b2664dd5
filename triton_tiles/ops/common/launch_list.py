"""Plans a function that only calls ops and takes views, by evaluating it on descriptions of its tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ...plans.strided import VECTOR_BYTES
from ...runtime.execution import Executable

Tensors = Sequence[Tensor | None]


class _Result(NamedTuple):
    slot: int
    view: tuple[torch.Size, tuple[int, ...]] | None  # its shape and strides, unless they are the slot's own


class LaunchList:
    """The executables that a function comes to, and the slots that each reads.

    Slots number the function's tensors, and then the results of each executable. A launch reads only addresses, so
    the function's views cost nothing but for those that it returns. A slot is emptied after its last use.
    """

    def __init__(self) -> None:
        self._slots: list[Described] = []
        self._steps: list[tuple[Callable[[list[Tensor]], list[Tensor]], list[int], list[int]]] = []
        self._results: list[_Result | None] = []

    @classmethod
    def of(cls, function: Callable[[Tensors], Tensors], inputs: Tensors) -> "LaunchList | None":
        """None if the function needs torch to compute or copy something."""
        self = cls()
        described = [
            None if x is None else self._new_slot(x.shape, x.stride(), x.dtype, x.device, x.data_ptr()) for x in inputs
        ]
        try:
            self._results = [None if x is None else self._result(x) for x in function(described)]
        except _NeedsData:
            return None
        self._slots.clear()
        needed = {x.slot for x in self._results if x}
        for _, sources, last_used in reversed(self._steps):
            last_used += set(sources) - needed
            needed.update(sources)
        return self

    def run(self, slots: list[Any]) -> list[Any]:
        """The function's results, for a list of tensors like those planned for. The list is used up."""
        for step, sources, last_used in self._steps:
            slots += step([slots[source] for source in sources])
            for slot in last_used:
                slots[slot] = None
        return [x and (slots[x.slot].as_strided(*x.view) if x.view else slots[x.slot]) for x in self._results]

    def append(self, executable: Executable, inputs: Sequence[Any]) -> list[Any]:
        """Add a step, and describe its results."""
        self._steps.append((executable, [_slot_of(x) for x in inputs], []))
        return [self._new_slot(*buffer, executable.device, address=0) for buffer in executable.plan.results]

    def append_view(self, x: "Described", layout: Tensor) -> Any:
        """Add a step that takes a view with an address of its own, and describe it."""
        offset = int(layout.storage_offset())
        self._steps.append((partial(_offset_view, layout.shape, layout.stride(), offset), [x.slot], []))
        return self._new_slot(layout.shape, layout.stride(), x.dtype, x.device, x.address + offset * x.dtype.itemsize)

    def append_empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        """Add a step that allocates, and describe its tensor."""
        self._steps.append((lambda _: [torch.empty(shape, dtype=dtype, device=device)], [], []))
        return self._new_slot(shape, torch.empty(shape, device="meta").stride(), dtype, device, address=0)

    def _new_slot(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device, address: int
    ) -> Any:
        layout = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        self._slots.append(Described(self, len(self._slots), layout, device, address % VECTOR_BYTES))
        return self._slots[-1]

    def _result(self, x: Any) -> _Result:
        whole, view = self._slots[_slot_of(x)], (x.shape, x.stride())
        return _Result(x.slot, None if view == (whole.shape, whole.stride()) else view)


def _offset_view(shape: Sequence[int], strides: Sequence[int], offset: int, tensors: list[Tensor]) -> list[Tensor]:
    return [tensors[0].as_strided(shape, strides, tensors[0].storage_offset() + offset)]


class _NeedsData(Exception):
    """The function did something that neither an op nor a view does."""


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise _NeedsData


def _slot_of(x: Any) -> int:
    return x.slot if type(x) is Described else _refuse()


def _view_method(function: Callable[..., Tensor]) -> Callable[..., "Described"]:
    def method(self: "Described", *args: Any) -> "Described":
        try:
            layout = function(self.layout, *args)
        except RuntimeError:  # as when a reshape must copy
            _refuse()
        if layout.dtype != self.dtype or not (layout is self.layout or layout._is_view()):
            _refuse()
        if layout.storage_offset():
            return self.launches.append_view(self, layout)
        return Described(self.launches, self.slot, layout, self.device, self.address)

    return method


class Described:
    """A view of the tensor in a slot, without its data. It has the part of a tensor's interface that views need."""

    def __init__(self, launches: LaunchList, slot: int, layout: Tensor, device: torch.device, address: int) -> None:
        """`layout` is a meta tensor. Of the `address`, only the alignment is real."""
        self.launches, self.slot, self.layout, self.device, self.address = launches, slot, layout, device, address
        self.shape, self.ndim, self.dtype, self.stride = layout.shape, layout.ndim, layout.dtype, layout.stride

    def data_ptr(self) -> int:
        return self.address

    def new_empty(self, shape: Sequence[int], *, dtype: torch.dtype) -> "Described":
        return self.launches.append_empty(shape, dtype, self.device)

    t = _view_method(Tensor.t)
    mT = property(_view_method(lambda x: x.mT))
    permute = _view_method(Tensor.permute)
    expand = _view_method(Tensor.expand)
    reshape = view = _view_method(Tensor.view)
    __getitem__ = _view_method(Tensor.__getitem__)

    __getattr__ = __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = _refuse
    __torch_function__: Any = classmethod(_refuse)
