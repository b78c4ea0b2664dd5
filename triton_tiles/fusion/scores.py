"""Recognises attention that is written out, by its calls:

    q @ k.mT -> arithmetic -> [cat of sinks] -> [less the maximum] -> softmax -> [the sinks cut off] -> [dropout] -> @ v

Casts and views of the leading axes may come anywhere. Other calls may read the weights, and the logits' logsumexp.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from .calls import can_compute_in, is_along_last_axis, is_elementwise, is_unused_item, may_move, named_arguments
from .graph import SizeProduct, leaves, name_of, value_of

_MOST_CALLS = 64
_PRODUCTS = {
    "matmul": ("input", "other"),
    "bmm": ("input", "mat2"),
    "baddbmm": ("addend", "batch1", "batch2"),
    "einsum": ("equation", "left", "right"),
}


class Product(NamedTuple):
    """`node` is `alpha * left @ right + beta * addend`, or that with `right.mT`."""

    node: Node
    left: Node
    right: Node
    is_transposed: bool = False
    addend: Node | None = None
    alpha: float = 1
    beta: float = 1


class WrittenAttention(NamedTuple):
    """The `arithmetic` leads from the `scores` to the logits. Of all the `calls`, others read only the results."""

    scores: Product
    arithmetic: list[Node]
    sinks: Node | None
    dropout: float
    output: Product
    logsumexp: Node | None
    weights: Node | None
    calls: list[Node]

    @property
    def logits(self) -> Node:
        return self.arithmetic[-1] if self.arithmetic else self.scores.node


def attention_round(softmax: Node) -> WrittenAttention | None:
    """None unless the call is the softmax of such attention."""
    if name_of(softmax) != "softmax" or not is_along_last_axis(softmax) or not (path := _path_to_values(softmax)):
        return None
    logits, sinks, before = _before_softmax(softmax)
    scores, arithmetic = _from_product(logits)
    *weights, last = path
    cuts, dropouts = [x for x in weights if _cuts_sinks(x)], [x for x in weights if name_of(x) == "dropout"]
    if not (scores and (output := product_of(last))) or len(cuts) != (sinks is not None) or len(dropouts) > 1:
        return None
    sums = [x for x in logits.users if name_of(x) == "logsumexp" and is_along_last_axis(x) and sinks is None][:1]
    calls = sorted({scores.node, *arithmetic, *before, *path, *sums})
    calls += [user for x in calls for user in x.users if is_unused_item(user)]
    read = [x for x in calls if x not in (last, *sums) and not set(calls).issuperset(x.users)]
    if len(read) > 1 or any(x not in weights or x < max([softmax, *cuts, *dropouts]) for x in read):
        return None
    if (rate := _rate_of(dropouts[0]) if dropouts else 0) >= 1:
        return None
    logsumexp, read_weights = next(iter(sums), None), next(iter(read), None)
    return WrittenAttention(scores, arithmetic, sinks, rate, output, logsumexp, read_weights, sorted(calls))


def product_of(node: Node) -> Product | None:
    """Of two batches of matrices."""
    names = _PRODUCTS.get(name_of(node), ())
    given = named_arguments(node, *names)
    if not names or len(node.args) > len(names) or not all(isinstance(given.get(x), Node) for x in names[-2:]):
        return None
    left, right = (given[x] for x in names[-2:])
    if not 3 <= value_of(left).ndim == value_of(right).ndim == value_of(node).ndim:
        return None
    if "equation" not in given:
        factors = given.get("alpha", 1), given.get("beta", 1)
        are_numbers = all(type(x) in (int, float) for x in factors)
        return Product(node, left, right, False, given.get("addend"), *factors) if are_numbers else None
    operands, _, result = str(given["equation"]).replace(" ", "").partition("->")
    if len(result) < 3 or len({*result[-2:], inner := operands.partition(",")[0][-1:]} - {*result[:-2], "."}) < 3:
        return None
    batch, row, column = result[:-2], result[-2], result[-1]
    forms = [f"{batch}{row}{inner},{batch}{inner}{column}", f"{batch}{row}{inner},{batch}{column}{inner}"]
    return Product(node, left, right, operands == forms[1]) if operands in forms else None


def keeps_values(node: Node) -> bool:
    """Whether it is a cast between floats, a copy, or a view of the leading axes."""
    if name_of(node) not in ("to", "contiguous", "clone", "reshape", "flatten", "unflatten"):
        return False
    x, y = value_of(node.all_input_nodes[0]), value_of(node)
    are_floats = all(each.dtype in (torch.float16, torch.bfloat16, torch.float32) for each in (x, y))
    return are_floats and (x.shape[-2:], x.device) == (y.shape[-2:], y.device)


def _before_softmax(softmax: Node) -> tuple[Node, Node | None, list[Node]]:
    """The keys' logits, any sinks, and the calls between those and the softmax."""
    node, calls = softmax.all_input_nodes[0], list[Node]()
    while True:
        if keeps_values(node) and all(name_of(user) != "logsumexp" for user in node.users):
            calls.append(node)
        elif maximum := _maximum_subtracted_by(node):
            calls += [node, *maximum]
        else:
            break
        node = node.all_input_nodes[0]
    parts: Any = node.args[0] if name_of(node) in ("cat", "concat") and node.args else ()
    if len(parts) == 2 and is_along_last_axis(node) and value_of(parts[1]).shape[-1] == 1:
        return parts[0], parts[1], [*calls, node]
    return node, None, calls


