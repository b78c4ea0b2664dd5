"""Calls that change a tensor in place. Branches move calls, so no write in a graph may have an effect that it hides."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node, map_arg

from .calls import COPY_IF_NEEDED, PERMUTES
from .graph import add_call, is_view, leaves, name_of, value_of

# By strides, which a real tensor need not share with its fake one.
_MAY_NOT_COPY = {"contiguous", "reshape", "flatten", "run_function"}
_FOLLOWING_THE_FIRST = {"add", "iadd", "sub", "isub", "mul", "imul"}  # operand, in the strides of their result
_VIEWS = {"getitem", "narrow", "select", "unsqueeze", *PERMUTES}


def unshared(node: Node, may_be_copied: Collection[Node]) -> Node | None:
    """The node, or a copy if earlier calls have read it. None if a write to it could be seen under another name."""
    if not _is_its_own(node, may_be_copied) or any(map(_may_hold_its_input, node.users)):
        return None
    return add_call(node.graph, Tensor.clone, [node], value=value_of(node).clone()) if node.users else node


def _is_its_own(node: Node, may_be_copied: Collection[Node]) -> bool:
    """Whether it shares memory with no earlier tensor."""
    if node.op == "placeholder" or name_of(node) in _MAY_NOT_COPY or node in may_be_copied:
        return False
    source = node.all_input_nodes[0] if node.all_input_nodes else None
    is_new_item = source is not None and not isinstance(value_of(source), Tensor) and _is_new(source)
    return is_new_item or not is_view(node)


def is_always_contiguous(node: Node) -> bool:
    """Whether torch makes it so whatever the strides of the block's arguments."""
    while (
        name_of(node) in _FOLLOWING_THE_FIRST
        and node.args
        and isinstance(first := node.args[0], Node)
        and not node.kwargs
    ):
        if value_of(first).shape != value_of(node).shape:
            return False
        node = first
    return name_of(node) == "repeat" or "linear" in node.meta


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


def write_through_views(
    function: Any, args: Sequence[Any], kwargs: Any, may_be_copied: Collection[Node]
) -> dict[Node, Node] | None:
    """Add a write to the first argument, which is a new tensor or a view of one. None if it is neither.

    Returns what takes the place of that tensor and of each of its views. Calls that have read any keep the old values.
    """
    base = args[0]
    while _is_certain_view(base):
        base = base.all_input_nodes[0]
    if not _is_its_own(base, may_be_copied):
        return None
    views, readers = list[Node](), list[Node]()
    pending = [base]
    while pending:
        for user in (node := pending.pop()).users:
            is_of_it = _is_certain_view(user) and user.all_input_nodes == [node]
            (views if is_of_it else readers).append(user)
            pending += [user] if is_of_it else []
    if any(map(_may_hold_its_input, readers)) or not {*may_be_copied}.isdisjoint(views):
        return None
    own = add_call(base.graph, Tensor.clone, [base], value=value_of(base).clone()) if readers else base
    target = _viewed_again(base, own, views)[args[0]] if readers else args[0]
    written = add_call(base.graph, write_to_slice, (own, function, target, *args[1:]), kwargs, value_of(base))
    return _viewed_again(base, written, views)


def _is_certain_view(node: Node) -> bool:
    """Whatever the real tensor's strides."""
    is_one = isinstance(value_of(node), Tensor) and len(node.all_input_nodes) == 1
    return is_one and name_of(node) in _VIEWS and node.target is not operator.getitem and is_view(node)


def _viewed_again(old: Node, new: Node, views: Sequence[Node]) -> dict[Node, Node]:
    copies: dict[Node, Any] = {old: new}
    for view in sorted(views):
        args, kwargs = map_arg((view.args, view.kwargs), copies.__getitem__)
        copies[view] = add_call(new.graph, view.target, args, kwargs, value_of(view))
    return copies


def write_to_slice(base: Tensor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor:
    """Later calls read the `base` as this returns it, and so none can move before the write."""
    function(*args, **kwargs)
    return base
