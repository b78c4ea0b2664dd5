"""Gives one of our ops the elementwise calls after it as its epilogue, where that op is no part of a branch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ..epilogues.decorator import Epilogue
from ..epilogues.ir.program import EpilogueError
from ..ops.common.arguments import OPERAND_TYPES, accumulator_type, lower_epilogue
from .calls import can_compute_in, is_elementwise, may_move
from .codegen import generate
from .graph import SizeProduct, add_call, leaves, name_of, value_of

_MOST_CALLS = 16


def take_epilogue(op: Node) -> None:
    """The op then runs where the last of its calls did."""
    calls, epilogue = _calls_after(op), None
    while calls and not (epilogue := _epilogue_of(op, calls)):
        calls.pop()
    if calls:
        options: dict[str, Any] = {"epilogue": epilogue, "args": tuple(_arguments_of(op, calls))}
        calls[-1].append(op)
        calls[-1].replace_all_uses_with(op)
        op.meta["val"] = value_of(calls[-1])
        op.kwargs = options | {"out_dtype": value_of(op).dtype}
    for call in reversed(calls):
        op.graph.erase_node(call)


def _calls_after(op: Node) -> list[Node]:
    """Each is the only reader of the one before. A cast ends them, as only the store rounds."""
    calls, node = list[Node](), op
    while len(node.users) == 1 and len(calls) < _MOST_CALLS and name_of(node) != "to":
        node = next(iter(node.users))
        if not _can_follow(node, value_of(op)) or node.meta.get("modes") != op.meta.get("modes"):
            break
        calls.append(node)
    return calls


def _can_follow(node: Node, result: Tensor) -> bool:
    if not (is_elementwise(node) and may_move(node)) or name_of(node) in ("clone", "contiguous"):
        return False
    x, inputs = value_of(node), [value_of(source) for source in node.all_input_nodes]
    if not all(isinstance(each, Tensor) and each.device == result.device for each in (x, *inputs)):
        return False
    if any(isinstance(each, SizeProduct) for each in leaves((node.args, node.kwargs))):
        return False
    return x.shape == result.shape and x.dtype in OPERAND_TYPES and can_compute_in(node, accumulator_type(result.dtype))


def _function_of(op: Node, calls: Sequence[Node]) -> Callable[..., Tensor]:
    """Of the op's result and the calls' other inputs. An epilogue leaves its cast to the store."""
    graph = Graph()
    copies: dict[Node, Any] = {x: graph.placeholder("input") for x in (op, *_arguments_of(op, calls))}
    for call in calls:
        args, kwargs = map_arg((call.args, call.kwargs), copies.__getitem__)
        copies[call] = args[0] if name_of(call) == "to" else add_call(graph, call.target, args, kwargs)
    graph.output(copies[calls[-1]])
    return partial(generate(graph), ())


def _arguments_of(op: Node, calls: Sequence[Node]) -> list[Node]:
    return [*dict.fromkeys(x for call in calls for x in call.all_input_nodes if x is not op and x not in calls)]


def _epilogue_of(op: Node, calls: Sequence[Node]) -> Epilogue | None:
    """None if no epilogue can make these calls."""
    epilogue, result, meta = Epilogue(_function_of(op, calls)), value_of(op), torch.device("meta")
    args = [torch.empty(x.shape, dtype=x.dtype, device=meta) for x in map(value_of, _arguments_of(op, calls))]
    try:
        lower_epilogue(epilogue, args, result.shape, meta, accumulator_type(result.dtype), has_columns=False)
    except EpilogueError:
        return None
    return epilogue
