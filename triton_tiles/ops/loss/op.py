"""The op that gives a linear cross-entropy together with its gradients, and its backward rule.

The gradients are linear in the loss's own gradient. So where the loss is one number, the forward pass asks the op for
them at a gradient of 1, while the logits are at hand, and the backward pass only scales them. In every other case the
backward pass calls the op again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..common import torch_private
from ..common.registration import define, library
from .chunks import scale_in_place, statistics_and_gradients
from .scores import statistics_alone
from .spec import LOSS_SCHEMA, LossSpec, TokenWeights

_TENSORS = 5  # the leading fields of a `LossSpec`


def _allocate_gradients(spec: LossSpec, loss_gradient: Tensor | None, needs: Sequence[bool]) -> list[Tensor]:
    """A gradient that is not needed has no elements. The call may come from a stored model, so it is checked."""
    spec.check(casts=False)
    if len(needs) != 3 or (needs[2] and spec.linear_bias is None):
        raise ValueError(f"needs is {needs}; it must flag which of input, linear_weight and linear_bias get gradients")
    shape = spec.target.shape if spec.reduction == "none" else ()
    if loss_gradient is not None and (loss_gradient.shape != shape or loss_gradient.device != spec.input.device):
        raise ValueError(f"loss_gradient must have shape {tuple(shape)} and be on {spec.input.device}")
    shapes = (spec.input.shape, spec.linear_weight.shape, (spec.classes,))
    return [
        spec.input.new_empty(shape if need else (0,), dtype=spec.gradient_type)
        for shape, need in zip(shapes, needs, strict=True)
    ]


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    spec = LossSpec(*arguments[:-2])
    gradients = _allocate_gradients(spec, *arguments[-2:])
    return spec.input.new_empty(spec.target.shape if spec.reduction == "none" else (), dtype=spec.loss_type), *gradients


def _compute(*arguments: Any) -> tuple[Tensor, ...]:
    spec, (loss_gradient, needs) = LossSpec(*arguments[:-2]), arguments[-2:]
    gradients = _allocate_gradients(spec, loss_gradient, needs)
    x, tokens = spec.input.reshape(spec.target.numel(), spec.input.shape[-1]), TokenWeights(spec)
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        if any(needs) and len(x):
            needed = [gradient if need else None for gradient, need in zip(gradients, needs, strict=True)]
            needed[0] = gradients[0].view(x.shape) if needs[0] else None
            statistics = statistics_and_gradients(spec, x, tokens, tokens.loss_gradients(loss_gradient), needed)
        else:
            statistics, gradients = statistics_alone(spec, x, tokens), [gradient.zero_() for gradient in gradients]
    return tokens.loss(statistics), *gradients


loss_and_gradients = define(
    f"linear_cross_entropy_and_gradients({LOSS_SCHEMA}, Tensor? loss_gradient, bool[] needs)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _compute,
    _fake,
)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    loss, *gradients = output
    ctx.mark_non_differentiable(*gradients)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:_TENSORS])
    ctx.settings, (loss_gradient, needs) = inputs[_TENSORS:-2], inputs[-2:]
    is_linear = loss.ndim == 0 and loss_gradient is None
    ctx.at_one = {index: gradient for index, gradient in enumerate(gradients) if needs[index] and is_linear}


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """On a GPU, torch would round a 0-d factor to the gradient's type before it multiplies."""
    return (gradient * factor.view(1)).to(gradient.dtype)


def _backward(ctx: Any, loss_gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("linear_cross_entropy has no second derivative, so create_graph=True cannot be used with it")
    spec, needs = LossSpec(*ctx.saved_tensors, *ctx.settings), list(ctx.needs_input_grad[:3])
    found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if loss_gradient is None:
        return tuple(found)
    # The first backward pass takes the forward pass's gradients for its own. A later one finds none.
    gradients, ctx.at_one = ctx.at_one, {}
    wanted = [index for index, need in enumerate(needs) if need]
    if all(index in gradients for index in wanted):
        in_place = torch_private.can_skip_dispatcher([loss_gradient, *gradients.values()])
        scale = scale_in_place if in_place else _scaled
        gradients = {index: scale(gradients[index], loss_gradient) for index in wanted}
    else:
        gradients = dict(enumerate(loss_and_gradients(*spec, loss_gradient, needs)[1:]))
    for index in wanted:
        found[index] = gradients[index].to(spec.input.dtype)
    return tuple(found)


torch.library.register_autograd(loss_and_gradients, _backward, setup_context=_setup_context, lib=library)
