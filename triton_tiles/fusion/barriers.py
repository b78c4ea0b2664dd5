"""Keeps the graph's calls on their own side of a function that runs as it is.

Its probe saw it write to nothing, but at another length it may take another path. So it gets the very tensors that the
rest of the block reads, and no call is fused with one beyond it.
"""

import contextlib
from collections.abc import Iterator

from torch import Tensor
from torch.fx import Graph, Node

from .expected_results import run_function
from .graph import add_call, is_parameter, is_view, value_of
from .tape import Tape


def after_step(x: Tensor, step: object) -> Tensor:
    """Only marks a place in the graph."""
    return x


@contextlib.contextmanager
def barriers_at_steps(graph: Graph) -> Iterator[None]:
    """Meanwhile, later calls read earlier tensors through `after_step`, which no epilogue takes."""
    for step in graph.find_nodes(op="call_function", target=run_function):
        earlier = [x for x in graph.nodes if x < step and isinstance(value_of(x), Tensor) and not is_parameter(x)]
        for node in earlier:
            if readers := [x for x in node.users if x > step]:
                with graph.inserting_after(step):
                    marked = add_call(graph, after_step, (node, step), value=value_of(node).detach())
                for reader in readers:
                    reader.replace_input_with(node, marked)
    yield
    for marked in graph.find_nodes(op="call_function", target=after_step):
        marked.replace_all_uses_with(marked.all_input_nodes[0])
        graph.erase_node(marked)


def has_a_step_between(first: Node, last: Node) -> bool:
    """It might write to a tensor that a call would read later, if that moved from the one place to the other."""
    return any(first < x < last for x in first.graph.find_nodes(op="call_function", target=run_function))


def keep_arguments_contiguous(graph: Graph, tape: Tape) -> None:
    """Those that were traced so, since a step may view them. If that takes a copy, all readers get the copy."""
    steps = graph.find_nodes(op="call_function", target=run_function)
    for node in dict.fromkeys(x for step in steps for x in step.all_input_nodes):
        x = value_of(node)
        if isinstance(x, Tensor) and x.is_contiguous() and not tape.is_given(x) and not _has_other_names(node):
            readers = list(node.users)
            with graph.inserting_after(node):
                contiguous = add_call(graph, Tensor.contiguous, [node])
            for reader in readers:
                reader.replace_input_with(node, contiguous)


def _has_other_names(node: Node) -> bool:
    """Whether it is a view of a tensor that other calls read too."""
    while is_view(node):
        node = node.all_input_nodes[0]
        if len(node.users) > 1:
            return True
    return False
