"""Keeps the roundings of a router's scores, so that they tie as they did once they are its product's epilogue."""

import contextlib
from collections.abc import Iterator

from torch import Tensor
from torch.fx import Graph, Node

from .calls import is_elementwise
from .graph import add_call, name_of, value_of


@contextlib.contextmanager
def rounding_scores(graph: Graph) -> Iterator[None]:
    """Meanwhile, each 16-bit value on the way to `topk` is followed by a cast to its own type."""
    casts = []
    for node in _from_a_product_to_topk(graph):
        node.meta["is_of_a_router"] = True
        x = value_of(node)
        if ("linear" in node.meta or is_elementwise(node)) and x.is_floating_point() and x.dtype.itemsize == 2:
            with graph.inserting_after(node):
                casts.append(add_call(graph, Tensor.to, (node, x.dtype), value=x.clone()))
            node.replace_all_uses_with(casts[-1], lambda user: user not in casts)
    yield
    for cast in set(graph.nodes).intersection(casts):
        cast.replace_all_uses_with(cast.all_input_nodes[0])
        graph.erase_node(cast)


def _from_a_product_to_topk(graph: Graph) -> list[Node]:
    before_topk, pending = set[Node](), [x for x in graph.nodes if name_of(x) == "topk"]
    while pending:
        if (node := pending.pop()) not in before_topk:
            before_topk.add(node)
            pending += [] if "linear" in node.meta else node.all_input_nodes
    scores = list[Node]()
    for node in sorted(before_topk):
        if "linear" in node.meta or any(x in scores for x in node.all_input_nodes):
            scores.append(node)
    return scores
