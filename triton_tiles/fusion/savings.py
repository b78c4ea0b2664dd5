"""Rewrites that spare a graph passes over memory, and need no kernel of their own."""

import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .calls import is_elementwise, may_move
from .expected_results import run_function
from .graph import name_of


def drop_unread_calls(graph: Graph) -> None:
    """Padding that a convolution does itself, and arithmetic for a path that the `forward` does not take."""
    for node in reversed(graph.nodes):
        if not node.users and (name_of(node) == "pad" or (is_elementwise(node) and may_move(node))):
            graph.erase_node(node)


def drop_joins_of_one(graph: Graph) -> None:
    """`cat([x])`, as of a scan's one chunk, is a copy. Branches do not need it, as they only read it."""
    for node in [x for x in graph.nodes if x.target is torch.cat]:
        parts = node.args[0] if node.args else ()
        if not isinstance(parts, list | tuple) or len(parts) != 1 or "modes" in node.meta:
            continue
        if _is_result_of_a_step(parts[0]) and len(parts[0].users) == 1 and _only_branches_read(node):
            node.target, node.args, node.kwargs = Tensor.contiguous, (parts[0],), {}


def _is_result_of_a_step(node: Node) -> bool:
    return (node.all_input_nodes[0] if node.target is operator.getitem else node).target is run_function


def _only_branches_read(node: Node) -> bool:
    return all("branch" in x.meta or (name_of(x) == "reshape" and _only_branches_read(x)) for x in node.users)
