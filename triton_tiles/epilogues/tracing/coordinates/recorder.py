"""A recorder whose stand-ins carry tags, so that it can follow views, slices and concatenations.

A stand-in's storage holds one value of the graph, and a tag for each element. A view needs no node: it only looks at
the tags differently. An operation gathers the columns that meet in it, and refuses elements of different rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ...ir.primitives import REDUCTIONS, computed_in
from ..operations import CONSTANTS, COPIES
from ..recorder import ProgramRecorder, storage_key
from ..refusal import NEEDS_CONSTANT, Refusal
from . import reductions
from . import tags as tagging
from .decompositions import DECOMPOSITIONS, WITH_DETACH
from .graph import EpilogueGraph
from .row_groups import RowGroups
from .tags import columns_of, rows_of, tagged

_SLICES = {"slice", "select", "split", "split_with_sizes", "unbind", "squeeze"}
_VIEWS = {"view", "_unsafe_view", "_reshape_alias", "expand", "unsqueeze", "alias", "detach", "view_of", "as_strided"}
_VIEWS |= {"permute", "transpose", "t", *_SLICES}
# These only move elements, or fill in a constant, so running them on the tags shows what they do.
_MOVES = {"cat", "stack", "flip", "roll", "repeat", "constant_pad_nd", "slice_scatter", "select_scatter"}
_MOVES |= {"slice_backward", "select_backward"}
_INDEXED = {"max": "max", "min": "min", "argmax": "max", "argmin": "min"}
_MOST_LISTED = 64  # distinct numbers in a `torch.tensor([...])`


def _named(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = func._schema.arguments
    given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)}
    return {parameter.name: parameter.default_value for parameter in parameters} | given | kwargs


def _listed(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """As torch's reductions read them: none means all."""
    return sorted(dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank)) if rank)


def _check_one_row(rows: np.ndarray) -> None:
    if tagging.mixed_axes(rows):
        raise Refusal("it combines elements of different rows, which may lie in different tiles; do that outside")


