"""Runs attention as one node of autograd's graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...epilogues.ir.composition import identity
from ...plans.attention.passes import plan_backward, plan_forward
from ...plans.attention.problem import Attention, Tensors
from ..common import torch_private
from ..common.arguments import draw_seed
from ..common.op import Call, UntunedOp, needs_autograd
from .unfused import attend_unfused

# How many of the `Tensors` the forward pass takes, and how many it saves.
_INPUTS, _SAVED = Tensors._fields.index("output"), Tensors._fields.index("output_gradient")

_forward, _backward = UntunedOp("attention", plan_forward), UntunedOp("attention_backward", plan_backward)


def attend(
    attention: Attention, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *arguments: Tensor
) -> Sequence[Tensor]:
    """The output, and then those of the logsumexp and the weights that `attention` has a type for.

    The operands are (batch, heads, tokens, size), and neighbouring query heads may share a head of keys and values.
    The `arguments` broadcast to the scores, and the `sinks` to one column of them.
    """
    tensors = Tensors(query, key, value, sinks, draw_seed(query.device) if attention.dropout else None)
    if needs_autograd([x for x in (*tensors[:4], *arguments) if x is not None]):
        return _AttentionFunction.apply(attention, *tensors[:_INPUTS], *arguments)
    return _run(_forward, attention, tensors, arguments, False)


def _run(
    op: UntunedOp, attention: Attention, tensors: Tensors, arguments: Sequence[Tensor], *more: Any
) -> list[Tensor]:
    given = {name: x for name, x in zip(Tensors._fields, tensors, strict=True) if x is not None}
    return op.run(Call([*given.values()], arguments, attention.program, (attention, tuple(given), *more)))


class _AttentionFunction(torch_private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, attention: Attention, *inputs: Any) -> tuple[Tensor, ...]:
        operands, arguments = inputs[:_INPUTS], inputs[_INPUTS:]
        *results, output, statistics, ranges = _run(_forward, attention, Tensors(*operands), arguments, True)
        ctx.attention = attention
        ctx.save_for_backward(*operands, output, statistics, ranges, *arguments)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        attention, saved, needs = ctx.attention, ctx.saved_tensors, ctx.needs_input_grad[1:]
        tensors, arguments = Tensors(*saved[:_SAVED]), saved[_SAVED:]
        if torch.is_grad_enabled() or not torch_private.can_skip_dispatcher(x for x in incoming if x is not None):
            return None, *_differentiable_gradients(attention, tensors, arguments, incoming, needs)

        output_gradient, *others = incoming
        tensors = tensors._replace(
            output_gradient=torch.zeros_like(tensors.output) if output_gradient is None else output_gradient,
            logsumexp_gradient=others[0] if attention.logsumexp else None,
            weights_gradient=others[-1] if attention.weights else None,
        )
        trained = tuple(index for index, need in enumerate(needs[_INPUTS:]) if need)
        found = iter(_run(_backward, attention, tensors, arguments, trained))
        gradients = {place: next(found) for place, x in enumerate(tensors[:4]) if x is not None}
        gradients |= {_INPUTS + index: next(found).view(arguments[index].shape) for index in trained}
        return None, *(gradients[place] if need else None for place, need in enumerate(needs))


def _differentiable_gradients(
    attention: Attention,
    tensors: Tensors,
    arguments: Sequence[Tensor],
    incoming: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """For a second derivative, or for gradients that are no plain tensors. This holds all the scores."""
    create_graph = torch.is_grad_enabled()
    kept = _kept_by_dropout(attention, tensors) if attention.dropout else None
    with torch.enable_grad():
        given = *tensors[:_INPUTS], *arguments
        inputs: list[Any] = [x if x is None else x.view_as(x) for x in given]  # one tensor may have two places
        results = attend_unfused(attention, Tensors(*inputs[:4]), inputs[_INPUTS:], kept)
    pairs = [(y, gradient) for y, gradient in zip(results, incoming, strict=True) if gradient is not None]
    pairs = [(y, gradient) for y, gradient in pairs if y.requires_grad]
    if not pairs:
        return [None] * len(needs)
    roots, seeds = zip(*pairs, strict=True)
    wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
    found = iter(torch.autograd.grad(roots, wanted, seeds, create_graph=create_graph, allow_unused=True))
    return [next(found) if need else None for need in needs]


def _kept_by_dropout(attention: Attention, tensors: Tensors) -> Tensor:
    """With equal scores, the weights that are zero are those that it drops."""
    plain = Attention(identity(torch.float32), attention.dropout, weights=torch.float32)
    zeros = Tensors(*map(torch.zeros_like, tensors[:3]))._replace(seed=tensors.seed)
    return _run(_forward, plain, zeros, (), False)[-1] != 0
