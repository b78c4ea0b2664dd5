"""Finds what our attention reads in a graph: its operands, and the program of its logits with that one's arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ..epilogues.decorator import Epilogue
from ..epilogues.ir.composition import with_default_dtype
from ..epilogues.ir.program import EpilogueError, Program
from ..epilogues.ir.staged import parse_epilogue
from ..ops.common.arguments import lower_epilogue
from ..plans.attention.tiles import LARGEST_FP32_HEAD, LARGEST_HEAD
from .barriers import has_a_step_between
from .calls import named_arguments, swaps_last_axes
from .codegen import generate
from .graph import add_call, is_view, name_of, value_of
from .scores import Product, WrittenAttention, keeps_values
from .torch_calls import FACTORIES

_TYPES = (torch.float16, torch.bfloat16, torch.float32)


class OpInput(NamedTuple):
    """A tensor of the graph, and what the op needs done to it."""

    node: Node
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_transposed: bool = False


def operands_of(found: WrittenAttention, shape: tuple[int, ...]) -> list[OpInput] | None:
    """The query, the key and the value. Their type is that of the second product."""
    scores, output, dtype = found.scores, found.output, value_of(found.output.node).dtype
    sides = (scores.left, False), (scores.right, not scores.is_transposed), (output.right, output.is_transposed)
    query, key, value = (_operand(*side, shape, dtype, may_repeat=side[0] is not scores.left) for side in sides)
    if not (query and key and value) or dtype not in _TYPES or query.shape[1] != shape[1]:
        return None
    if key.shape[1] != value.shape[1]:
        return None
    # A wider product of 16-bit operands is what ours computes. Autocast's own casts are written out.
    if value_of(scores.node).dtype != dtype and {value_of(x.node).dtype for x in (query, key)} != {dtype}:
        return None
    largest = LARGEST_FP32_HEAD if dtype == torch.float32 else LARGEST_HEAD
    return [query, key, value] if all(0 < x.shape[3] <= largest for x in (key, value)) else None


def _operand(
    node: Node, is_transposed: bool, scores: tuple[int, ...], dtype: torch.dtype, may_repeat: bool
) -> OpInput | None:
    """Before the calls that only transpose, widen, lay out or repeat it. A `clone` stays, as its source may change."""
    batch, heads = scores[:2]
    leading = tuple(value_of(node).shape[:-2])
    if leading not in ((batch, heads), (batch * heads,), (batch, 1)):
        return None
    heads = 1 if leading == (batch, 1) else heads
    while node.all_input_nodes and isinstance(before := value_of(node.all_input_nodes[0]), Tensor):
        if name_of(node) == "clone" or has_a_step_between(node, max(node.users)):
            break
        if swaps_last_axes(node):
            node, is_transposed = node.all_input_nodes[0], not is_transposed
        elif may_repeat and value_of(node).shape[:2] == (batch, heads) and (source := _before_repeats(node)):
            node, heads = source, value_of(source).shape[1]
        elif keeps_values(node) and before.dtype == dtype and before.shape[:-2] in ((batch, heads), (batch * heads,)):
            if value_of(node).dtype not in (dtype, torch.float32):
                break
            node = node.all_input_nodes[0]
        else:
            break
    rows, columns = value_of(node).shape[-2:]
    return OpInput(node, (batch, heads, *((columns, rows) if is_transposed else (rows, columns))), dtype, is_transposed)


def _before_repeats(node: Node) -> Node | None:
    """The tensor whose heads this one has, each several times in a row."""
    x, source = value_of(node), node.all_input_nodes[0]
    if x.ndim == 4 and name_of(node) == "repeat_interleave":
        given = named_arguments(node, "input", "repeats", "dim")
        return source if type(given.get("repeats")) is int and given.get("dim") in (1, -3) else None
    if x.ndim != 4 or name_of(node) not in ("reshape", "flatten") or value_of(source).ndim != 5:
        return None
    expanded = value_of(source)
    while name_of(source) in ("expand", "unsqueeze", "getitem") and is_view(source) and value_of(source).ndim == 5:
        source = source.all_input_nodes[0]
    base, first = value_of(source), expanded[:, :, 0]
    if expanded.stride(2) or not isinstance(base, Tensor) or (x.shape[0], x.shape[2:]) != (len(first), first.shape[2:]):
        return None
    steps = [(a, b) for size, a, b in zip(base.shape, base.stride(), first.stride(), strict=False) if size > 1]
    return source if base.shape == first.shape and all(a == b for a, b in steps) else None


def logits_program(found: WrittenAttention, shape: tuple[int, ...]) -> tuple[Program, list[OpInput]] | None:
    """With its arguments. None if no epilogue can make the calls."""
    function, arguments = _logits_function(found, shape)
    device, meta = value_of(found.output.node).device, torch.device("meta")
    if any(value_of(x.node).device != device and name_of(x.node) not in FACTORIES for x in arguments):
        return None
    args = [torch.empty(x.shape, dtype=x.dtype, device=meta) for x in arguments]
    try:
        text: Any = lower_epilogue(Epilogue(function), args, shape, meta, torch.float32, has_columns=False)[0]
    except EpilogueError:
        return None
    if not isinstance(program := parse_epilogue(text), Program) or len(program.inputs) != 1 + len(args):
        return None
    # fp16's lowest number swallows a score only once the sum is rounded, and a row that is all masked depends on that.
    is_half = value_of(found.logits).dtype == torch.float16
    return with_default_dtype(program, torch.float16 if is_half else torch.float32), arguments


def _logits_function(found: WrittenAttention, shape: tuple[int, ...]) -> tuple[Callable[..., Tensor], list[OpInput]]:
    """Of the bare product and the arguments."""
    graph, arguments = Graph(), dict[OpInput, Node]()
    first = graph.placeholder("input")

    def operand(call: Node, node: Node) -> Node:
        if node in copies:
            return copies[node]
        x = value_of(node)
        is_merged = value_of(call).ndim == x.ndim == 3 and len(x) > 1
        argument = OpInput(node, (*shape[:2], *x.shape[1:]) if is_merged else tuple(x.shape), x.dtype)
        if argument not in arguments:
            with graph.inserting_after([first, *arguments.values()][-1]):
                arguments[argument] = graph.placeholder("input")
        return arguments[argument]

    copies: dict[Node, Node] = {}
    copies[found.scores.node] = _with_addend(found.scores, first, partial(operand, found.scores.node))
    for call in found.arithmetic:
        if keeps_values(call):
            copies[call] = copies[call.all_input_nodes[0]]
        else:
            copies[call] = add_call(graph, call.target, *map_arg((call.args, call.kwargs), partial(operand, call)))
    graph.output(copies[found.logits])
    return partial(generate(graph), ()), [*arguments]


def _with_addend(product: Product, sums: Node, operand: Callable[[Node], Node]) -> Node:
    graph = sums.graph
    sums = add_call(graph, torch.mul, (sums, product.alpha))
    if not (product.addend and product.beta) or name_of(product.addend) in ("zeros", "new_zeros"):
        return sums
    return add_call(graph, torch.add, (sums, operand(product.addend)), {"alpha": product.beta})
