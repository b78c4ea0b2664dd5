"""Calls that change a tensor in place. Branches move calls, so no write in a graph may have an effect that it hides."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor
from torch.fx import Node

from .calls import COPY_IF_NEEDED, SLICES
from .graph import add_call, is_view, leaves, name_of, value_of
from .torch_calls import FACTORIES

# By strides, which a real tensor need not share with its fake one.
_MAY_NOT_COPY = {"contiguous", "reshape", "flatten", "run_function"}


def unshared(node: Node, may_be_copied: Collection[Node]) -> Node | None:
    """The node, or a copy if earlier calls have read it. None if a write to it could be seen under another name."""
    if node.op == "placeholder" or name_of(node) in _MAY_NOT_COPY or node in may_be_copied:
        return None
    source = node.all_input_nodes[0] if node.all_input_nodes else None
    is_new_item = source is not None and not isinstance(value_of(source), Tensor) and _is_new(source)
    if (is_view(node) and not is_new_item) or any(map(_may_hold_its_input, node.users)):
        return None
    return add_call(node.graph, Tensor.clone, [node], value=value_of(node).clone()) if node.users else node


def _is_new(node: Node) -> bool:
    """Whether its tensors share memory neither with one another nor with its inputs."""
    own = [id(x.untyped_storage()) if isinstance(x, Tensor) else None for x in leaves(value_of(node))]
    return None not in own and len(set(own)) == len(own) and not _shares_memory(node)


def _may_hold_its_input(node: Node) -> bool:
    is_cast = node.target is Tensor.to and not node.kwargs
    return value_of(node) is None or (name_of(node) in COPY_IF_NEEDED and not is_cast) or _shares_memory(node)


def _shares_memory(node: Node) -> bool:
    if name_of(node) == "run_function":  # it may give back an argument at another length than its probe's
        return True
    given = [x for source in node.all_input_nodes for x in leaves(value_of(source)) if isinstance(x, Tensor)]
    own = [x for x in leaves(value_of(node)) if x is not None]
    return any(x.untyped_storage() is y.untyped_storage() for x in own for y in given)


def filled_tensor(view: Node) -> Node | None:
    """The new tensor that this is a slice of, if nothing else has read either."""
    if view.users or name_of(view) not in SLICES or not is_view(view):
        return None
    base = view.all_input_nodes[0]
    is_new = name_of(base) in FACTORIES - {"as_tensor"} or base.target is write_to_slice
    return base if is_new and len(base.users) == 1 else None


def write_to_slice(base: Tensor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor:
    """Later calls read the `base` as this returns it, and so none can move before the write."""
    function(*args, **kwargs)
    return base
