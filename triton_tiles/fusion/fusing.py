"""From a tape to its fused function: the calls become a graph, which is partitioned and generated."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from ..integrations.attention import call_attention
from ..ops.branch.branch import Branch
from ..ops.common.arguments import autocast_type
from ..ops.fp8.recipe import Recipe
from .attention import fuse_attention
from .attention_gradients import keep_strided_gradients_from_cudnn
from .barriers import barriers_at_steps, keep_arguments_contiguous
from .batched_experts import fuse_batched_experts
from .codegen import generate
from .complex_numbers import spell_in_real_numbers
from .constants import fold_constants
from .convolutions import CONVOLUTIONS
from .expected_results import expected_of, run_function
from .gradient_free import fuse_gradient_free
from .graph import Untraceable, add_call, exits_of, is_view, mapped, name_of, value_of
from .joins import rejoin_arguments, split_instead_of_slices, store_between_margins
from .modes import Modes
from .op_epilogues import take_epilogue
from .partition import partition
from .products import linear_call_of
from .reasons import worded
from .routers import rounding_scores
from .savings import drop_joins_of_one, drop_unread_calls, scale_queries
from .tape import (
    WHOLE_CALLS,
    Marker,
    ReturnedShape,
    Step,
    Tape,
    TapeValue,
    call_function,
    call_layer,
    log,
    update_cache,
)
from .torch_calls import CASTS, name_of_function
from .writes import is_always_contiguous, unshared, write_through_views, write_to_slice


class Fused(NamedTuple):
    """A function of the sizes and the tape's inputs. An `unfused` call is a name, or an input that the tape gives."""

    function: Callable[..., Any]
    branches: Sequence[Branch]
    unfused: Sequence[str | TapeValue]
    weights: Sequence[TapeValue]  # the inputs that our kernels multiply by
    attentions: dict[TapeValue, bool]  # the inputs that are attention functions, and whether their weights are read


def fuse(tape: Tape) -> Fused:
    """Raises `Untraceable`. Each tape is fused once."""
    last = tape.steps[-1]
    if last.fused is None:
        try:
            last.fused = _fused(tape)
        except Untraceable as refusal:
            last.fused = str(refusal)
    if isinstance(last.fused, str):
        raise Untraceable(last.fused)
    return last.fused


def _fused(tape: Tape) -> Fused:
    graph = _GraphBuilder(tape).graph
    drop_unread_calls(graph)
    attended = fuse_attention(graph, tape.symbols)
    scale_queries(graph, tape.symbols)
    experts = fuse_batched_experts(graph)
    fold_constants(graph)
    spell_in_real_numbers(graph)
    weights = {node: node.meta["linear"].tensors["weight"] for node in graph.nodes if "linear" in node.meta}
    ops = [node for node in graph.nodes if node.target in CONVOLUTIONS.values()]
    if ops and any(name_of(node) == "as_strided" for node in graph.nodes):  # ours keep their input's memory format
        raise Untraceable("its forward uses as_strided beside a depthwise convolution. Use views of other kinds")
    filters = [_viewed_by(op.args[1]) for op in ops]
    with barriers_at_steps(graph):
        for op in ops:
            take_epilogue(op)
        kernels = fuse_gradient_free(graph, tape.symbols, reads_activations=False)
        with rounding_scores(graph):
            branches = partition(graph, tape.symbols)
        kernels += fuse_gradient_free(graph, tape.symbols, reads_activations=True)
    if not (kernels or branches or ops or attended or experts):
        raise Untraceable("it has nothing to fuse")
    drop_joins_of_one(graph)
    unfused = [
        name for node in graph.nodes if node not in (*ops, *attended, *experts) and (name := _unfused_name(node))
    ]
    attentions = _attention_functions(graph)
    keep_strided_gradients_from_cudnn(graph)
    store_between_margins(graph)
    split_instead_of_slices(graph)
    rejoin_arguments(graph)
    _keep_contiguous(graph, tape)
    keep_arguments_contiguous(graph, tape)
    for node in graph.nodes:
        if "modes" in node.meta:
            node.target = node.meta["modes"].applied(node.target, Modes.current())
    left = set(graph.nodes)
    multiplied = [*filters, *(x for layer, x in weights.items() if layer not in left)]
    inputs = [x.meta["input"] for x in multiplied if x.op == "placeholder"]
    return Fused(generate(graph), branches, unfused, inputs, attentions)


