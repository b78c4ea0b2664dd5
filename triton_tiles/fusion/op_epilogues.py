"""Gives one of our ops the elementwise calls after it as its epilogue, where that op is no part of a branch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ..epilogues.decorator import Epilogue
from ..epilogues.ir.program import EpilogueError
from ..ops.common.arguments import OPERAND_TYPES, accumulator_type, lower_epilogue
from .calls import can_compute_in, is_elementwise, may_move
from .codegen import generate
from .graph import Monomial, add_call, leaves, name_of, value_of

_MOST_CALLS = 16


def take_epilogue(op: Node) -> bool:
    """Whether there is one. The op then runs where its last call did."""
    calls, found = _calls_after(op), None
    while calls and not (found := _epilogue_of(op, calls)):
        calls.pop()
    if not found:
        return False
    calls[-1].append(op)
    calls[-1].replace_all_uses_with(op)
    options: dict[str, Any] = {"epilogue": found[0], "args": tuple(found[1]), "out_dtype": value_of(calls[-1]).dtype}
    op.kwargs = options
    op.meta["val"] = value_of(calls[-1])
    for call in reversed(calls):
        op.graph.erase_node(call)
    return True


def _calls_after(op: Node) -> list[Node]:
    """Each is the only reader of the one before. A cast ends them, as only the store rounds."""
    calls, node = list[Node](), op
    while len(node.users) == 1 and len(calls) < _MOST_CALLS and name_of(node) != "to":
        if not _can_follow(node := next(iter(node.users)), value_of(op)):
            break
        calls.append(node)
    return calls


def _can_follow(node: Node, result: Tensor) -> bool:
    if not (is_elementwise(node) and may_move(node)) or name_of(node) in ("clone", "contiguous"):
        return False
    x, inputs = value_of(node), [value_of(source) for source in node.all_input_nodes]
    if not all(isinstance(each, Tensor) and each.device == result.device for each in (x, *inputs)):
        return False
    if any(isinstance(each, Monomial) for each in leaves((node.args, node.kwargs))):
        return False
    return x.shape == result.shape and x.dtype in OPERAND_TYPES and can_compute_in(node, accumulator_type(result.dtype))


def _epilogue_of(op: Node, calls: Sequence[Node]) -> tuple[Epilogue, list[Node]] | None:
    """With its arguments. None if no epilogue can make these calls."""
    args = [*dict.fromkeys(x for call in calls for x in call.all_input_nodes if x is not op and x not in calls)]
    graph = Graph()
    copies: dict[Node, Any] = {x: graph.placeholder("input") for x in (op, *args)}
    for call in calls:
        given, keywords = map_arg((call.args, call.kwargs), copies.__getitem__)
        copies[call] = given[0] if name_of(call) == "to" else add_call(graph, call.target, given, keywords)
    graph.output(copies[calls[-1]])
    function = generate(graph)
    epilogue, result = Epilogue(lambda *inputs: function((), *inputs)), value_of(op)
    examples = [torch.empty(value_of(x).shape, dtype=value_of(x).dtype, device="meta") for x in args]
    try:
        lower_epilogue(epilogue, examples, result.shape, torch.device("meta"), accumulator_type(result.dtype), 1, False)
    except EpilogueError:
        return None
    return epilogue, args
