"""Tensors without data, on which a function that only calls ops and takes views leaves a `LaunchList`."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from ...plans.strided import VECTOR_BYTES, Strided, dense_strides, view_strides
from ...runtime.execution import Executable, LaunchList, PlacedExecutable
from ...runtime.instructions import Alias, Place
from ...runtime.plan import Buffer
from ...runtime.sizes import gcd


def describe(slot: int, x: Any) -> Strided:
    """What a plan may know of a tensor, real or described."""
    alignment = math.gcd(x.data_ptr(), VECTOR_BYTES)
    is_constant = type(x) is Described and x.place.slot in x.launches.constant_slots
    return Strided(slot, x.dtype, tuple(x.shape), x.stride(), alignment, is_constant=is_constant)


class NeedsData(Exception):
    """The function did something that neither an op nor a view does."""


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise NeedsData


class LaunchListBuilder:
    """Collects the steps that ops add, and the buffers that they write."""

    def __init__(self, device: torch.device, inputs: int) -> None:
        self._device, self._inputs = device, inputs
        self._steps: list[PlacedExecutable] = []
        self._contents: list[Buffer | Alias] = []
        self._given: dict[int, Buffer] = {}
        self.constant_slots: set[int] = set()

    def input(self, x: Strided, device: torch.device) -> "Described":
        if x.is_constant:
            self.constant_slots.add(x.slot)
        self._given[x.slot] = layout = Buffer(x.shape, x.strides, x.dtype)
        return Described(self, Place(x.slot), layout, device, x.alignment)

    def allocate(self, buffer: Buffer) -> "Described":
        return Described(self, Place(self._new_slot(buffer)), buffer, self._device, VECTOR_BYTES)

    def append(self, executable: Executable, inputs: Sequence[Any]) -> list[Any]:
        """Add a step, and describe its results."""
        results = [*map(self.allocate, executable.plan.results)]
        places = [x.place if type(x) is Described else _refuse() for x in (*inputs, *results)]
        places += [Place(self._new_slot(buffer)) for buffer in executable.plan.workspaces]
        self._steps.append(PlacedExecutable(executable, places))
        return results

    def finish(self, results: Sequence[Any]) -> LaunchList:
        """The list that returns `results`: descriptions, and constants such as None."""
        if any(isinstance(x, torch.Tensor) for x in results):
            _refuse()
        constants = [x for x in results if type(x) is not Described]
        positions, slots = iter(range(-len(constants), 0)), dict[Alias, int]()
        returned = [self._slot_of(x, slots) if type(x) is Described else next(positions) for x in results]
        return LaunchList(self._device, self._inputs, self._contents, self._steps, returned, constants)

    def _new_slot(self, content: Buffer | Alias) -> int:
        self._contents.append(content)
        return self._inputs + len(self._contents) - 1

    def _slot_of(self, x: "Described", slots: dict[Alias, int]) -> int:
        """Equal views are one tensor, or autograd would keep each as a `.grad`."""
        alias, (slot, offset) = Alias(x.place, x.layout), x.place
        if alias in slots:
            return slots[alias]
        whole: Any = self._given[slot] if slot < self._inputs else self._contents[slot - self._inputs]
        is_free = slot >= self._inputs and slot not in slots.values()
        if offset == 0 and is_free and x.layout.nbytes == whole.nbytes:
            self._contents[slot - self._inputs] = x.layout  # it is allocated as the view
        elif offset != 0 or x.layout != whole:
            slot = self._new_slot(alias)
        return slots.setdefault(alias, slot)


class Described:
    """A view of the tensor in a slot. It has the part of a tensor's interface that views need."""

    def __init__(
        self, launches: LaunchListBuilder, place: Place, layout: Buffer, device: torch.device, alignment: int
    ) -> None:
        self.launches, self.place, self.layout = launches, place, layout
        self.device, self._alignment = device, alignment
        self.shape, self.dtype, self.ndim = layout.shape, layout.dtype, len(layout.shape)

    def data_ptr(self) -> int:
        """Only its alignment is real."""
        return gcd(self._alignment, self.place.offset)

    def stride(self, axis: int | None = None) -> Any:
        return self.layout.strides if axis is None else self.layout.strides[axis]

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def new_empty(self, shape: Sequence[int], *, dtype: torch.dtype | None = None) -> "Described":
        return self.launches.allocate(Buffer(tuple(shape), dense_strides(shape), dtype or self.dtype))

    def detach(self) -> "Described":
        """Autograd takes no result of a launch list for a view."""
        return self

    def permute(self, *order: Any) -> "Described":
        order = _unpacked(order)
        return self._strided([self.shape[axis] for axis in order], [self.stride(axis) for axis in order])

    @property
    def mT(self) -> "Described":
        return self.permute(*range(self.ndim - 2), -1, -2)

    def t(self) -> "Described":
        return self.mT if self.ndim == 2 else self

    def expand(self, *shape: Any) -> "Described":
        shape = _unpacked(shape)
        padded = self[(None,) * (len(shape) - self.ndim)]
        sizes = [old if size == -1 else size for size, old in zip(shape, padded.shape, strict=True)]
        strides = [padded.stride(axis) if size == padded.shape[axis] else 0 for axis, size in enumerate(sizes)]
        return self._strided(sizes, strides)

    def view(self, *shape: Any) -> "Described":
        if isinstance(shape[0], torch.dtype):
            return self._retyped(shape[0])
        shape = _unpacked(shape)
        if -1 in shape:
            known = -math.prod(shape) or _refuse()
            shape = tuple(self.numel() // known if size == -1 else size for size in shape)
        strides = view_strides(self.shape, self.stride(), shape)
        return _refuse() if strides is None else self._strided(shape, strides)

    reshape = view

    def flatten(self, first: int = 0, last: int = -1) -> "Described":
        stop = last % self.ndim + 1
        return self.view(*self.shape[:first], math.prod(self.shape[first:stop]), *self.shape[stop:])

    def __getitem__(self, key: Any) -> "Described":
        parts = list(key) if type(key) is tuple else [key]
        rest = next((position for position, part in enumerate(parts) if part is ...), len(parts))
        parts[rest : rest + 1] = [slice(None)] * (self.ndim - sum(x is not None and x is not ... for x in parts))
        axes, shape, strides, skipped = zip(*self.layout[:2], strict=True), [], [], 0
        for part in parts:
            size, stride = (1, 1) if part is None else next(axes)
            if part is None or isinstance(part, slice):
                start, length, step = _clamped(part or slice(None), size)
                shape.append(length)
                strides.append(stride * step)
            else:
                start = part + size if part < 0 else part
            skipped += start * stride
        return self._strided(shape, strides, skipped)

    def _strided(self, shape: Sequence[int], strides: Sequence[int], skipped: int = 0) -> "Described":
        place = Place(self.place.slot, self.place.offset + skipped * self.dtype.itemsize)
        layout = Buffer(tuple(shape), tuple(strides), self.dtype)
        return Described(self.launches, place, layout, self.device, self._alignment)

    def _retyped(self, dtype: torch.dtype) -> "Described":
        old, new = self.dtype.itemsize, dtype.itemsize
        layout = self.layout._replace(dtype=dtype)
        if old != new:
            *strides, length = (x * old for x in (*self.stride()[:-1], self.shape[-1]))
            if self.stride(-1) != 1 or any(x % new for x in (*strides, length, self.data_ptr())):
                _refuse()
            layout = Buffer((*self.shape[:-1], length // new), (*(x // new for x in strides), 1), dtype)
        return Described(self.launches, self.place, layout, self.device, self._alignment)

    __getattr__ = __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = _refuse
    __torch_function__: Any = classmethod(_refuse)


def _unpacked(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    """torch takes sizes one by one, or as one sequence."""
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes


def _clamped(part: slice, size: int) -> tuple[int, int, int]:
    """A slice's start, length and step. `slice.indices` would need a real int."""

    def bound(given: int | None, default: int) -> int:
        return default if given is None else max(given + size, 0) if given < 0 else min(given, size)

    start, step = bound(part.start, 0), part.step or 1
    return start, max(-((start - bound(part.stop, size)) // step), 0), step