def _attention_functions(graph: Graph) -> dict[TapeValue, bool]:
    calls = graph.find_nodes(op="call_function", target=call_attention)
    return {x.args[0].meta["input"]: any(item.args[1] == 1 and item.users for item in x.users) for x in calls}


def _viewed_by(node: Any) -> Node:
    return _viewed_by(node.all_input_nodes[0]) if is_view(node) else node


def _unfused_name(node: Node) -> str | TapeValue | None:
    if node.target is call_layer:
        return node.args[1].meta["input"]  # type: ignore[union-attr]
    if node.target is run_function:
        return node.args[0].meta["input"]  # type: ignore[union-attr]
    if node.target in (call_attention, update_cache) or name_of(node) == "scaled_dot_product_attention":
        return "attention"
    if node.target is write_to_slice:
        return name_of_function(node.args[1]).strip("_")
    is_traced = node.op == "call_function" and node.target is not operator.getitem and value_of(node) is not None
    return name_of(node) if is_traced and not is_view(node) else None


def _keep_contiguous(graph: Graph, tape: Tape) -> None:
    """A result that the block gave as contiguous stays so, since its caller may view it. An input's view stays one."""

    def as_traced(x: Any) -> Any:
        value = value_of(x) if isinstance(x, Node) else None
        is_new = isinstance(value, Tensor) and not tape.is_given(value)
        return add_call(graph, Tensor.contiguous, [x]) if is_new and value.is_contiguous() else x  # type: ignore[union-attr]

    for node in exits_of(graph):
        with graph.inserting_before(node):
            node.args, node.kwargs = mapped(as_traced, (node.args, node.kwargs))