def _maximum_subtracted_by(node: Node) -> list[Node]:
    """The calls that find each row's maximum, if the node subtracts that. A softmax does not notice."""
    if name_of(node) not in ("sub", "isub") or node.kwargs or len(node.all_input_nodes) != 2:
        return []
    logits, calls = node.all_input_nodes[0], node.all_input_nodes[1:]
    while name_of(calls[-1]) == "detach" or (calls[-1].target is operator.getitem and calls[-1].args[1] == 0):
        calls.append(calls[-1].all_input_nodes[0])
    is_maximum = name_of(calls[-1]) in ("max", "amax") and calls[-1].all_input_nodes == [logits]
    keeps_axis = value_of(calls[0]).shape == (*value_of(logits).shape[:-1], 1)
    return calls if is_maximum and keeps_axis and is_along_last_axis(calls[-1]) else []


def _from_product(logits: Node) -> tuple[Product | None, list[Node]]:
    """The first product that the logits are an elementwise function of, and that function's calls."""
    reached, pending = set[Node](), [logits]
    while pending and len(reached) < _MOST_CALLS:
        if (node := pending.pop()) not in reached and _is_like(value_of(node), value_of(logits)):
            reached.add(node)
            pending += node.all_input_nodes if _is_arithmetic(node) else ()
    if not (product := next(filter(None, map(product_of, sorted(reached))), None)):
        return None, []
    calls = [product.node]
    for node in sorted(reached):
        if _is_arithmetic(node) and not set(calls).isdisjoint(node.all_input_nodes):
            calls.append(node)
    return (product, calls[1:]) if calls[-1] is logits else (None, [])


def _is_like(x: Any, logits: Tensor) -> bool:
    return isinstance(x, Tensor) and (x.shape[-2:], x.numel()) == (logits.shape[-2:], logits.numel())


def _is_arithmetic(node: Node) -> bool:
    if keeps_values(node):
        return True
    if not (is_elementwise(node) and may_move(node)) or name_of(node) == "to":
        return False
    has_tensors = all(isinstance(value_of(x), Tensor) for x in node.all_input_nodes)
    has_sizes = any(isinstance(x, SizeProduct) for x in leaves((node.args, node.kwargs)))
    return has_tensors and not has_sizes and can_compute_in(node, torch.float32)


def _path_to_values(node: Node) -> Sequence[Node]:
    """From weights to their product with the values. Empty if there is none."""
    for user in node.users:
        if (product := product_of(user)) and product.left is node is not product.right and not product.addend:
            return [node, user]
        is_on_the_way = keeps_values(user) or _cuts_sinks(user) or name_of(user) == "dropout"
        if is_on_the_way and (rest := _path_to_values(user)):
            return [node, *rest]
    return []


def _cuts_sinks(node: Node) -> bool:
    return node.target is Tensor.__getitem__ and node.args[1] == (..., slice(None, -1))


def _rate_of(dropout: Node) -> float:
    given = named_arguments(dropout, "input", "p", "training")
    return given.get("p", 0.5) if given.get("training", given.get("train", True)) else 0