class CoordinateRecorder(ProgramRecorder):
    """The graph's last input is the seed. See `reductions.reduce` for `whole_rows`."""

    builder: EpilogueGraph

    def __init__(self, graph: EpilogueGraph, row_groups: RowGroups, whole_rows: bool) -> None:
        super().__init__(graph.inputs, graph.rank)
        self.builder, self.row_groups, self.sizes, self._whole_rows = graph, row_groups, row_groups.sizes, whole_rows
        self._tags: dict[int, np.ndarray] = {}
        self._draws = 0

    def tags_of(self, x: Tensor) -> np.ndarray:
        self.meaning_of(x)
        stored = self._tags[storage_key(x)]
        strides = [stride * stored.itemsize for stride in x.stride()]
        return np.lib.stride_tricks.as_strided(stored[x.storage_offset() :], x.shape, strides)

    def bind(self, tensor: Tensor, meaning: Any) -> Tensor:
        """A new stand-in starts as one column that all rows share."""
        self._tags.setdefault(
            storage_key(tensor), np.zeros(tensor.untyped_storage().nbytes() // tensor.itemsize, np.int64)
        )
        return super().bind(tensor, meaning)

    def stand_in(self, like: Tensor, meaning: Any, tags: np.ndarray | int = 0) -> Tensor:
        if not like.numel():  # it still needs a storage to be known by
            return super().stand_in(like.new_empty(1), meaning).resize_(like.shape)
        tensor = super().stand_in(like, meaning)
        self.tags_of(tensor)[...] = tags
        return tensor

    def elementwise(self, like: Tensor, args: Sequence[Any], compute: Callable[[Sequence[Any]], int]) -> Tensor:
        if not like.numel():
            return self.stand_in(like, self.builder.const(0, like.dtype))
        tensors = [x for x in args if isinstance(x, Tensor)]
        tags = [np.broadcast_to(self.tags_of(x), like.shape) for x in tensors]
        rows, keys = np.zeros(like.shape, np.int64), np.zeros(like.shape, np.int64)
        for of_operand in tags:
            rows |= rows_of(of_operand)
            keys = keys * tagging.MAX_COLUMNS + columns_of(of_operand)
        _check_one_row(rows)
        first, columns = tagging.distinct(np.asarray(keys))

        def gathered(x: Tensor, of_operand: np.ndarray) -> Tensor:
            table = columns_of(of_operand).ravel()[first]
            table = table[:1] if (table == table[0]).all() else table  # one column broadcasts
            value = self.builder.gather([self.value_of(x)], table.tolist())
            return self.stand_in(torch.empty([1] * x.ndim, dtype=x.dtype), value)

        operands = map(gathered, tensors, tags)
        value = compute([next(operands) if isinstance(x, Tensor) else x for x in args])
        return self.stand_in(like, value, tagged(rows, columns if self.builder.widths[value] > 1 else 0))

    def assign(self, target: Tensor, result: Tensor) -> Tensor:
        """The target may be a view, so its storage then holds columns of the old value and of the new."""
        graph, old, written = self.builder, self.value_of(target), self.tags_of(target)
        rows = rows_of(written | self.tags_of(result))
        _check_one_row(rows)
        written[...] = tagged(rows, columns_of(self.tags_of(result)) + graph.widths[old])
        stored = self._tags[storage_key(target)]
        value, stored[...] = self._joined([old, graph.cast(self.value_of(result), target.dtype)], stored)
        return self.bind(target, value)

    def check_not_over_rows(self, x: Tensor, dims: Sequence[int]) -> None:
        if any(tagging.runs_over_rows(self.tags_of(x), dim) for dim in dims):
            raise Refusal("a tile has only some of the rows; work along the last axis, or do this outside")

    def detached(self, x: Tensor) -> Tensor:
        return self.bind(x.clone(), self.builder.emit("detach", x.dtype, self.value_of(x)))

    def _joined(self, values: Sequence[int], tags: np.ndarray) -> tuple[int, np.ndarray]:
        """One value for tags whose columns count through those of the `values`, laid end to end, and its own tags."""
        first, columns = tagging.distinct(columns_of(tags))
        table, start = columns_of(tags).ravel()[first], 0
        operands: list[int] = []
        for value in values:
            end = start + self.builder.widths[value]
            if ((table >= start) & (table < end)).any():
                operands, start = [*operands, value], end
            else:
                table = np.where(table >= end, table - (end - start), table)
        return self.builder.gather(operands, table.tolist()) if operands else values[0], tagged(rows_of(tags), columns)

    def _literal(self, x: Tensor) -> Tensor:
        if x.numel() == 1:
            return super()._literal(x)
        numbers, places = np.unique(x.tolist(), return_inverse=True)
        if len(numbers) > _MOST_LISTED or not x.numel():
            raise Refusal(f"it lists more than {_MOST_LISTED} numbers, or none; pass the tensor in `args`")
        value, tags = self._joined(
            [self.builder.const(number, x.dtype) for number in numbers.tolist()], tagged(0, places)
        )
        return self.stand_in(x, value, tags.reshape(x.shape))

    def _operation(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.namespace == "aten" or name in COPIES or name == "view_of":
            if name in DECOMPOSITIONS:
                return self._decomposed(name, func, args, kwargs)
            if name in _VIEWS:
                return self._view(name, func, args, kwargs)
            if name in _MOVES:
                return self._move(name, func, args, kwargs)
            if name in REDUCTIONS or (name in _INDEXED and func._overloadname != "other"):
                return self._reduce(name, func, args, kwargs)
            if name in COPIES:
                result = func(*args, **kwargs)
                return self.stand_in(
                    result, self.builder.cast(self.value_of(args[0]), result.dtype), self.tags_of(args[0])
                )
            if name in CONSTANTS or name in ("empty_strided", "new_empty_strided"):
                return self._constant(name, func, args, kwargs)
            if name == "arange":
                return self._arange(func, args, kwargs)
            if name == "bernoulli_" and "generator" not in kwargs:
                return self._bernoulli(*args)
        if torch.Tag.inplace_view in func.tags and name != "detach_":
            raise Refusal("it changes a shape in place; use the form without an underscore")
        return super()._operation(name, func, args, kwargs)

    def _decomposed(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The operation first runs on the stand-ins, so that torch checks its arguments and decides the types."""
        expected = func(*map(self.unmarked, args), **kwargs)
        with self:
            args = tree_map_only(Tensor, lambda x: x.to(computed_in(x.dtype)), args)
            results = DECOMPOSITIONS[name](
                *args, **kwargs, **({"detach": self.detached} if name in WITH_DETACH else {})
            )
            if isinstance(expected, Tensor):
                return results.to(expected.dtype)
            return tuple(x if x is None else x.to(like.dtype) for x, like in zip(results, expected, strict=True))

    def _view(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, result, named = args[0], func(*args, **kwargs), _named(func, args, kwargs)
        if tree_leaves(result)[0].dtype != x.dtype:
            raise Refusal("an epilogue cannot reinterpret bits")
        is_whole = name == "slice" and not named["start"] and named["step"] == 1 and (named["end"] or 2**62) >= 2**62
        if name in _SLICES and not (is_whole and named["end"] != 0):
            self.check_not_over_rows(x, _listed(named.get("dim"), x.ndim))
        return result

    def _move(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        graph, result, named = self.builder, func(*map(self.unmarked, args), **kwargs), _named(func, args, kwargs)
        fill = named.get("value", 0)
        values = [
            graph.cast(self.value_of(fill), result.dtype)
            if isinstance(fill, Tensor)
            else graph.const(fill, result.dtype)
        ]

        def numbered(x: Tensor) -> Tensor:
            start = sum(graph.widths[value] for value in values)
            values.append(graph.cast(self.value_of(x), result.dtype))
            return torch.from_numpy(np.array(self.tags_of(x) + tagged(0, start)))

        moved = func(*tree_map_only(Tensor, numbered, args[:2] if "value" in named else args), **kwargs).numpy()
        stand_in = self.stand_in(result, *self._joined(values, moved))
        if name in ("cat", "flip", "roll"):
            self.check_not_over_rows(stand_in, _listed(named.get("dim", named.get("dims")), result.ndim))
        return stand_in

    def _reduce(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graph, x, expected, named = self.builder, args[0], func(*args, **kwargs), _named(func, args, kwargs)
        runs = reductions.find_runs(self.tags_of(x), _listed(named.get("dim"), x.ndim), self.sizes)

        def result(like: Tensor, value: int) -> Tensor:
            return self.stand_in(like, graph.cast(value, like.dtype), runs.result_tags.reshape(like.shape))

        groups = self.row_groups
        if groups.inner in runs.axes and groups.outer not in runs.axes:
            if name in _INDEXED:
                raise Refusal("it gives no index within a group of rows; use amax or amin")
            value = self._terms(x, kwargs.get("dtype"), expected)
            return result(expected, reductions.reduce_row_groups(graph, name, value, runs, groups))
        runs = reductions.in_plain_rows(graph, self.value_of(x), runs, groups, self._whole_rows)
        if name in _INDEXED and "dim" in named:
            extreme, index = reductions.first_extreme(graph, _INDEXED[name], self.value_of(x), runs, self._whole_rows)
            return result(expected, index) if name.startswith("arg") else tuple(map(result, expected, (extreme, index)))
        value = self._terms(x, kwargs.get("dtype"), expected)
        return result(
            expected, reductions.reduce(graph, f"a{name}" if name in _INDEXED else name, value, runs, self._whole_rows)
        )

    def _constant(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        result, fill = func(*map(self.unmarked, args), **kwargs), CONSTANTS.get(name, 0)
        rows = rows_of(self.tags_of(args[0])) if name.endswith("_like") else 0
        return self.stand_in(result, self._filling(args[-1] if fill is None else fill, result.dtype), rows)

    def _arange(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if any(isinstance(x, Tensor) for x in args):
            raise Refusal(NEEDS_CONSTANT)
        graph, named = self.builder, {"start": 0, "step": 1} | _named(func, args, kwargs)
        if abs(named["end"] - named["start"]) > tagging.MAX_COLUMNS * abs(named["step"]):
            raise Refusal(f"it counts more than {tagging.MAX_COLUMNS} columns")
        result = func(*args, **kwargs)
        dtype = torch.int64 if all(isinstance(x, int) for x in args) else torch.float64
        value = graph.cast(graph.index([], max(len(result), 1)), dtype)
        if named["step"] != 1:
            value = graph.emit("mul", dtype, value, graph.const(named["step"], dtype))
        if named["start"] != 0:
            value = graph.emit("add", dtype, value, graph.const(named["start"], dtype))
        return self.stand_in(result, graph.cast(value, result.dtype), tagged(0, np.arange(len(result))))

    def _bernoulli(self, target: Tensor, p: Any = 0.5) -> Tensor:
        """Every element draws by its index. Each draw has a seed of its own, far from the others."""
        graph, tags = self.builder, self.tags_of(target)
        axes = tagging.spanned_axes(tags)
        rows = tagging.every_row(self.sizes, axes)
        order = np.argsort(rows_of(tags).ravel(), kind="stable")
        if (
            not tags.size
            or tags.size % len(rows)
            or (rows != rows_of(tags).ravel()[order].reshape(len(rows), -1).T).any()
        ):
            raise Refusal("it draws for a tensor whose rows are unknown; use F.dropout on the value itself")
        width, self._draws = tags.size // len(rows), self._draws + 1
        stream = graph.const(0x9E3779B97F4A7C15 * (self._draws - 1), torch.int64)
        seed = graph.emit("add", torch.int64, len(graph.inputs) - 1, stream)
        index = graph.index(graph.axes_from_end(self.row_groups.without_inner(axes)), width)
        uniform = graph.emit("uniform", torch.float32, seed, index)
        columns = (np.argsort(order) % width).reshape(tags.shape)
        drawn = self.stand_in(torch.empty(target.shape), uniform, tagged(rows_of(tags), columns))
        with self:
            return target.copy_(drawn < p)