class _GraphBuilder:
    """Spells the tape's calls as the partitioner knows them, and leaves out those that do nothing."""

    def __init__(self, tape: Tape) -> None:
        self.graph, self._lines, self._symbols = Graph(), tape.lines, tape.symbols
        self._nodes: dict[TapeValue, Node] = {}
        self._may_be_copied: set[Node] = set()  # by a `contiguous` that left the fake tensor as it was
        self._modes, self._without_gradients = Modes.current(), set[Node]()
        for marker in (Marker.ARGUMENT, Marker.OBJECT, Marker.PARAMETER):
            for place, step in enumerate(tape.steps):
                if step.call.function is marker:
                    self._add_input(TapeValue(place), step)
        for place, step in enumerate(tape.steps[:-1]):
            if TapeValue(place) not in self._nodes:
                with (step.call.modes or self._modes).entered():
                    self._add_call(place, step)
        self.graph.output(mapped(self._argument, tape.steps[-1].call.args[0]))

    def _add_input(self, result: TapeValue, step: Step) -> None:
        marker, described = step.call[:2]
        node = self._nodes[result] = self.graph.placeholder("input")
        node.meta.update(val=step.value, input=result, is_parameter=marker is not Marker.ARGUMENT)
        node.meta["is_buffer"] = marker is Marker.PARAMETER and nn.Parameter not in described
        node.meta["recipe"] = next((x for x in described if isinstance(x, Recipe)), None)

    def _add_call(self, place: int, step: Step) -> None:
        function, (args, kwargs), value = step.call.function, mapped(self._argument, step.call[1:3]), step.value
        if function in (operator.setitem, log):
            add_call(self.graph, function, args)
            return
        if not step.writes and (same := _given_back(value, args, kwargs)) is not None:
            if name_of_function(function) == "contiguous" and not is_always_contiguous(same):
                self._may_be_copied.add(same)
            self._nodes[TapeValue(place)] = same
            return
        linear, instead = step.call.linear, step.call.instead
        linear = linear and linear._replace(tensors=mapped(self._operand, linear.tensors))
        args, kwargs = mapped(self._operand, (instead or step.call)[1:3])
        if instead:
            node = add_call(self.graph, instead.function, args, kwargs, value)
        elif function in (operator.call, update_cache):
            if function is operator.call and all(value_of(x) is not None for x in args[2:5]):
                args = (*args[:2], *map(self._as_attention_reads, args[2:5]), *args[5:])
            node = add_call(self.graph, call_attention if function is operator.call else function, args, kwargs)
            value = [None, None] if function is update_cache else value
        elif function is call_function:
            expected = expected_of(step.call.returns, self._symbols)
            node = add_call(self.graph, run_function, (args[0], expected, *args[1:]), kwargs, value)
        elif not step.writes:
            node = self._torch_call(step, args, kwargs)
        elif written := self._write(place, step, args, kwargs):
            node = written
        else:
            return
        self._note_modes(node, step)
        node.meta["has_few_queries"] = step.call.has_few_queries
        if linear := linear or linear_call_of(node):
            node.meta["linear"] = linear
        self._nodes[TapeValue(place)] = node
        for item, each in enumerate(value if type(value) in (tuple, list) else ()):
            self._nodes[TapeValue(place, item)] = add_call(self.graph, operator.getitem, (node, item), value=each)

    def _torch_call(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        function, value, name = step.call.function, step.value, name_of_function(step.call.function)
        if name in CASTS and value.device == value_of(args[0]).device and "memory_format" not in kwargs:
            is_copy = value.dtype == value_of(args[0]).dtype
            function, args, kwargs = (
                (Tensor.clone, args[:1], {}) if is_copy else (Tensor.to, (args[0], value.dtype), {})
            )
        elif name == "view" and value.dtype == value_of(args[0]).dtype:  # a fused result may have other strides
            function = Tensor.reshape
        elif name == "scaled_dot_product_attention":
            args = (*map(self._as_attention_reads, args[:3]), *args[3:])
        return add_call(self.graph, function, args, kwargs, value)

    def _write(self, place: int, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node | None:
        """None where the call writes to a tensor that has views, which all get new nodes."""
        function, value = step.call.function, step.value
        if isinstance(target := next(iter(args), None), Node) and value_of(target) is value:
            if function is not Tensor.__setitem__ and (own := unshared(target, self._may_be_copied)):
                return add_call(self.graph, function, (own, *args[1:]), kwargs, value)
            if after := write_through_views(function, args, kwargs, self._may_be_copied):
                self._nodes = {key: after.get(x, x) for key, x in self._nodes.items()}
                self._without_gradients |= {after[x] for x in self._without_gradients.intersection(after)}
                self._note_modes(next(iter(after.values())), step)
                self._nodes[TapeValue(place)] = after[target]
                return None
        raise _in_place(name_of_function(function), self._lines[place])

    def _as_attention_reads(self, node: Node) -> Node:
        """Autocast's own cast, written out so that an epilogue can make it."""
        x = value_of(node)
        if not (dtype := autocast_type(x)) or x.dtype != torch.float32:
            return node
        return add_call(self.graph, Tensor.to, (node, dtype), value=x.to(dtype))

    def _note_modes(self, node: Node, step: Step) -> None:
        """A call of torch needs no `no_grad`, as its operands are detached. A whole call has tensors of its own."""
        modes = step.call.modes or self._modes
        if step.call.function not in WHOLE_CALLS:
            modes = modes._replace(records_gradients=self._modes.records_gradients)
        if modes != self._modes and not is_view(node):
            node.meta["modes"] = modes
        if not torch.is_grad_enabled():
            self._without_gradients.add(node)

    def _operand(self, x: Any) -> Any:
        """Detached under the `forward`'s own `no_grad`, so that a branch can mix such calls with others."""
        node = self._argument(x)
        if torch.is_grad_enabled() == self._modes.records_gradients or type(x) is not TapeValue:
            return node
        fake = value_of(node)
        is_constant = not self._without_gradients.isdisjoint([node, self._nodes.get(TapeValue(x.place))])
        if is_constant or fake is None or not (fake.is_floating_point() or fake.is_complex()):
            return node
        return add_call(self.graph, Tensor.detach, [node], value=fake.detach())

    def _argument(self, x: Any) -> Any:
        if type(x) is ReturnedShape:
            return add_call(self.graph, torch.Size, [x.sizes])
        return self._nodes[x] if type(x) is TapeValue else x


def _given_back(value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node | None:
    """The argument that a call returns as it is."""
    nodes = [x for x in (*args, *kwargs.values()) if isinstance(x, Node)]
    return next((x for x in nodes if value is not None and value_of(x) is value), None)


def _in_place(name: str, line: str | None) -> Untraceable:
    reason = f"its forward uses {name} in place on a tensor that is also read elsewhere"
    return Untraceable(worded(reason, line, "Make a new tensor instead"))
