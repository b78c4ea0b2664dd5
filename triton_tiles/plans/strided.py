"""Strided tensors without their data, and how they become kernel arguments."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ..kernels.gemm.shared_memory import WINDOW
from ..language.view import Counting, GroupStride, View
from ..runtime.plan import Descriptor, Int, Number, Pointer
from ..runtime.sizes import gcd

VECTOR_BYTES = 16  # the widest load, and TMA's unit of alignment
CACHE_LINE_BYTES = 128
COUNTING = -1  # in place of a slot: a counting tensor, whose elements are their own offsets


class Strided(NamedTuple):
    """The buffer in `slot`, at a multiple of `alignment` bytes. Alignment 0 marks a tensor that has no memory.

    With a `grouping`, that says how the last axis is addressed, and its own stride only that it is not broadcast.
    """

    slot: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int = VECTOR_BYTES
    offset: int = 0  # in bytes
    grouping: GroupStride | None = None
    is_constant: bool = False  # no kernel that may still be running writes it, so it can be read before the wait

    def broadcast_to(self, shape: Sequence[int]) -> "Strided":
        """The tensor broadcast to `shape`. Axes of size 1 get stride 0, as the new ones do."""
        strides = [stride if size != 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=tuple(shape), strides=(*[0] * (len(shape) - len(strides)), *strides))

    def without_repeats(self, inner: int) -> "Strided":
        """The tensor with size 1 along its broadcast axes, except among the last `inner`."""
        outer = [size if stride else 1 for size, stride in zip(self.shape[:-inner], self.strides, strict=False)]
        return self._replace(shape=(*outer, *self.shape[-inner:]))

    def select(self, axes: Iterable[int]) -> "Strided":
        """The tensor with just these axes, in this order."""
        axes = tuple(axes)
        return self._replace(
            shape=tuple(self.shape[axis] for axis in axes), strides=tuple(self.strides[axis] for axis in axes)
        )

    def inserted(self, position: int, size: int, stride: int = 0) -> "Strided":
        return self._replace(
            shape=(*self.shape[:position], size, *self.shape[position:]),
            strides=(*self.strides[:position], stride, *self.strides[position:]),
        )

    def narrowed(self, axis: int, start: int, size: int, step: int = 1) -> "Strided":
        """A slice along one axis."""
        shape, strides, skipped = list(self.shape), list(self.strides), start * self.strides[axis] * self.dtype.itemsize
        shape[axis], strides[axis] = size, strides[axis] * step
        alignment = self.alignment and gcd(self.alignment, skipped)
        return self._replace(
            shape=tuple(shape), strides=tuple(strides), alignment=alignment, offset=self.offset + skipped
        )

    def transposed(self) -> "Strided":
        (*batch, m, n), (*outer, down, across) = self.shape, self.strides
        return self._replace(shape=(*batch, n, m), strides=(*outer, across, down))

    @property
    def needs_64_bits(self) -> bool:
        reach = sum(size * stride for size, stride in zip(self.shape, self.strides, strict=True))
        if self.grouping:
            reach += self.shape[-1] // self.grouping.size * self.grouping.between
        return reach >= 2**31

    def pointer(self) -> Pointer | Number | Counting:
        if self.slot == COUNTING and self.grouping and not (self.offset or any(self.strides[:-1])):
            return Counting(0)  # a constant, so that the compiler knows the number of each register's column
        if self.slot == COUNTING:
            return Counting(Int(self.offset // self.dtype.itemsize, wide=self.needs_64_bits))
        if not self.alignment:
            return Number(self.slot, self.dtype)
        return Pointer(self.slot, self.dtype, self.alignment, self.offset)

    def view(self, spanning: Iterable[int] = ()) -> View:
        """The tensor as a kernel's `View`. A stride of 0 means broadcast, except along the axes `spanning`."""
        spanned, vector = {axis % len(self.shape) for axis in spanning}, VECTOR_BYTES // self.dtype.itemsize

        def argument(stride: int, spans: bool) -> Any:
            if stride == 0:
                return 0 if spans else None
            if self.slot == COUNTING and stride > 1:  # nothing is loaded, so its factors would only cause compiles
                return Int(stride, wide=self.needs_64_bits)
            return 1 if stride == 1 else Int(stride, gcd(stride, vector), self.needs_64_bits)

        strides = [argument(stride, axis in spanned) for axis, stride in enumerate(self.strides)]
        if grouping := self.grouping:
            between, within = argument(grouping.between, spans=True), argument(grouping.within, spans=True)
            strides[-1] = grouping._replace(between=between, within=within)
        return View(self.pointer(), tuple(strides))

    @property
    def suits_tma(self) -> bool:
        """Whether TMA can read it, with the last axis as the contiguous one."""
        *outer, innermost = self.strides
        return (
            self.alignment == VECTOR_BYTES
            and self.dtype != torch.bool
            and not self.grouping
            and (innermost == 1 or self.shape[-1] == 1)
            and (outer[-1] != 0 or self.shape[-2] == 1)
            and all(stride * self.dtype.itemsize % VECTOR_BYTES == 0 for stride in outer)
        )

    def descriptor(self, rows: int, columns: int) -> Descriptor:
        """The tensor as a TMA descriptor, in which broadcast batch axes have size 1."""
        outer = [(size, stride) if stride else (1, VECTOR_BYTES) for size, stride in zip(self.shape, self.strides)]  # noqa: B905
        shape, strides = zip(*outer[:-1], (self.shape[-1], 1), strict=True)
        return Descriptor(self.slot, self.dtype, shape, strides, (*[1] * (len(shape) - 2), rows, columns), self.offset)

    def ragged_descriptor(self, rows: int, columns: int) -> Descriptor:
        """The matrix as a descriptor whose blocks can end at any row.

        TMA keeps a block inside a window of `WINDOW` rows, and the second axis picks the row at which that window ends.
        The first axis steps back by one window, as addresses wrap round at 2**64. Moving the base address back instead
        would fault: a load touches that address even where no block lies.
        """
        (length, width), stride, window = self.shape[-2:], self.strides[-2], WINDOW.value
        shape, strides = (window + 1, length + 1, window, width), (2**64 // window - stride, stride, stride, 1)
        return Descriptor(self.slot, self.dtype, shape, strides, (1, 1, rows, columns), self.offset)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a dense tensor. `order` lists the axes from the outermost in memory to the innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def view_strides(shape: Sequence[int], strides: Sequence[int], wanted: Sequence[int]) -> tuple[int, ...] | None:
    """The strides of a tensor's view in the `wanted` shape, or None if it would take a copy."""
    if not all(shape):
        return dense_strides(wanted)
    (runs,) = merge_axes([Strided(0, torch.uint8, tuple(shape), tuple(strides))])
    pending, found, left, step = list(zip(runs.shape, runs.strides, strict=True)), [], 1, 1
    for size in reversed(wanted):
        if left == 1 and size != 1 and pending:
            left, step = pending.pop()
        if left % size:
            return None
        found.append(step)
        left, step = left // size, step * size
    return tuple(reversed(found)) if left == 1 and not pending else None


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def merge_axes(tensors: Sequence[Strided]) -> list[Strided]:
    """Tensors of one shape in as few axes as possible: neighbours merge where every tensor steps evenly across."""
    sizes: list[int] = []
    kept: list[int] = []
    for axis, size in enumerate(tensors[0].shape):
        if size == 1:
            continue
        if kept and all(tensor.strides[kept[-1]] == tensor.strides[axis] * size for tensor in tensors):
            sizes[-1] *= size
            kept[-1] = axis
        else:
            sizes.append(size)
            kept.append(axis)
    return [tensor.select(kept)._replace(shape=tuple(sizes)) for tensor in tensors]


def extent(size: int, along: Iterable[tuple[Strided, int]]) -> Int:
    """A size, for tensors that have it `along` an axis each. Its factors matter only where one is contiguous."""
    vectors = [VECTOR_BYTES // tensor.dtype.itemsize for tensor, axis in along if tensor.strides[axis] == 1]
    return Int(size, gcd(size, max(vectors, default=1)))


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def power_of_two(size: int, least: int, most: int) -> int:
    """The smallest power of two that holds `size`, within limits."""
    return min(max(1 << max(min(size, most) - 1, 0).bit_length(), least), most)


def spanning_view(tensor: Strided) -> View:
    return tensor.view(spanning=range(len(tensor.shape)))
