"""Rewrites that spare a graph passes over memory, and need no kernel of their own."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .calls import is_elementwise, may_move
from .expected_results import run_function
from .graph import Primes, add_call, is_view, name_of, value_of

_LEAST_SCALE = 1 / 32  # that of heads of 1,024. A much smaller one would take fp16 queries below the normal numbers.


def drop_unread_calls(graph: Graph) -> None:
    """Padding that a convolution does itself, views, and arithmetic for a path that the `forward` does not take."""
    of_layers = {x for node in graph.nodes if "linear" in node.meta for x in node.meta["linear"].tensors.values()}
    for node in reversed(graph.nodes):
        has_no_effect = name_of(node) == "pad" or _is_one_view(node) or (is_elementwise(node) and may_move(node))
        if has_no_effect and not node.users and node not in of_layers:
            graph.erase_node(node)


def _is_one_view(node: Node) -> bool:
    return (
        is_view(node) and node.target is not operator.getitem and isinstance(value_of(node), Tensor) and may_move(node)
    )


def scale_queries(graph: Graph, symbols: Primes) -> None:
    """Rewrite `(q @ k) * scale` as `(q * scale) @ k`, which the queries' epilogue can compute.

    It is for scores that are no fused attention's, as an indexer's. Their scale would cost a pass over them all.
    """
    for node in [x for x in graph.nodes if _shrinks(x)]:
        (product,) = node.all_input_nodes
        if name_of(product) not in ("matmul", "bmm") or len(product.args) != 2 or len(product.users) != 1:
            continue
        queries, keys = product.args
        x, scores = value_of(queries), value_of(product)
        is_wider = symbols.symbols_in(scores.shape[-1:]) and not symbols.symbols_in(x.shape[-1:])
        if is_wider and x.dtype == scores.dtype == value_of(node).dtype and not _has_own_modes(product, node):
            # Beside the queries where it can be, as no epilogue reaches past a function that runs as it is.
            is_only_reader = len(queries.users) == 1 and queries.op != "placeholder" and not is_view(queries)
            with graph.inserting_before(queries.next if is_only_reader else product):
                product.args = add_call(graph, node.target, (queries, node.args[1]), value=x * 1), keys
            node.replace_all_uses_with(product)
            graph.erase_node(node)


def _shrinks(node: Node) -> bool:
    """Whether it scales a tensor by a number of at most 1, and so cannot overflow."""
    number: Any = node.args[-1] if len(node.args) == 2 and not node.kwargs else None
    if type(number) not in (int, float):
        return False
    if node.target in (Tensor.mul, Tensor.__mul__, Tensor.__rmul__):
        return _LEAST_SCALE <= number <= 1
    return node.target in (Tensor.div, Tensor.__truediv__) and 1 <= number <= 1 / _LEAST_SCALE


def _has_own_modes(*nodes: Node) -> bool:
    return any("modes" in x.meta for x in nodes)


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
