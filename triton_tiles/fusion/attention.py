"""Replaces attention that is written out by one call of our op, which takes (batch, heads, tokens, size)."""

import operator
from collections.abc import Sequence
from functools import partial

from torch import Tensor
from torch.fx import Graph, Node

from ..ops.attention.op import attend
from ..plans.attention.problem import Attention
from ..runtime.device import describe_device
from .attention_inputs import OpInput, logits_program, operands_of
from .barriers import has_a_step_between
from .calls import PERMUTES
from .graph import Primes, add_call, is_view, name_of, value_of
from .scores import WrittenAttention, attention_round, keeps_values

_ARRANGING = {"reshape", "flatten", "repeat_interleave", "zeros", "new_zeros"}
_LEAST_FIXED_LENGTH = 32  # a softmax over fewer, such as a few streams or experts, would leave a tile nearly empty


def fuse_attention(graph: Graph, symbols: Primes) -> list[Node]:
    """Returns the op's calls."""
    nodes = [x for x in graph.nodes if not x.meta.get("has_few_queries")]
    replaced = (_replace(found, symbols) for x in nodes if (found := attention_round(x)))
    return [call for call in replaced if call]


def _replace(found: WrittenAttention, symbols: Primes) -> Node | None:
    device = value_of(found.logits).device
    if device.type != "meta" and not describe_device(device).has_tensor_cores:
        return None
    if not (shape := _shape_of_scores(found, symbols)) or not (operands := operands_of(found, shape)):
        return None
    if not (traced := logits_program(found, shape)):
        return None
    program, arguments = traced
    sinks = OpInput(found.sinks, (*shape[:3], 1), value_of(found.sinks).dtype) if found.sinks else None
    output = _in_four_axes(found.output.node, shape)
    results = [x for x in (output, found.logsumexp, found.weights) if x]
    place = min([found.output.node, *(user for x in results for user in x.users if user not in found.calls)])
    inputs = [x.node for x in (*operands, sinks, *arguments) if x]
    if max(inputs) >= place or has_a_step_between(found.scores.node, place):
        return None

    types = [value_of(x).dtype if x else None for x in (found.logsumexp, found.weights)]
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


def _prepared(x: OpInput, symbols: Primes) -> Node:
    node, graph = x.node, x.node.graph
    if value_of(node).dtype != x.dtype:
        node = add_call(graph, Tensor.to, (node, x.dtype), value=value_of(node).to(x.dtype))
    if x.is_transposed:
        node = add_call(graph, Tensor.transpose, (node, -1, -2), value=value_of(node).mT)
    return _reshaped(node, x.shape, symbols)


def _reshaped(node: Node, shape: Sequence[int], symbols: Primes) -> Node:
    if value_of(node).shape == tuple(shape):
        return node
    sizes = [size if size.symbols else size.factor for size in map(symbols.monomial, shape)]
    return add_call(node.graph, Tensor.reshape, (node, sizes), value=value_of(node).reshape(shape))


def _erase(calls: set[Node]) -> None:
    """With the views, copies and zeros that only they read."""
    graph, unread = next(iter(calls)).graph, set(calls)
    for node in reversed(graph.nodes):
        only_arranges = is_view(node) or keeps_values(node) or name_of(node) in _ARRANGING
        if node in calls or (node in unread and not node.users and only_arranges):
            unread.update(node.all_input_nodes)
            graph.erase_node(node)
