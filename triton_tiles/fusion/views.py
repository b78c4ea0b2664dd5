"""Hands a branch its tensors as they were before the views that only arrange them for it."""

from collections.abc import Sequence

from torch import Tensor
from torch.fx import Node

from .calls import COPY_IF_NEEDED, PERMUTES, RESHAPES
from .graph import is_parameter, is_view, name_of, value_of


def before_views(node: Node, order: Sequence[int], leading: Sequence[int]) -> tuple[Node, tuple[int, ...]]:
    """The earliest node, and an order of its axes, with the elements that `node` has in `order`, and the same rows."""
    while len(node.all_input_nodes) == 1 and isinstance(base := value_of(node.all_input_nodes[0]), Tensor):
        earlier = _earlier_order(node, base, order)
        if earlier is None or _rows(base, earlier, leading) != _rows(value_of(node), order, leading):
            break
        node, order = node.all_input_nodes[0], earlier
    return node, tuple(order)


def _earlier_order(node: Node, base: Tensor, order: Sequence[int]) -> list[int] | None:
    x, name = value_of(node), name_of(node)
    if name not in PERMUTES | RESHAPES | {"getitem", "contiguous"} or x.numel() != base.numel():
        return None
    if name in COPY_IF_NEEDED and views_an_argument(node.all_input_nodes[0]):
        return None  # torch would save the copy, and so the caller may overwrite the argument
    axes = [axis for axis in order if x.shape[axis] > 1]
    if name not in PERMUTES and name != "getitem" and axes == sorted(axes):
        earlier = [axis for axis in range(base.ndim) if base.shape[axis] > 1]
    else:
        places = {(base.shape[axis], base.stride(axis)): axis for axis in range(base.ndim)}
        earlier = list(dict.fromkeys(places.get((x.shape[axis], x.stride(axis)), -1) for axis in axes))
        if not is_view(node) or -1 in earlier or len(earlier) < len(axes):
            return None
    return [*earlier, *(axis for axis in range(base.ndim) if axis not in earlier)]


def views_an_argument(node: Node) -> bool:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node.op == "placeholder" and not is_parameter(node)


def _rows(x: Tensor, order: Sequence[int], leading: Sequence[int]) -> list[tuple[int, int]]:
    """Where the leading sizes are, among the axes that have more than one element."""
    sizes = [x.shape[axis] for axis in order if x.shape[axis] > 1]
    return [(place, size) for place, size in enumerate(sizes) if size in leading]
