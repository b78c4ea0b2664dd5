"""The op that gives a linear cross-entropy together with its gradients, and its backward rule.

The gradients are linear in the loss's own gradient. So where the loss is one number, the forward pass asks the op for
them at a gradient of 1, while the logits are at hand, and the backward pass only scales them. In every other case the
backward pass calls the op again.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..common import torch_private
from ..common.registration import define, library
from .passes import compute_loss, scale_in_place
from .spec import LOSS_SCHEMA, LossSpec

_TENSORS = 5  # the leading fields of a `LossSpec`


def _kernel(*arguments: Any, computes: bool = True) -> tuple[Tensor, ...]:
    """A stored model may call it, so nothing is taken on trust. A gradient that is not needed has no elements."""
    spec, (loss_gradient, needs) = LossSpec(*arguments[:-2]), arguments[-2:]
    spec.check(casts=False)
    spec.check_needs(needs)
    if loss_gradient is not None and (loss_gradient.shape, loss_gradient.device) != (spec.shape, spec.input.device):
        raise ValueError(f"loss_gradient must have shape {tuple(spec.shape)} and be on {spec.input.device}")
    gradients = spec.new_gradients(needs, spec.gradient_type)
    loss = spec.input.new_empty(spec.shape, dtype=spec.loss_type)
    if computes:
        spec.check_targets_on_cpu()
        compute_loss(spec, loss_gradient, loss, gradients)
    return loss, *(loss.new_empty(0, dtype=spec.gradient_type) if x is None else x for x in gradients)


loss_and_gradients = define(
    f"linear_cross_entropy_and_gradients({LOSS_SCHEMA}, Tensor? loss_gradient, bool[] needs)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _kernel,
    partial(_kernel, computes=False),
)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    (loss, *gradients), (loss_gradient, needs) = output, inputs[-2:]
    ctx.mark_non_differentiable(*gradients)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:-2]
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
        if torch_private.can_skip_dispatcher([loss_gradient, *gradients.values()]):
            scale_in_place([gradients.get(index) for index in range(3)], loss_gradient)
        else:
            gradients = {index: _scaled(gradients[index], loss_gradient) for index in wanted}
    else:
        gradients = dict(enumerate(loss_and_gradients(*spec, loss_gradient, needs)[1:]))
    for index in wanted:
        found[index] = gradients[index].to(spec.input.dtype)
    return tuple(found)


torch.library.register_autograd(loss_and_gradients, _backward, setup_context=_setup_context, lib=library)
