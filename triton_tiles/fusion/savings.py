"""Rewrites that spare a graph passes over memory, and need no kernel of their own."""

from torch import Tensor
from torch.fx import Graph, Node

from .calls import is_elementwise, may_move
from .graph import Symbols, add_call, name_of, value_of

_LEAST_SCALE = 1 / 32  # that of heads of 1,024. A much smaller one would take fp16 queries below the normal numbers.


def drop_unread_calls(graph: Graph) -> None:
    """Elementwise ones, as where a `forward` prepares arguments for a path that it does not take."""
    for node in reversed(graph.nodes):
        if not node.users and is_elementwise(node) and may_move(node):
            graph.erase_node(node)


def scale_queries(graph: Graph, symbols: Symbols) -> None:
    """Rewrite `(q @ k) * scale` as `(q * scale) @ k`, which the queries' epilogue can compute.

    Attention's scores grow with the square of the length, and scaling them is a pass over all of them in each direction.
    """
    for node in [x for x in graph.nodes if _shrinks(x)]:
        (product,) = node.all_input_nodes
        if name_of(product) not in ("matmul", "bmm") or len(product.args) != 2 or len(product.users) != 1:
            continue
        queries, keys = product.args
        x, scores = value_of(queries), value_of(product)
        is_wider = symbols.symbols_in(scores.shape[-1:]) and not symbols.symbols_in(x.shape[-1:])
        if is_wider and x.dtype == scores.dtype == value_of(node).dtype and not _has_own_modes(product, node):
            with graph.inserting_before(product):
                product.args = add_call(graph, node.target, (queries, node.args[1]), value=x * 1), keys
            node.replace_all_uses_with(product)
            graph.erase_node(node)


def _shrinks(node: Node) -> bool:
    """Whether it scales a tensor by a number of at most 1, and so cannot overflow."""
    if len(node.args) != 2 or node.kwargs or type(number := node.args[1]) not in (int, float):
        return False
    if node.target in (Tensor.mul, Tensor.__mul__, Tensor.__rmul__):
        return _LEAST_SCALE <= number <= 1  # type: ignore[operator]
    return node.target in (Tensor.div, Tensor.__truediv__) and 1 <= number <= 1 / _LEAST_SCALE  # type: ignore[operator]


def _has_own_modes(*nodes: Node) -> bool:
    return any("modes" in x.meta for x in nodes)
