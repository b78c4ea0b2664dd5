"""The gradients of the operations that move or mix elements: gathers, and reductions over groups and blocks."""

import numpy as np
import torch

from ..ir.program import BLOCK_REDUCTIONS, Builder, Node
from ..ir.runs import repeated

_MOST_TERMS = 4  # an element that is gathered more often has its gradient summed by a reduction


def operand_gradients(builder: Builder, node: Node, gradient: int) -> list[int]:
    """The gradient of each of the node's operands. `gradient` may have width 1 where the node is wider."""
    gradient = builder.broadcast(gradient, builder.widths[result := builder.add(node)])
    if node.op == "gather":
        starts = np.cumsum([0, *(builder.widths[operand] for operand in node.operands)])
        return [
            _scattered(builder, gradient, np.array(node.parameters) - start, builder.widths[operand])
            for operand, start in zip(node.operands, starts, strict=False)
        ]

    if node.op in BLOCK_REDUCTIONS:
        return [_of_blocks(builder, node, gradient)]

    (x,), (length,), dtype = node.operands, node.parameters, node.dtype
    if node.op == "group_sum":
        return [repeated(builder, gradient, length)]
    ties = builder.cast(builder.emit("eq", torch.bool, x, repeated(builder, result, length)), dtype)
    share = builder.emit("div", dtype, gradient, builder.reduce_runs("group_sum", ties, length))
    return [builder.emit("mul", dtype, ties, repeated(builder, share, length))]


def _of_blocks(builder: Builder, node: Node, gradient: int) -> int:
    """Every element of a block has got the result, so the result's gradient is the sum of theirs."""
    dtype = node.dtype
    total = builder.emit("block_sum", dtype, gradient, parameters=node.parameters)
    if node.op == "block_sum":
        return total
    ties = builder.cast(builder.emit("eq", torch.bool, node.operands[0], builder.add(node)), dtype)
    share = builder.emit("div", dtype, total, builder.emit("block_sum", dtype, ties, parameters=node.parameters))
    return builder.emit("mul", dtype, ties, share)


def _scattered(builder: Builder, gradient: int, targets: np.ndarray, width: int) -> int:
    """For each of `width` elements, the sum of the gradient's elements whose target it is."""
    dtype = builder.node_of(gradient).dtype
    zero, terms = builder.const(0, dtype), [[] for _ in range(width)]  # type: ignore[var-annotated]
    for element in np.flatnonzero((targets >= 0) & (targets < width)).tolist():
        terms[targets[element]].append(element)
    most = max(map(len, terms))
    table = np.array([[*elements, *[len(targets)] * (most - len(elements))] for elements in terms])
    if most > _MOST_TERMS or (width == 1 and most):
        return builder.reduce_runs("group_sum", builder.gather([gradient, zero], table.ravel().tolist()), most)
    total = zero
    for column in table.T:
        term = builder.gather([gradient, zero], column.tolist())
        total = term if total == zero else builder.emit("add", dtype, total, term)
    return total
