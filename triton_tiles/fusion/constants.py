"""Computes once what a `forward` makes of constants alone on the CPU, as it may a rotary table's frequencies.

A tensor on a GPU is not kept: it would belong to one stream, or to a graph that is being captured.
"""

import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from .calls import makes_a_new_tensor
from .graph import SizeProduct, add_call, leaves, name_of, value_of

_FACTORIES = {"arange", "full", "linspace", "ones", "scalar_tensor", "tensor", "zeros"}
_MOST_ELEMENTS = 4096


def fold_constants(graph: Graph) -> None:
    """Every call then gets the same tensor, so only calls that make a new one may read it."""
    values: dict[Node, Tensor] = {}
    for node in graph.nodes:
        is_computed = makes_a_new_tensor(node) if node.all_input_nodes else name_of(node) in _FACTORIES
        if is_computed and _is_small_and_fixed(node) and all(x in values for x in node.all_input_nodes):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            with torch.inference_mode(False):
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    for node, value in reversed(values.items()):
        if node.users and node.all_input_nodes and all(map(makes_a_new_tensor, node.users)):
            with graph.inserting_before(node):
                node.replace_all_uses_with(add_call(graph, operator.getitem, [(value,), 0], value=value_of(node)))
        if not node.users:
            graph.erase_node(node)


def _is_small_and_fixed(node: Node) -> bool:
    x, has_sizes = value_of(node), SizeProduct in map(type, leaves((node.args, node.kwargs)))
    is_plain = "modes" not in node.meta and not has_sizes and not node.kwargs.get("requires_grad")
    return is_plain and isinstance(x, Tensor) and x.is_cpu and x.numel() <= _MOST_ELEMENTS
