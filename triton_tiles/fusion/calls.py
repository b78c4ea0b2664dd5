"""What the partitioner knows of torch's calls, and of where a tensor has its rows."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from .graph import is_view, leaves, name_of, value_of
from .torch_calls import name_of_function

PERMUTES = {"transpose", "permute", "movedim", "swapaxes"}
RESHAPES = {"reshape", "flatten", "unflatten", "unsqueeze"}
SLICES = {"getitem", "chunk", "split", "unbind", "narrow", "select", "tensor_split", "split_with_sizes"}
REDUCTIONS = {"mean", "sum", "var", "layer_norm", "rms_norm"}
DIM_POSITIONS = dict.fromkeys(("cat", "concat", "stack", "unbind", "mean", "sum", "var"), 1) | {"chunk": 2, "split": 2}
DIM_POSITIONS |= {"softmax": 1}
COPY_IF_NEEDED = {"reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"}

_TRANSPOSES = {"t", "T", "mT", *PERMUTES}
_ACROSS_COLUMNS = {"getitem", *DIM_POSITIONS, *REDUCTIONS}
# Those that ATen does not tag as pointwise, or has by another name.
_ELEMENTWISE = {"to", "contiguous", "dropout", "truediv", "rdiv", "rpow", "radd", "rmul", "iadd", "isub", "imul"}
_ELEMENTWISE |= {"invert", "and", "or", "xor"}
_ELEMENTWISE |= {"elu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "relu6", "softplus"}


class Layout(NamedTuple):
    """A tensor permuted by `order` is (*leading, *columns)."""

    order: tuple[int, ...]
    columns: tuple[int, ...]


def layout_of(shape: Sequence[int], leading: Sequence[int]) -> Any:
    """None if it lacks a leading axis. Fake tensors' leading sizes all differ, so a shape shows where those are."""
    if any(list(shape).count(size) != 1 for size in leading):
        return None
    order = [*map(list(shape).index, leading), *(axis for axis, size in enumerate(shape) if size not in leading)]
    return Layout(tuple(order), tuple(shape[axis] for axis in order[len(leading) :]))


@functools.lru_cache(1024)
def _tags(name: str) -> set[torch.Tag]:
    """Of all of ATen's overloads by that name."""
    packet: Any = getattr(torch.ops.aten, name, None) if name else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    return {tag for overload in overloads for tag in getattr(packet, overload).tags}


def named_arguments(node: Node, *names: str) -> dict[str, Any]:
    return dict(zip(names, node.args, strict=False)) | node.kwargs


def is_along_last_axis(node: Node) -> bool:
    """Of a call whose second argument is its `dim`."""
    dim = named_arguments(node, "input", "dim").get("dim")
    return [*leaves(dim)] in ([-1], [value_of(node.all_input_nodes[0]).ndim - 1])


def swaps_last_axes(node: Node) -> bool:
    if not is_view(node) or name_of_function(node.target) not in _TRANSPOSES:
        return False
    x, y = value_of(node.all_input_nodes[0]), value_of(node)
    return x.ndim > 1 and (x.mT.shape, x.mT.stride()) == (y.shape, y.stride()) and x.stride(-1) != x.stride(-2)


def is_elementwise(node: Node) -> bool:
    is_by_name = name_of(node) in _ELEMENTWISE or torch.Tag.pointwise in _tags(name_of(node))
    return is_by_name and isinstance(value_of(node), Tensor)  # `max` also reduces, to values and indices


def suits_an_epilogue(node: Node) -> bool:
    """By its name and its marks. Of softmaxes only a router's does, whose rows are short."""
    name = name_of(node)
    if "stays_torchs" in node.meta:
        return False
    if name == "softmax":
        names_its_axis = len(node.args) > 1 or node.kwargs.get("dim") is not None
        return names_its_axis and "is_of_a_router" in node.meta
    return name in PERMUTES or name in RESHAPES or name in _ACROSS_COLUMNS or is_elementwise(node)


def may_move(node: Node) -> bool:
    """Whether it is known to draw no random numbers, and to change nothing but its own result."""
    if "linear" in node.meta:  # it may be a part of the very branch that it would have to precede
        return False
    tags = _tags(name_of(node))
    is_known = bool(tags) or suits_an_epilogue(node) or "is_gradient_free" in node.meta
    return is_known and torch.Tag.nondeterministic_seeded not in tags


def makes_a_new_tensor(node: Node) -> bool:
    """Whether it is elementwise, and neither draws random numbers, works in place nor may give back its input."""
    is_in_place = any(value_of(x) is value_of(node) for x in node.all_input_nodes)
    return is_elementwise(node) and may_move(node) and not is_in_place and name_of(node) != "contiguous"


def ancestors_from(first: Node, nodes: Iterable[Node]) -> Iterator[Node]:
    """The `nodes` and all that they are computed from, but for what comes before `first`."""
    seen, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) >= first and node not in seen:
            seen.add(node)
            pending += node.all_input_nodes
            yield node


def is_unused_item(node: Node) -> bool:
    return node.target is operator.getitem and not node.users


def can_compute_in(node: Node, dtype: torch.dtype) -> bool:
    """Whether the call keeps its meaning in this type. As in torch, a tensor without axes widens nothing."""
    if name_of(node) == "nan_to_num":  # which gives its own type's largest number
        return value_of(node).dtype == dtype
    inputs = [x for source in node.all_input_nodes if isinstance(x := value_of(source), Tensor) and x.ndim]
    floats = [x for x in [*leaves(value_of(node)), *inputs] if x.is_floating_point()]
    return all(x.dtype.itemsize <= dtype.itemsize for x in floats)


def depends_on_strides(node: Node) -> bool:
    """Whether other strides could change what the call does, or make a copy that is written to into a view."""
    is_written = any(value_of(user) is value_of(node) for user in node.users)
    may_view = name_of(node) in ("as_strided", "view", "view_as", "run_function")
    return may_view or (name_of(node) in COPY_IF_NEEDED and is_written)
