"""The two passes of a linear cross-entropy. Each is recorded once for a range of lengths, and then replayed."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ...kernels.loss.tokens import TokenVectors
from ..common.arguments import as_tensor
from ..common.replay import replay
from . import steps
from .chunks import statistics_and_gradients
from .scores import Head, statistics_alone
from .spec import LossSpec


def replay_pass(
    function: Callable[..., None],
    settings: tuple[Any, ...],
    spec: LossSpec,
    by_token: Sequence[Any],
    gradients: Sequence[Tensor | None],
    *others: Any,
) -> None:
    """`function(*settings, head, input, target, *by_token, *gradients, *others)`, with the target's axes as one.

    The `gradients` are those of the input, the linear weight and the bias, if any. With no tokens, they are zeroed.
    """
    count, axes = spec.target.numel(), spec.target.ndim
    if not count:
        for gradient in gradients:
            if gradient is not None:
                gradient.zero_()
        return
    with_tokens = [spec.input, spec.target, *by_token, *gradients[:1]]
    rows = [None if x is None else x.reshape(count, *x.shape[axes:]) for x in with_tokens]
    class_weights = None if spec.weight is None else spec.weight.to(spec.loss_type).contiguous()
    softcap = number(spec.softcap), number(spec.softcap and 1 / spec.softcap)
    tensors = [*rows, *gradients[1:], *others, spec.linear_weight, spec.linear_bias, class_weights, *softcap]
    along_rows = dict.fromkeys(range(len(rows)), 0)
    replay((function, *settings), partial(_with_head, function, settings), tensors, (count,), along_rows)


def _with_head(function: Callable[..., None], settings: tuple[Any, ...], tensors: Sequence[Any]) -> list[Tensor]:
    own = len(tensors) - len(Head._fields)
    function(*settings, Head(*tensors[own:]), *tensors[:own])
    return []


def number(value: float | None) -> Tensor | None:
    return as_tensor("an option", float(value)) if value else None


def compute_loss(
    spec: LossSpec, loss_gradient: Tensor | None, loss: Tensor, gradients: Sequence[Tensor | None]
) -> None:
    """Fill the loss, and those of the gradients of the input, the linear weight and the bias that are not None."""
    if not spec.target.numel():
        loss.fill_(math.nan if spec.reduction == "mean" else 0)
    if loss_gradient is not None:
        loss_gradient = loss_gradient.to(loss.dtype).expand(spec.target.shape)
    losses, total = (loss, None) if spec.reduction == "none" else (None, loss.view(1))
    others = total, number(spec.label_smoothing), number(spec.z_loss)
    replay_pass(_forward, (spec.reduction, int(spec.ignore_index)), spec, [loss_gradient, losses], gradients, *others)


def _forward(reduction: str, ignore_index: int, head: Head, x: Tensor, target: Tensor, *tensors: Any) -> None:
    loss_gradient, losses, *gradients, total, label_smoothing, z_loss = tensors
    loss, trains = losses if total is None else total, any(gradient is not None for gradient in gradients)

    def vector(is_needed: bool = True) -> Tensor | None:
        return x.new_empty(x.shape[:1], dtype=loss.dtype) if is_needed else None

    tokens = TokenVectors(
        counted=vector(),
        label_weight=vector(),
        smoothing_weight=vector(label_smoothing is not None),
        z_weight=vector(z_loss is not None),
        loss_gradient=vector(trains),
    )
    divisor = x.new_empty((1,), dtype=loss.dtype) if reduction == "mean" else None
    inputs = [target, head.class_weights, loss_gradient, label_smoothing, z_loss]
    (label,) = steps.weigh_tokens((head.classes, ignore_index), [*inputs, divisor, *tokens])
    tokens = tokens._replace(label=label)
    tokens = statistics_and_gradients(x, head, tokens, gradients) if trains else statistics_alone(x, head, tokens)
    steps.sum_losses((head.classes, int(reduction != "none")), [loss, head.class_weights, divisor, *tokens])


def scale_in_place(gradients: Sequence[Tensor | None], factor: Tensor) -> None:
    """Multiply `compute_loss`'s gradients by a 0-d tensor. A factor of 1 costs no pass; the host never learns it."""
    x_gradient, *others = gradients
    if x_gradient is None or not x_gradient.numel():
        replay(_scale, _scale, [factor, None, *others])
    else:
        rows = x_gradient.view(-1, x_gradient.shape[-1])
        replay(_scale, _scale, [factor, rows, *others], rows.shape[:1], with_tokens={1: 0})


def _scale(tensors: Sequence[Any]) -> list[Tensor]:
    factor, *gradients = tensors
    for gradient in gradients:
        if gradient is not None and gradient.numel():
            steps.scale_unless_one((), [gradient, factor.view(1)])
    return []
