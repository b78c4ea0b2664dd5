"""Sees shapes and slices as the user wrote them. A column's size is true, and the number of rows stays unknown."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ...ir.serialization import is_block
from ..refusal import Refusal
from ..spelling import Spelling, flattened
from . import tags as tagging
from .recorder import CoordinateRecorder
from .row_groups import RowGroups

_RESHAPES = {"view", "reshape", "unflatten", "expand", "broadcast_to"}
_TAKE_SIZES = _RESHAPES | {new + name for new in ("", "new_") for name in ("zeros", "ones", "empty", "full")}
# A cast still decides a result's type after these.
_KEEP_CASTS = _RESHAPES | {"flatten", "view_as", "reshape_as", "squeeze", "unsqueeze", "contiguous", "clone", "detach"}
_KEEP_CASTS |= {"transpose", "permute", "__getitem__", "narrow", "chunk", "split", "unbind", "cat", "stack", "flip"}
_KEEP_CASTS |= {"mT", "T", "t", "swapaxes", "movedim"}

_UNKNOWN = "one program serves any number of rows; pass a size in `args`"


class RowCount(int):
    """A stand-in's size along its rows. It can go into a shape, but the function cannot learn its value."""

    __hash__ = int.__hash__
    groups: RowGroups | None = None  # if it counts the rows of a matrix, which may be cut into groups

    def __mul__(self, other: Any) -> Any:
        return RowCount(int.__mul__(self, other)) if isinstance(other, int) else _refuse()

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        if self.groups and type(other) is int and is_block((other, 1)):
            other = self.groups.stand_in_size(other)
        return (
            RowCount(int.__floordiv__(self, other))
            if isinstance(other, int) and not int.__mod__(self, other)
            else _refuse()
        )

    def __eq__(self, other: object) -> bool:
        return int.__eq__(self, other) if type(other) is RowCount else _refuse()

    def __ne__(self, other: object) -> bool:
        return not self == other


def _refuse(*_: Any) -> NoReturn:
    raise Refusal(f"cannot compute with the `shape` of its rows: {_UNKNOWN}")


for _name in ["lt", "le", "gt", "ge", "bool", "int", "float", "neg", "abs", "rfloordiv"]:
    setattr(RowCount, f"__{_name}__", _refuse)
for _name in ["add", "sub", "truediv", "mod", "divmod", "pow", "lshift", "rshift", "and", "or", "xor"]:
    setattr(RowCount, f"__{_name}__", _refuse)
    setattr(RowCount, f"__r{_name}__", _refuse)


