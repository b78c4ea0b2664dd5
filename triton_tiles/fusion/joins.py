"""Spares the copies that joining a branch's result to other features, or cutting it in two, would make."""

import dataclasses
import functools
import operator
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from ..ops.branch.branch import Branch
from ..ops.branch.function import run_branch
from ..ops.branch.margins import join_in_margins
from ..plans.strided import VECTOR_BYTES
from .adjacent import cut_in_two, join_adjacent
from .graph import SizeProduct, add_call, is_parameter, name_of, value_of

_WHOLE = slice(None)


def store_between_margins(graph: Graph) -> None:
    """For a `cat` along features, the branch that makes the widest part leaves room for the others beside it."""
    for node in [x for x in graph.nodes if name_of(x) in ("cat", "concat") and _joins_features(x)]:
        parts = node.args[0]
        widths = [value_of(x).shape[-1] for x in parts]
        stored = widths.index(max(widths))
        if not _is_only_read_by(parts[stored], node) or parts.count(parts[stored]) > 1:
            continue
        call, index = parts[stored].args
        view = call.meta["branch"].results[index]
        if len(view.columns) == 1 and list(view.order) == sorted(view.order):
            branch = _with_margins(call.meta["branch"], index, (sum(widths[:stored]), sum(widths[stored + 1 :])))
            call.target, call.meta["branch"] = functools.partial(run_branch, branch), branch
            node.target, node.args, node.kwargs = join_in_margins, (parts, stored), {}


def _joins_features(node: Any) -> bool:
    """Of one type, and each a whole number of vectors wide, so that TMA can store there."""
    if not node.args or not isinstance(node.args[0], list | tuple) or "modes" in node.meta:
        return False
    joined, tensors = value_of(node), [value_of(x) for x in node.args[0]]
    if not all(isinstance(x, Tensor) for x in (joined, *tensors)) or not joined.is_contiguous():
        return False
    if [*node.args[1:], *node.kwargs.values()] not in ([-1], [joined.ndim - 1]):
        return False
    are_alike = all((x.dtype, x.shape[:-1]) == (joined.dtype, joined.shape[:-1]) and x.numel() for x in tensors)
    return len(tensors) > 1 and are_alike and all(x.shape[-1] * x.itemsize % VECTOR_BYTES == 0 for x in tensors)


def _is_only_read_by(node: Any, *readers: Node) -> bool:
    """Whether it is a result that a branch has computed, and that no other call reads."""
    if node.target is not operator.getitem or "branch" not in node.args[0].meta:
        return False
    return node.args[1] < len(node.args[0].meta["branch"].results) and set(node.users) == set(readers)


@functools.lru_cache(256)  # so that a model's layers still share their branches
def _with_margins(branch: Branch, index: int, margins: tuple[int, int]) -> Branch:
    *earlier, last = branch.steps
    last = (*last[:index], last[index]._replace(margins=margins), *last[index + 1 :])
    return dataclasses.replace(branch, steps=(*earlier, last))


def split_instead_of_slices(graph: Graph) -> None:
    """`x[:, :n]` and `x[:, n:]` of a branch's result. Their gradients would each be padded with zeros, and added."""
    for node in [x for x in graph.nodes if len(x.users) == 2 and _is_only_read_by(x, *x.users)]:
        first, second = sorted(node.users)
        cuts = _cut_of(first), _cut_of(second)
        if None in cuts:
            continue
        (axis, cut), (other_axis, other) = cuts
        head, tail = (first, second) if cut.start is None else (second, first)
        bound = cut.stop if cut.start is None else cut.start
        if axis != other_axis or [cut, other] not in _both_ways(bound) or type(bound) is not SizeProduct:
            continue
        with graph.inserting_before(first):
            parts = add_call(graph, cut_in_two, (node, bound, axis))
        for index, part in enumerate((head, tail)):
            part.target, part.args = operator.getitem, (parts, index)


def _both_ways(bound: Any) -> list[list[slice]]:
    return [[slice(None, bound), slice(bound, None)], [slice(bound, None), slice(None, bound)]]


def _cut_of(node: Node) -> Any:
    """The axis and the slice, if the call slices one axis and nothing else."""
    if node.target is not Tensor.__getitem__ or "modes" in node.meta:
        return None
    items: Any = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    cuts = [(axis, item) for axis, item in enumerate(items) if item != _WHOLE]
    return cuts[0] if len(cuts) == 1 and all(type(item) is slice for item in items) else None


def rejoin_arguments(graph: Graph) -> None:
    """A `cat` of the block's own arguments, which the block before may have cut apart."""
    for node in [x for x in graph.nodes if name_of(x) in ("cat", "concat") and "modes" not in x.meta]:
        given: list[Any] = [*node.args, *node.kwargs.values()]
        if not node.args or len(given) != 2 or not isinstance(given[0], list | tuple) or type(given[1]) is not int:
            continue
        parts, axis = given
        are_arguments = all(x.op == "placeholder" and not is_parameter(x) for x in parts)
        if are_arguments and all(value_of(x).ndim == value_of(node).ndim for x in parts):
            node.target, node.args, node.kwargs = join_adjacent, (parts, axis), {}
