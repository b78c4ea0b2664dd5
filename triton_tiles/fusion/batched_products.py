"""Products of two batches of activations, as in attention that is written by hand, with the calls after them.

They are planned for each shape, which would cost a job of changing lengths more than it gains. So each runs on our
kernel for the first shapes that it meets, and as the block wrote it for any others.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..ops.common.arguments import OPERAND_TYPES
from ..ops.product.api import matmul
from .graph import Symbols, add_call, is_parameter, name_of, value_of
from .op_epilogues import take_epilogue

_LEAST_SIDE = 16  # of a matrix. No tile is smaller.


def fuse_batched_products(graph: Graph, symbols: Symbols) -> list[Node]:
    products = [node for node in graph.nodes if _is_batched_product(node)]
    for node in products:
        _take_split_of_batch(node, symbols)
        node.target = _Product(take_epilogue(node))
    return products


def _is_batched_product(node: Node) -> bool:
    if name_of(node) not in ("matmul", "bmm") or node.kwargs or any(map(is_parameter, node.all_input_nodes)):
        return False
    tensors = [value_of(x) for x in (node, *node.args) if isinstance(x, Node)]
    return all(x.ndim > 2 and min(x.shape[-2:]) >= _LEAST_SIDE and x.dtype in OPERAND_TYPES for x in tensors)


def _take_split_of_batch(node: Node, symbols: Symbols) -> None:
    """Splits the operands' batch axis instead of the result's, as into samples and heads for a mask."""
    view = next(iter(node.users), node)
    if name_of(node) != "bmm" or len(node.users) != 1 or name_of(view) != "reshape":
        return
    if (shape := value_of(view).shape)[-2:] != value_of(node).shape[-2:] or len(shape) < 3:
        return
    sizes = [x if x.symbols else x.factor for x in map(symbols.monomial, shape[:-2])]
    with node.graph.inserting_before(node):
        node.args = tuple(add_call(node.graph, Tensor.unflatten, (x, 0, sizes)) for x in node.args)
    node.meta["val"] = value_of(view)
    view.replace_all_uses_with(node)
    node.graph.erase_node(view)


class _Product:
    """A shape keeps its answer, because checkpointing must recompute with the same kernels."""

    def __init__(self, as_written: Callable[..., Tensor]) -> None:
        self._as_written = as_written
        self._shapes: tuple[torch.Size, torch.Size] | None = None

    def __call__(self, a: Tensor, b: Tensor, **options: Any) -> Tensor:
        self._shapes = self._shapes or (a.shape, b.shape)
        if self._shapes == (a.shape, b.shape):
            return matmul(a, b, **options)
        return self._as_written(torch.matmul(a, b), *options.get("args", ()))
