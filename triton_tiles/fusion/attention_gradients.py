"""Keeps cuDNN from the attention whose gradient may arrive with strides of its own.

In torch 2.11, cuDNN's backward pass reads every gradient with the strides of the first one that it met for such
queries, keys and values. A branch gives those three one layout, so two calls that the unconverted model kept apart may
now be taken for one. That is harmless where a product makes the gradient, which is then dense, token by token.
"""

import functools
import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..integrations.attention import call_attention, without_cudnn
from .calls import RESHAPES, is_elementwise
from .graph import is_view, name_of, value_of


def keep_strided_gradients_from_cudnn(graph: Graph) -> None:
    for node in graph.nodes if torch.is_grad_enabled() else ():
        if name_of(node) == "scaled_dot_product_attention":
            results = [node]
        elif node.target is call_attention:
            results = [x for x in node.users if x.args[1] == 0]  # its second item is the weights
        else:
            continue
        if not _reach_only_products(results):
            node.target = functools.partial(without_cudnn, node.target)


def _reach_only_products(nodes: list[Node]) -> bool:
    """Through calls whose gradients keep their layout. A `cat` along features gives a slice of a wider gradient."""
    seen, pending = set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        for user in [x for x in node.users if x not in seen and "branch" not in x.meta and "linear" not in x.meta]:
            joins_segments = name_of(user) == "cat" and not isinstance(value_of(node), Tensor)
            selects = user.target is operator.getitem or (user.op == "call_function" and is_view(user))
            if not (selects or joins_segments or name_of(user) in RESHAPES or is_elementwise(user)):
                return False
            seen.add(user)
            pending.append(user)
    return True
