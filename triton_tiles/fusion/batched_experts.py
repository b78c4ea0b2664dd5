"""Recognises experts that all get every token, and runs each only on the tokens that chose it.

    sum(bmm(activation(bmm(repeated tokens, up)), down), 0)

The input, the activation or the result is scaled by routing weights that are zero but for `topk`'s choices.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..epilogues.decorator import Epilogue
from ..epilogues.ir.program import EpilogueError
from ..ops.common.arguments import OPERAND_TYPES
from ..ops.experts.api import run_experts, traced_activation
from ..ops.experts.layer import MOST_EXPERTS, ExpertLayer, Projection
from ..ops.experts.second_derivative import twice_differentiable
from .barriers import has_a_step_between
from .calls import RESHAPES, is_along_last_axis, makes_a_new_tensor, named_arguments, swaps_last_axes
from .codegen import function_of
from .graph import SizeProduct, add_call, is_parameter, leaves, name_of, value_of

_FILLED_WITH_ZEROS, _FILLED = {"zeros", "zeros_like", "new_zeros"}, {"full", "full_like", "new_full"}


class _NoMatch(Exception):
    pass


def _require(condition: Any) -> None:
    if not condition:
        raise _NoMatch


class _Settings(NamedTuple):
    activation: str
    gate: Callable[[Tensor], Tensor]
    are_transposed: tuple[bool, bool]
    scales_input: bool
    dtype: torch.dtype


def _run(settings: _Settings, x: Tensor, scores: Tensor, index: Tensor, *stacks: Tensor) -> Tensor:
    x, scores, index = (y.reshape(-1, y.shape[-1]) for y in (x, scores, index))
    weights = scores.gather(1, index)
    if settings.scales_input:  # each choice is then a token of its own
        weights, index = weights[..., None], index[..., None]
        x, weights = x[:, None] * weights, torch.ones_like(weights)
    up, down = map(Projection, stacks, settings.are_transposed)
    layer = ExpertLayer(x, weights, index, up, down, settings.activation, False)
    result = twice_differentiable(run_experts(layer, settings.gate), layer, settings.gate)
    if settings.scales_input:
        result = result.squeeze(1) if result.shape[1] == 1 else result.sum(1)
    return result.to(settings.dtype)


def fuse_batched_experts(graph: Graph) -> list[Node]:
    """Returns the expert layers' calls."""
    layers = []
    for total in [x for x in graph.nodes if name_of(x) == "sum"]:
        try:
            found = _Found(total)
        except _NoMatch:
            continue
        with graph.inserting_before(total):
            layers.append(add_call(graph, partial(_run, found.settings), found.tensors, value=value_of(total)))
        total.replace_all_uses_with(layers[-1])
        for node in sorted({*found.calls, *found.views}, reverse=True):
            if not node.users:
                graph.erase_node(node)
    return layers


