"""Recognises a linear layer by its call: `F.linear`, or a product whose right side is a module's matrix."""

import torch
from torch.fx import Node

from ..ops.common.arguments import OPERAND_TYPES
from .calls import ancestors_from, may_move, swaps_last_axes
from .graph import LinearCall, is_parameter, is_view, name_of, value_of

_MATMULS = {"matmul", "mm"}


def linear_call_of(node: Node) -> LinearCall | None:
    """None unless a branch can compute the call."""
    is_matmul = name_of(node) in _MATMULS
    if not (is_matmul or node.target is torch._C._nn.linear) or len(node.args) < 2 or node.kwargs.keys() - {"bias"}:
        return None
    x, weight, bias = (*node.args, node.kwargs.get("bias"))[:3]
    if not (isinstance(x, Node) and isinstance(weight, Node) and isinstance(bias, Node | None)) or is_parameter(x):
        return None
    result = value_of(node)
    if value_of(weight).ndim != 2 or not value_of(weight).numel() or not result.is_contiguous():
        return None
    if bias is not None and value_of(bias).shape != result.shape[-1:]:
        return None
    weight, is_transposed = _as_stored(weight, result.dtype)
    tensors = {"weight": weight} | ({} if bias is None else {"bias": _as_stored(bias, result.dtype)[0]})
    if not all(_suits(each, result.device) for each in tensors.values()):
        return None
    return LinearCall(tensors, is_transposed != is_matmul, recipe=weight.meta.get("recipe"))


def _as_stored(node: Node, dtype: torch.dtype) -> tuple[Node, bool]:
    """Before what a branch does itself: transposes, and a cast like autocast's. Also whether it was transposed."""
    is_transposed = False
    while len(node.all_input_nodes) == 1 and isinstance(before := value_of(node.all_input_nodes[0]), torch.Tensor):
        after = value_of(node)
        if node.target is torch.Tensor.to and before.dtype == torch.float32 and after.dtype == dtype != torch.float64:
            node = node.all_input_nodes[0]
        elif after.ndim == 2 and swaps_last_axes(node):
            node, is_transposed = node.all_input_nodes[0], not is_transposed
        else:
            break
    return node, is_transposed


def _suits(node: Node, device: torch.device) -> bool:
    """A branch may run before the place where the block computed its weight."""
    x, first = value_of(node), next(iter(node.graph.nodes))
    calls = [each for each in ancestors_from(first, [node]) if each.op != "placeholder"]
    is_movable = all(may_move(each) or is_view(each) for each in calls)
    return is_parameter(node) and is_movable and x.dtype in OPERAND_TYPES and x.device == device
