"""Cuts a tensor in two, and joins tensors that may be such parts, as each of Flux's single blocks does with the last's.

Those parts are not contiguous, for which torch's `cat` takes five times as long as a copy of the whole.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.common.torch_private import SingleLevelFunction
from ..plans.strided import dense_strides


def cut_in_two(x: Tensor, bound: int, axis: int) -> tuple[Tensor, Tensor]:
    """Unlike `split`'s, these parts may be changed in place. So nothing else may read `x`."""
    return _Cut.apply(x, bound, axis)


def join_adjacent(parts: Sequence[Tensor], axis: int) -> Tensor:
    """`torch.cat(parts, axis)`."""
    return _Join.apply(axis, *parts) if _are_adjacent(parts, axis) else torch.cat(list(parts), axis)


def _joined_shape(parts: Sequence[Tensor], axis: int) -> list[int]:
    shape = list(parts[0].shape)
    shape[axis] = sum(x.shape[axis] for x in parts)
    return shape


def _are_adjacent(parts: Sequence[Tensor], axis: int) -> bool:
    """Whether they are the consecutive slices of one contiguous tensor. Their other sizes are known to agree."""
    first, strides = parts[0], dense_strides(_joined_shape(parts, axis))
    offset = first.storage_offset()
    for x in parts:
        is_next = (x.dtype, x.stride(), x.storage_offset()) == (first.dtype, strides, offset)
        if not is_next or x.untyped_storage() is not first.untyped_storage():
            return False
        offset += x.shape[axis] * strides[axis]
    return True


def _whole(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0].as_strided(_joined_shape(parts, axis), parts[0].stride())


class _Cut(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bound: int, axis: int) -> tuple[Tensor, ...]:
        ctx.axis = axis
        return tuple(part.detach() for part in x.split([bound, x.shape[axis] - bound], axis))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        is_whole = not torch.is_grad_enabled() and _are_adjacent(gradients, ctx.axis)
        return _whole(gradients, ctx.axis) if is_whole else torch.cat(gradients, ctx.axis), None, None


class _Join(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, axis: int, *parts: Tensor) -> Tensor:
        ctx.axis, ctx.lengths = axis, [x.shape[axis] for x in parts]
        return _whole(parts, axis).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradient.split(ctx.lengths, ctx.axis)
