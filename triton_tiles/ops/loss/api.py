"""`linear_cross_entropy`, and the composite op of that name, which an exported model stores."""

from typing import Any

import torch
from torch import Tensor

from ..common.registration import define
from .op import loss_and_gradients
from .spec import LOSS_SCHEMA, LossSpec


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias), target, ...)`, without holding all the logits.

    `input` is (..., features), and `target` holds a class index for each of its rows. `softcap` replaces the logits by
    `softcap * tanh(logits / softcap)`. `z_loss` adds that multiple of each token's squared logsumexp. The loss is fp32,
    or fp64 for fp64 operands. A target that is out of range is an `IndexError`, or on a GPU a device-side assertion.
    """
    settings = (reduction, ignore_index, label_smoothing, softcap, z_loss)
    spec = LossSpec(input, linear_weight, linear_bias, target, weight, *settings)
    spec.check(casts=True)
    return _op(*spec)


def _composite(*arguments: Any) -> Tensor:
    """Makes autocast's casts, and chooses the gradients that the forward pass computes."""
    spec, trains = LossSpec(*arguments).after_autocast(), torch.is_grad_enabled()
    if trains and spec.weight is not None and spec.weight.requires_grad:
        raise ValueError("weight requires grad, but the classes' weights have no gradient; detach them")
    ahead = trains and spec.reduction != "none"
    needs = [ahead and x is not None and x.requires_grad for x in spec[:3]]
    return loss_and_gradients(*spec, None, needs)[0]


_op = define(f"linear_cross_entropy({LOSS_SCHEMA}) -> Tensor", _composite)
