"""Replaces attention that is written out by one call of our op, which takes (batch, heads, tokens, size)."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ..epilogues.decorator import Epilogue
from ..epilogues.ir.composition import with_default_dtype
from ..epilogues.ir.program import EpilogueError, Program
from ..epilogues.ir.staged import parse_epilogue
from ..ops.attention.op import attend
from ..ops.common.arguments import lower_epilogue
from ..plans.attention.problem import Attention
from ..plans.attention.tiles import LARGEST_HEAD
from .calls import PERMUTES
from .codegen import generate
from .graph import Primes, add_call, is_view, name_of, value_of
from .scores import Product, WrittenAttention, attention_round, keeps_values, named_arguments
from .torch_calls import FACTORIES

_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_LEAST_FIXED_LENGTH = 32  # a softmax over fewer, such as a few streams or experts, would leave a tile nearly empty


class _Input(NamedTuple):
    """A tensor of the graph, and what the op needs done to it."""

    node: Node
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_transposed: bool = False


def fuse_attention(graph: Graph, symbols: Primes) -> list[Node]:
    """Returns the op's calls."""
    nodes = [x for x in graph.nodes if not x.meta.get("has_few_queries")]
    replaced = (_replace(found, symbols) for x in nodes if (found := attention_round(x)))
    return [call for call in replaced if call]


def _replace(found: WrittenAttention, symbols: Primes) -> Node | None:
    if not (shape := _shape_of_scores(found, symbols)) or not (operands := _operands(found, shape)):
        return None
    if not (traced := _logits_program(found, shape)):
        return None
    program, arguments = traced
    sinks = found.sinks and _Input(found.sinks, (*shape[:3], 1), value_of(found.sinks).dtype)
    output = _in_four_axes(found.output.node, shape)
    results = [x for x in (output, found.logsumexp, found.weights) if x]
    place = min([found.output.node, *(user for x in results for user in x.users if user not in found.calls)])
    inputs = [x.node for x in (*operands, sinks, *arguments) if x]
    if max(inputs) >= place or _has_a_step_between(found.scores.node, place):
        return None

    types = [x and value_of(x).dtype for x in (found.logsumexp, found.weights)]
    attention = Attention(program, found.dropout, _is_read_by_token(output, shape), *types)
    graph, shapes = place.graph, {output: (*shape[:3], operands[2].shape[3]), found.logsumexp: shape[:3]}
    if attention.has_heads_inner:
        _drop_copies_of(next(iter(output.users)))
    with graph.inserting_before(place):
        given = [x and _prepared(x, symbols) for x in (*operands, sinks, *arguments)]
        values = [value_of(x).reshape(shapes.get(x, shape)) for x in results]
        call = add_call(graph, partial(attend, attention), given, value=values)
        for index, result in enumerate(results):
            item = add_call(graph, operator.getitem, (call, index), value=values[index])
            result.replace_all_uses_with(_reshaped(item, value_of(result).shape, symbols))
    _erase({*found.calls, output})
    return call


def _shape_of_scores(found: WrittenAttention, symbols: Primes) -> tuple[int, ...] | None:
    """(batch, heads, queries, keys). Every call must have those leading axes, or one for both."""
    scores = value_of(found.scores.node)
    leading = {tuple(value_of(x).shape[:-2]) for x in (found.scores.node, *found.arithmetic, found.output.node)}
    batch, heads, *more = *max(leading, key=len), 1
    if len(more) > 1 or not leading <= {(batch, heads), (batch * heads,)}:
        return None
    is_long = [symbols.monomial(size).symbols or size >= _LEAST_FIXED_LENGTH for size in scores.shape[-2:]]
    return (batch, heads, *scores.shape[-2:]) if all(is_long) else None


def _operands(found: WrittenAttention, shape: tuple[int, ...]) -> list[_Input] | None:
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
    return [query, key, value] if all(0 < x.shape[3] <= LARGEST_HEAD for x in (key, value)) else None


def _operand(
    node: Node, is_transposed: bool, scores: tuple[int, ...], dtype: torch.dtype, may_repeat: bool
) -> _Input | None:
    """Before the calls that only transpose, widen, copy or repeat it."""
    batch, heads = scores[:2]
    leading = tuple(value_of(node).shape[:-2])
    if leading not in ((batch, heads), (batch * heads,), (batch, 1)):
        return None
    heads = 1 if leading == (batch, 1) else heads
    while node.all_input_nodes and isinstance(before := value_of(node.all_input_nodes[0]), Tensor):
        if _has_a_step_between(node, max(node.users)):
            break
        if _transposes_matrices(node):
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
    return _Input(node, (batch, heads, *((columns, rows) if is_transposed else (rows, columns))), dtype, is_transposed)