class _Found:
    """Walks back from the sum. Nothing else reads the `calls`, which have a row for each expert and token."""

    def __init__(self, total: Node) -> None:
        given = named_arguments(total, "input", "dim")
        _require([*leaves(given.get("dim"))] == [0] and value_of(total).ndim == 2)
        self.calls, self.views, self._routing = {total}, set[Node](), list[Node]()
        self._leading = value_of(given["input"]).shape[:-1]  # the experts and the tokens
        _require(len(self._leading) == 2 and 1 < self._leading[0] <= MOST_EXPERTS)

        hidden, down, is_down_transposed = self._product(self._before_scaling(given["input"]))
        function, count, first = self._activation(self._before_scaling(hidden))
        rows, up, is_up_transposed = self._product(first)
        scales_input = not self._routing
        x = self._before_repeating(self._before_scaling(rows))
        of_tokens = {node for node in self.calls if name_of(node) in RESHAPES and node.all_input_nodes == [x]}
        self.calls, self.views = self.calls - of_tokens, self.views | of_tokens  # the router may read those too
        _require(len(self._routing) == 1)
        scores, index = self._choices(self._routing[0])
        _require(not scales_input or function(*torch.zeros(count, 1, device="cpu")) == 0)

        _require(all(self.calls.issuperset(node.users) and "modes" not in node.meta for node in self.calls - {total}))
        _require(not has_a_step_between(x, total))
        try:
            activation = traced_activation(Epilogue(function), count, value_of(x))
        except EpilogueError:
            raise _NoMatch from None
        gate, are_transposed = partial(_on_parts, function, count), (is_up_transposed, is_down_transposed)
        self.settings = _Settings(activation, gate, are_transposed, scales_input, value_of(total).dtype)
        self.tensors = x, scores, index, up, down

    def _before_reshapes(self, node: Node, passed: set[Node], keeps_columns: bool = True) -> Node:
        while name_of(node) in RESHAPES or (node.target is Tensor.__getitem__ and _only_adds_axes(node.args[1])):
            if keeps_columns and value_of(node).shape[-1:] != value_of(node.all_input_nodes[0]).shape[-1:]:
                break
            passed.add(node)
            node = node.all_input_nodes[0]
        return node

    def _before_scaling(self, node: Node) -> Node:
        """Any factor that has one value for each expert and token is noted as the routing."""
        node = self._before_reshapes(node, self.calls)
        if name_of(node) in ("mul", "imul") and len(node.all_input_nodes) == 2:
            for rows, factor in (node.all_input_nodes, node.all_input_nodes[::-1]):
                if value_of(factor).shape == (*value_of(node).shape[:-1], 1) != value_of(rows).shape:
                    self.calls.add(node)
                    self._routing.append(factor)
                    return self._before_reshapes(rows, self.calls)
        return node

    def _product(self, node: Node) -> tuple[Node, Node, bool]:
        """Its left side, the module's stack of matrices, and whether those are stored as (K, N)."""
        _require(name_of(node) in ("bmm", "matmul") and len(node.args) == len(node.all_input_nodes) == 2)
        left, stack = node.all_input_nodes
        _require(value_of(node).shape[:-1] == self._leading and is_parameter(stack))
        _require(value_of(stack).shape[:-2] == self._leading[:1] and value_of(stack).dtype in OPERAND_TYPES)
        self.calls.add(node)
        if swaps_last_axes(stack):
            self.views.add(stack)
            return left, stack.all_input_nodes[0], False
        return left, stack, True

    def _activation(self, result: Node) -> tuple[Callable[..., Tensor], int, Node]:
        """As a function of the first product or of its two halves, with their number and that product."""
        calls, inputs, pending = set[Node](), set[Node](), [result]
        while pending:
            node = pending.pop()
            if not makes_a_new_tensor(node):
                inputs.add(node)
            elif node not in calls:
                _require(SizeProduct not in map(type, leaves((node.args, node.kwargs))))
                calls.add(node)
                pending += node.all_input_nodes
        parts = sorted(inputs)
        _require(len(parts) in (1, 2))
        product = parts[0]
        if len(parts) == 2:
            _require(all(x.target is operator.getitem for x in parts))
            (halves,) = parts[0].all_input_nodes
            _require(name_of(halves) in ("chunk", "split") and parts == [*sorted(halves.users)])
            product = halves.all_input_nodes[0]
            *leading, width = value_of(product).shape
            _require(all(value_of(x).shape == (*leading, width / 2) for x in parts))
            self.calls.add(halves)
        self.calls |= {*calls, *parts}
        function = function_of(parts, sorted(calls), [result])
        return (lambda *values: function(*values)[0]), len(parts), product

    def _before_repeating(self, node: Node) -> Node:
        """The tokens, of which it has a copy for each expert, or which a product broadcasts."""
        experts, tokens = self._leading
        if name_of(node) in ("repeat", "expand"):
            self.views.add(node)
            repeated, x = value_of(node).shape, value_of(node := node.all_input_nodes[0])
            _require(x.shape[-2:] == (tokens, repeated[-1]))
            _require(repeated[:-1] in ((experts, tokens), (experts * tokens,)))
        x = value_of(node)
        _require(isinstance(x, Tensor) and x.numel() == tokens * x.shape[-1] and x.dtype in OPERAND_TYPES)
        return node

    def _choices(self, factor: Node) -> tuple[Node, Node]:
        """The routing weights with the experts last, and the indices outside which they are zero."""
        transposed = self._before_reshapes(factor, self.views, keeps_columns=False)
        _require(swaps_last_axes(transposed) and value_of(transposed).shape == self._leading)
        self.views.add(transposed)
        scores = node = transposed.all_input_nodes[0]
        calls = list[Node]()
        while name_of(node := self._before_reshapes(node, set())) != "scatter":
            is_softmax = name_of(node) == "softmax" and is_along_last_axis(node)
            _require(len(node.all_input_nodes) == 1 and (makes_a_new_tensor(node) or is_softmax))
            calls.insert(0, node)
            node = node.all_input_nodes[0]
        given = named_arguments(node, "input", "dim", "index")
        index = given["index"]
        _require(is_along_last_axis(node) and value_of(index).shape[:-1] == value_of(node).shape[:-1])
        _require(index.target is operator.getitem and index.args[1] == 1 and name_of(index.args[0]) == "topk")
        _require(named_arguments(index.args[0], "input", "k", "dim").get("dim", -1) in (-1, value_of(index).ndim - 1))
        _require(value_of(scores).dtype in OPERAND_TYPES and _unchosen(given["input"], calls) == 0)
        return scores, index


def _unchosen(filled: Node, calls: Sequence[Node]) -> Tensor:
    """What the calls make of the value that a new tensor is filled with."""
    value: Any = 0
    if name_of(filled) in _FILLED:
        value = filled.kwargs["fill_value"] if "fill_value" in filled.kwargs else filled.args[-1]
    _require(name_of(filled) in _FILLED_WITH_ZEROS | _FILLED and type(value) in (int, float))
    x = torch.full((1,), value, dtype=value_of(filled).dtype, device="cpu")
    for call in calls:
        if name_of(call) == "softmax":
            _require(x == -torch.inf)
            x = torch.zeros_like(x)
        else:
            _require(SizeProduct not in map(type, leaves((call.args, call.kwargs))))
            (x,) = function_of(call.all_input_nodes, [call], [call])(x)
    return x


def _on_parts(function: Callable[..., Tensor], count: int, x: Tensor) -> Tensor:
    return function(*x.chunk(count, -1))


def _only_adds_axes(index: Any) -> bool:
    return all(x is None or x is ... or x == slice(None) for x in (index if type(index) is tuple else (index,)))
