"""Gives an expert layer a second derivative, where it stands for calls of torch that had one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .layer import ExpertLayer, Projection
from .unfused import unfused_experts


def twice_differentiable(result: Tensor, layer: ExpertLayer, gate: Callable[[Tensor], Tensor]) -> Tensor:
    """The `result` of a layer that has no biases, adapters or quantised weights."""
    if not result.requires_grad:
        return result
    forms = layer.up.is_transposed, layer.down.is_transposed
    return _Recomputing.apply(result, gate, forms, *layer.tensors)


class _Recomputing(torch.autograd.Function):
    """Under `create_graph`, the gradients come from the unfused layer, and none goes to the fused one."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, gate: Any, forms: tuple[bool, bool], *tensors: Tensor) -> Tensor:
        ctx.gate, ctx.forms = gate, forms
        ctx.save_for_backward(*tensors)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[3:]
        if not torch.is_grad_enabled():
            return gradient, None, None, *[None] * len(needs)
        views = [x.view_as(x) for x in ctx.saved_tensors]  # one may have been computed from another
        x, weights, index = (y.reshape(-1, y.shape[-1]) for y in views[:3])
        up, down = (Projection(y.to(gradient.dtype), form) for y, form in zip(views[3:], ctx.forms, strict=True))
        layer = ExpertLayer(x.to(gradient.dtype), weights, index, up, down, "", False)
        result = unfused_experts(layer, ctx.gate, None).view(gradient.shape)
        wanted = [view for view, need in zip(views, needs, strict=True) if need]
        found = iter(torch.autograd.grad(result, wanted, gradient, create_graph=True))
        return None, None, None, *(next(found) if need else None for need in needs)
