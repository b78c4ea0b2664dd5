"""Spells a rotation by complex numbers in real ones, which an epilogue can compute."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .graph import add_call, mapped, name_of, value_of
from .views import views_an_argument


def spell_in_real_numbers(graph: Graph) -> None:
    """Rewrite each `view_as_real(view_as_complex(pairs) * turns)`."""
    for result in graph.find_nodes(op="call_function", target=torch.view_as_real):
        (product,) = result.all_input_nodes
        if not (factors := _factors(product)):
            continue
        numbers, turns = factors
        # No branch would take these, and torch is quicker on complex numbers.
        if views_an_argument(numbers) or any("modes" in x.meta for x in (numbers, product, result)):
            continue
        with graph.inserting_before(product):
            real, imaginary = _parts(numbers.all_input_nodes[0])
            cos, sin = _parts(_call(torch.view_as_real, _call(Tensor.resolve_conj, turns)))
            first = _call(Tensor.sub, _call(Tensor.mul, real, cos), _call(Tensor.mul, imaginary, sin))
            second = _call(Tensor.add, _call(Tensor.mul, real, sin), _call(Tensor.mul, imaginary, cos))
            stacked = add_call(graph, torch.stack, ([first, second], -1), value=value_of(result))
        result.replace_all_uses_with(stacked)
        for node in (result, product, numbers):
            graph.erase_node(node)


def _factors(product: Node) -> tuple[Node, Node] | None:
    """The complex view of real pairs and what multiplies it, if nothing else reads that view or the product."""
    if name_of(product) != "mul" or len(product.all_input_nodes) != 2 or len(product.users) != 1:
        return None
    for numbers, turns in (product.all_input_nodes, reversed(product.all_input_nodes)):
        x, y = value_of(numbers), value_of(turns)
        is_view_of_pairs = numbers.target is torch.view_as_complex and len(numbers.users) == 1
        if is_view_of_pairs and x.shape == value_of(product).shape and (x.dtype, x.device) == (y.dtype, y.device):
            return numbers, turns
    return None


def _parts(pairs: Node) -> tuple[Node, Node]:
    first, second = (_call(Tensor.__getitem__, pairs, (..., index)) for index in range(2))
    return first, second


def _call(function: Any, first: Node, *others: Any) -> Node:
    values = mapped(lambda x: value_of(x) if isinstance(x, Node) else x, (first, *others))
    return add_call(first.graph, function, (first, *others), value=function(*values))
