"""Which of a graph's tensors a gradient can flow through."""

import operator

from torch import Tensor
from torch.fx import Graph, Node

from .graph import leaves, name_of, value_of
from .torch_calls import FACTORIES

_PASSING_NO_GRADIENT = {"detach", *FACTORIES, *(f"{x}_like" for x in ("empty", "full", "ones", "zeros"))}
_PASSING_NO_GRADIENT -= {"as_tensor"}  # of a tensor, it is a cast


class GradientPaths:
    """Buffers count as needing no gradient, which their reader must check."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = [x for x in graph.nodes if x.op == "call_function"]
        self.without_activations = set[Node]()  # made of integers, buffers and constants
        self._without_a_source = set[Node]()
        self.leading_to_a_result = {graph.output_node()}
        for node in graph.nodes:
            self._note_sources(node)
        for node in reversed(self._nodes):
            is_opaque = value_of(node) is None and node.target is not operator.getitem
            readers = [x for x in node.users if name_of(x) not in _PASSING_NO_GRADIENT]
            if is_opaque or (not _has_no_floats(node) and not self.leading_to_a_result.isdisjoint(readers)):
                self.leading_to_a_result.add(node)

    def without_gradient(self) -> set[Node]:
        return {x for x in self._nodes if x in self._without_a_source or x not in self.leading_to_a_result}

    def _note_sources(self, node: Node) -> None:
        if node.op == "placeholder":
            is_free = is_plain = _has_no_floats(node) or node.meta["is_buffer"]
        elif value_of(node) is None:
            return
        else:
            is_plain = self.without_activations.issuperset(node.all_input_nodes)
            is_cut = _has_no_floats(node) or name_of(node) in _PASSING_NO_GRADIENT
            is_free = is_cut or self._without_a_source.issuperset(node.all_input_nodes)
        if is_plain:
            self.without_activations.add(node)
        if is_free:
            self._without_a_source.add(node)


def _has_no_floats(node: Node) -> bool:
    return all(isinstance(x, Tensor) and not (x.is_floating_point() or x.is_complex()) for x in leaves(value_of(node)))
