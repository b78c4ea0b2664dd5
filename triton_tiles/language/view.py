"""A strided tensor as a kernel sees it. Nothing here picks a layout, so Gluon kernels can call all of it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..runtime.frontend import column_numbers, is_tensor, is_tuple


class View(NamedTuple):
    """An address and one stride per axis, None where the tensor is broadcast. A number may stand for the address."""

    pointer: Any
    strides: tuple[Any, ...]


class Counting(NamedTuple):
    """In place of a view's address, it makes a counting tensor: each element is its own offset, from `start`."""

    start: Any


class GroupStride(NamedTuple):
    """In place of a view's last stride, for a tile whose columns come in groups of `size`.

    The tensor has `width` elements for each group. Column `c` of a group gets element `c // repeat % period`.
    """

    between: Any
    within: Any
    size: int
    width: int
    repeat: int
    period: int


@triton.jit
def _element_in_group(stride: GroupStride, columns: tl.tensor) -> tl.tensor:
    # A tile starts where a group does. Leaving its start out lets the compiler know each register's element.
    numbers = column_numbers(columns)
    if len(columns.shape) == 2:
        numbers = numbers[None, :]
    return (numbers if stride.repeat == 1 else numbers // stride.repeat) % stride.period


@triton.jit
def pointers_at(view: View, coordinates: tl.tuple) -> tl.tensor:
    """The addresses at scalars or blocks of indices along the view's leading axes. Broadcast axes add no size."""
    pointers = view.pointer
    for axis in tl.static_range(len(coordinates)):
        if is_tuple(view.strides[axis]):
            pointers += _element_in_group(view.strides[axis], coordinates[axis]) * view.strides[axis].within
            pointers += coordinates[axis] // view.strides[axis].size * view.strides[axis].between
        elif view.strides[axis] is not None:
            pointers += coordinates[axis] * view.strides[axis]
    return pointers


@triton.jit
def mask_at(coordinates: tl.tuple, extent: tl.tuple, spanned: tl.tuple) -> tl.tensor:
    """Whether coordinates are inside the extent, along the axes where neither `extent` nor `spanned` is None."""
    inside = True
    for axis in tl.static_range(len(coordinates)):
        if extent[axis] is not None and spanned[axis] is not None:
            inside &= coordinates[axis] < extent[axis]
        if is_tuple(spanned[axis]) and spanned[axis].width < spanned[axis].period:
            inside &= _element_in_group(spanned[axis], coordinates[axis]) < spanned[axis].width
    return inside


@triton.jit
def read(view: View, coordinates: tl.tuple, extent: tl.tuple) -> tl.tensor:
    """The view's values at the coordinates. Those outside the extent are undefined.

    It uses no tile iterator, since it takes no step and must also compile in Gluon. With one, the pointwise kernel has
    the same SASS, and a copy with two arguments takes 1.3 to 1.7 times as long in the interpreter.
    """
    if is_tensor(view.pointer) and view.pointer.dtype.is_ptr():
        return tl.load(pointers_at(view, coordinates), mask_at(coordinates, extent, view.strides))
    elif is_tuple(view.pointer):
        return pointers_at(View(view.pointer.start, view.strides), coordinates)
    else:
        return view.pointer


@triton.jit
def write(view: View, coordinates: tl.tuple, extent: tl.tuple, value: tl.tensor) -> None:
    pointers, value = tl.broadcast(pointers_at(view, coordinates), value)
    tl.store(pointers, value, mask_at(coordinates, extent, view.strides))