def _transposes_matrices(node: Node) -> bool:
    if not is_view(node) or not (name_of(node) in PERMUTES or getattr(node.target, "__self__", None) is Tensor.mT):
        return False
    x, y = value_of(node.all_input_nodes[0]).mT, value_of(node)
    return (x.shape, x.stride()) == (y.shape, y.stride()) and x.stride(-1) != x.stride(-2)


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


def _logits_program(found: WrittenAttention, shape: tuple[int, ...]) -> tuple[Program, list[_Input]] | None:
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
    is_half = value_of([found.scores.node, *found.arithmetic][-1]).dtype == torch.float16
    return with_default_dtype(program, torch.float16 if is_half else torch.float32), arguments


def _logits_function(found: WrittenAttention, shape: tuple[int, ...]) -> tuple[Callable[..., Tensor], list[_Input]]:
    """Of the bare product and the arguments."""
    graph, arguments = Graph(), dict[_Input, Node]()
    first = graph.placeholder("input")

    def operand(call: Node, node: Node) -> Node:
        if node in copies:
            return copies[node]
        x = value_of(node)
        is_merged = value_of(call).ndim == x.ndim == 3 and len(x) > 1
        argument = _Input(node, (*shape[:2], *x.shape[1:]) if is_merged else tuple(x.shape), x.dtype)
        if argument not in arguments:
            with graph.inserting_after([first, *arguments.values()][-1]):
                arguments[argument] = graph.placeholder("input")
        return arguments[argument]

    copies: dict[Node, Node] = {}
    last = copies[found.scores.node] = _with_addend(found.scores, first, partial(operand, found.scores.node))
    for call in found.arithmetic:
        args, kwargs = map_arg((call.args, call.kwargs), partial(operand, call))
        last = copies[call] = args[0] if keeps_values(call) else add_call(graph, call.target, args, kwargs)
    graph.output(last)
    return partial(generate(graph), ()), [*arguments]


def _with_addend(product: Product, sums: Node, operand: Callable[[Node], Node]) -> Node:
    graph = sums.graph
    sums = add_call(graph, torch.mul, (sums, product.alpha))
    if not (product.addend and product.beta) or name_of(product.addend) in ("zeros", "new_zeros"):
        return sums
    return add_call(graph, torch.add, (sums, operand(product.addend)), {"alpha": product.beta})


def _in_four_axes(output: Node, scores: Sequence[int]) -> Node:
    """The output, or the view that gives it back its heads."""
    user = next(iter(output.users), output)
    is_unmerged = name_of(user) in ("reshape", "unflatten") and value_of(user).shape[:-1] == scores[:3]
    return user if len(output.users) == 1 and is_unmerged and user.all_input_nodes == [output] else output


def _is_read_by_token(output: Node, scores: Sequence[int]) -> bool:
    """Whether all that happens to it is a copy with the heads inside the tokens, which the op can write itself."""
    user, x = next(iter(output.users), output), value_of(output)
    if len(output.users) != 1 or name_of(user) not in PERMUTES or x.shape[:-1] != scores[:3]:
        return False
    swaps = (value_of(user).shape, value_of(user).stride()) == (x.transpose(1, 2).shape, x.transpose(1, 2).stride())
    return swaps and all(name_of(each) in ("contiguous", "reshape", "flatten") for each in user.users)


def _drop_copies_of(node: Node) -> None:
    for copy in [x for x in node.users if name_of(x) == "contiguous" and not x.kwargs]:
        copy.replace_all_uses_with(node)
        node.graph.erase_node(copy)


def _has_a_step_between(first: Node, last: Node) -> bool:
    """A function that runs as it is might write to what the op would then read."""
    return any(first < x < last and name_of(x) == "run_function" for x in first.graph.nodes)


def _prepared(x: _Input, symbols: Primes) -> Node:
    node, graph = x.node, x.node.graph
    if value_of(node).dtype != x.dtype:
        node = add_call(graph, Tensor.to, (node, x.dtype), value=value_of(node).to(x.dtype))
    if x.is_transposed:
        node = add_call(graph, Tensor.transpose, (node, -1, -2), value=value_of(node).mT)
    return _reshaped(node, x.shape, symbols)


def _reshaped(node: Node, shape: Sequence[int], symbols: Primes) -> Node:
    if value_of(node).shape == tuple(shape):
        return node
    assert value_of(node).numel() == math.prod(shape)
    sizes = [size if size.symbols else size.factor for size in map(symbols.monomial, shape)]
    return add_call(node.graph, Tensor.reshape, (node, sizes), value=value_of(node).reshape(shape))


def _erase(calls: set[Node]) -> None:
    """With the views, copies and zeros that only they read."""
    graph, unread = next(iter(calls)).graph, set(calls)
    for node in reversed(graph.nodes):
        only_arranges = (
            is_view(node)
            or keeps_values(node)
            or name_of(node) in ("reshape", "flatten", "repeat_interleave", "zeros", "new_zeros")
        )
        if node in calls or (node in unread and not node.users and only_arranges):
            unread.update(node.all_input_nodes)
            graph.erase_node(node)
