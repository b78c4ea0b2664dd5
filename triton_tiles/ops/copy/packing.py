"""`pack` and `unpack`: copies to and from the interleaved layouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...layouts import ChannelInterleaved, ColumnMajorInterleaved, RowMajorInterleaved
from .api import check_copied, copy

Interleaved: TypeAlias = RowMajorInterleaved | ColumnMajorInterleaved | ChannelInterleaved


@dataclass(frozen=True, eq=False)
class Packed:
    """A tensor of `shape`, stored in `layout`. `data` has the shape `layout.storage_shape(shape)`."""

    data: Tensor
    layout: Interleaved
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        check_copied("data", self.data)
        _check_layout(self.layout)
        stored = self.layout.storage_shape(self.shape)
        if tuple(self.data.shape) != stored or min(self.shape) < 0:
            raise ValueError(
                f"data has shape {tuple(self.data.shape)}, but {self.layout} stores {tuple(self.shape)} as {stored}"
            )


def pack(x: Tensor, layout: Interleaved) -> Packed:
    """Copy `x` into an interleaved layout. A last group that `x` does not fill is padded with zeros."""
    check_copied("x", x)
    _check_layout(layout)
    axis, order = _axes(layout)
    if x.ndim != len(order) - 1:
        raise ValueError(f"{layout} describes {len(order) - 1} dimensions, but x has shape {tuple(x.shape)}")
    if x.shape[axis] % layout.interleave:
        return Packed(_Padded.apply(x, layout, tuple(x.shape), True), layout, tuple(x.shape))
    return Packed(copy(_as_stored(x, layout, layout.interleave)), layout, tuple(x.shape))


def unpack(packed: Packed) -> Tensor:
    """The contiguous tensor that `packed` holds."""
    if not isinstance(packed, Packed):
        raise TypeError(f"packed must be a tt.Packed, as tt.pack returns, not {type(packed).__name__}")
    axis, order = _axes(packed.layout)
    if packed.shape[axis] % packed.layout.interleave:
        return _Padded.apply(packed.data, packed.layout, packed.shape, False)
    return copy(packed.data.permute([order.index(other) for other in range(len(order))])).view(packed.shape)


def _check_layout(layout: object) -> None:
    if not isinstance(layout, (RowMajorInterleaved, ColumnMajorInterleaved, ChannelInterleaved)):
        raise TypeError(
            f"layout must be RowMajorInterleaved(k), ColumnMajorInterleaved(k) or ChannelInterleaved(k), not {layout!r}"
        )


def _axes(layout: Interleaved) -> tuple[int, tuple[int, ...]]:
    """The axis that is split into (group, place in the group), and then the order in which the axes are stored."""
    if isinstance(layout, ChannelInterleaved):
        return 1, (0, 1, 3, 4, 2)
    return (1, (1, 0, 2)) if layout.strided_axis else (0, (0, 2, 1))


def _as_stored(x: Tensor, layout: Interleaved, width: int) -> Tensor:
    axis, order = _axes(layout)
    return x.unflatten(axis, (x.shape[axis] // width, width)).permute(order)


def _matching_parts(x: Tensor, data: Tensor, layout: Interleaved) -> list[tuple[Tensor, Tensor]]:
    """Views of both, in the stored shape: of the whole groups, and of what the last group holds."""
    (axis, order), width = _axes(layout), layout.interleave
    groups, rest = x.shape[axis] // width, x.shape[axis] % width
    whole, last = data.narrow(order.index(axis), 0, groups), data.narrow(order.index(axis), groups, 1)
    return [
        (_as_stored(x.narrow(axis, 0, groups * width), layout, width), whole),
        (_as_stored(x.narrow(axis, groups * width, rest), layout, rest), last[..., :rest]),
    ]


class _Padded(torch.autograd.Function):
    """Packs a tensor of `shape`, or unpacks one. Each is the other's transpose."""

    @staticmethod
    def forward(given: Tensor, layout: Interleaved, shape: Sequence[int], packs: bool) -> Tensor:
        result = given.new_empty(layout.storage_shape(shape) if packs else shape)
        if packs:
            axis, order = _axes(layout)
            result.select(order.index(axis), -1).zero_()
            for plain, packed in _matching_parts(given, result, layout):
                copy(plain, out=packed)
        else:
            for plain, packed in _matching_parts(result, given, layout):
                copy(packed, out=plain)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.layout, ctx.shape, ctx.packs = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Padded.apply(gradient, ctx.layout, ctx.shape, not ctx.packs), None, None, None

    @staticmethod
    def vmap(info: Any, in_dims: Any, given: Tensor, layout: Interleaved, *_: Any) -> Any:
        raise NotImplementedError(f"vmap takes pack and unpack only at sizes that {layout} need not pad")