class CoordinateSpelling(Spelling):
    _recorder: CoordinateRecorder

    def _check_shapes(self, name: str, args: tuple[Any, ...], arguments: list[Any]) -> None:
        if name not in _TAKE_SIZES and any(type(x) is RowCount for x in arguments):
            raise Refusal(_UNKNOWN)
        if name == "as_strided":
            raise Refusal("a program does not know a tensor's strides; use unflatten and slices")
        if name in ("__getitem__", "__setitem__"):  # torch drops a slice that covers the stand-in's few rows
            indices = [index for index in flattened([args[1]]) if index is not None]
            ellipsis = next((at for at, index in enumerate(indices) if index is Ellipsis), len(indices))
            cuts = [at for at, index in enumerate(indices) if isinstance(index, slice) and index != slice(None)]
            dims = [at if at < ellipsis else at - len(indices) for at in cuts]
            self._recorder.check_not_over_rows(args[0], dims[: args[0].ndim])

    def _plain(self, value: Any, operands: list[Any]) -> Any:
        if type(value) is torch.Size:
            return super()._plain(tuple(value), operands)
        return int.__int__(value) if type(value) is RowCount else super()._plain(value, operands)

    def _run(self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "dropout" and any(isinstance(x, Tensor) for x in (*args[1:], *kwargs.values())):
            return _dropout(*args, **kwargs)
        if self._recorder.builder.has_columns and (name in _RESHAPES or name == "repeat_interleave"):
            result = self._reshaped(name, func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        operands = [x for x in flattened(args[:1]) if isinstance(x, Tensor)]
        if name in _KEEP_CASTS and operands and all(map(self.is_explicitly_cast, operands)):
            self.explicitly_cast += flattened([result])
        return result

    def _reshaped(self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operation whose sizes may include that of a group of rows."""
        groups = self._recorder.row_groups
        if not (args and isinstance(args[0], Tensor)):
            return func(*args, **kwargs)
        x, tags = args[0], self._recorder.tags_of(args[0])
        if name == "unflatten":
            named = dict(zip(("dim", "sizes"), args[1:], strict=False)) | kwargs
            if len(named["sizes"]) == 2 and named["sizes"][1] not in (1, -1) and groups.counts_rows(tags, named["dim"]):
                return func(x, named["dim"], (named["sizes"][0], groups.stand_in_size(named["sizes"][1])))
        elif name == "repeat_interleave":
            named = dict(zip(("repeats", "dim"), args[1:], strict=False)) | kwargs
            if groups.size and named.get("dim") is not None and groups.counts_groups(tags, named["dim"]):
                return func(x, groups.stand_in_size(named["repeats"]), named["dim"])
        elif all(type(size) is int for size in flattened([*args[1:], *kwargs.values()])):
            return self._viewed(name, func, x, flattened([*args[1:], *kwargs.values()]))
        return func(*args, **kwargs)

    def _viewed(self, name: str, func: Callable[..., Any], x: Tensor, sizes: list[int]) -> Tensor:
        groups = self._recorder.row_groups
        if groups.size:
            sizes = groups.sizes_for(sizes, self._recorder.tags_of(x), expands=name not in ("view", "reshape"))
        try:
            return func(x, sizes)
        except RuntimeError:
            # A stand-in has too few rows for even one group.
            if not groups.size and -1 in sizes[:-1] and is_block((size := sizes[sizes.index(-1) + 1], 1)):
                groups.stand_in_size(size)
            raise

    def _answer(self, name: str, args: tuple[Any, ...], result: Any) -> Any:
        if name not in ("shape", "size", "numel", "nelement", "__len__"):
            return result if name == "__iter__" else super()._answer(name, args, result)
        x, tags = args[0], self._recorder.tags_of(args[0])
        sizes = [self._size(tags, dim) for dim in range(x.ndim)]
        if isinstance(result, torch.Size):
            return torch.Size(sizes)
        if name == "size" and args[1:]:
            return sizes[args[1]]
        asked = sizes[:1] if name == "__len__" else sizes
        # `size(dim=...)` does not show its axis here, so any of that size counts.
        counts_rows = any(type(x) is RowCount and (name != "size" or int.__eq__(x, result)) for x in asked)
        if counts_rows and name == "__len__":
            raise Refusal(_UNKNOWN)
        return RowCount(result) if counts_rows else result

    def _size(self, tags: np.ndarray, dim: int) -> int:
        """What the function is told of one axis."""
        groups, axes = self._recorder.row_groups, tagging.axes_along(tags, dim)
        if not axes:
            return tags.shape[dim]
        if axes == (groups.inner,) and tags.shape[dim] == groups.sizes[groups.inner]:
            return groups.size
        count = RowCount(tags.shape[dim])
        count.groups = groups if self._recorder.builder.has_columns and groups.counts_rows(tags, dim) else None
        return count


def _dropout(input: Tensor, p: Any = 0.5, training: Any = True, inplace: bool = False, *, train: Any = None) -> Tensor:
    """`F.dropout`, where the probability or the mode is known only when the kernel runs.

    A kernel cannot raise an error, so a probability outside [0, 1] gives NaN.
    """
    keep = 1 - torch.as_tensor(p * (training if train is None else train))
    scale = torch.where((keep < 0) | (keep > 1), torch.nan, torch.where(keep == 0, 0, keep.reciprocal()))
    factor = torch.empty_like(input).bernoulli_(keep) * scale
    return input.mul_(factor) if inplace else input * factor
