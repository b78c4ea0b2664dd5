"""Makes a linear layer return `DeferredLogits`, for one call of its model."""

import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..nn.layers import Linear
from ..ops.common.arguments import OPERAND_TYPES
from ..ops.common.torch_private import PLAIN_TYPES, set_forward_hooks
from .deferred_logits import DeferredLogits, HeadCall
from .logit_forms import Form


class DeferringForward:
    """A linear layer's `forward` during one call of the model. Other threads' calls go on as before."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.calls: list[HeadCall] = []
        self.obstacle: str | None = None
        self._thread = None if torch.compiler.is_compiling() else threading.get_ident()
        self._autograd = None if torch.compiler.is_compiling() else _autograd_state()

    def attach(self) -> None:
        """Dynamo ignores a `forward` that is set while it traces, but follows a hook, and drops the unused logits."""
        if self._thread is None:
            set_forward_hooks(self.layer, self._after_forward)
        else:
            vars(self.layer)["forward"] = self

    def _after_forward(self, layer: Any, args: tuple[Any, ...], logits: Tensor) -> Any:
        """A subclass's `forward` runs a second time here, which could update its buffers twice."""
        return self(*args) if len(args) == 1 and not layer._buffers else logits

    def detach(self) -> None:
        if self._thread is None:
            set_forward_hooks(self.layer)
        else:
            vars(self.layer).pop("forward", None)  # another thread's call may have ended first

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer, forward = self.layer, type(self.layer).forward
        if not torch.compiler.is_compiling() and self._thread is not None:
            if self._thread != threading.get_ident():
                return forward(layer, *args, **kwargs)
            if self._autograd != _autograd_state():  # a checkpoint would run the layer again, and not deferred
                self.obstacle = "its head is called under a checkpoint, or without gradients"
                return forward(layer, *args, **kwargs)
        if type(layer) in (nn.Linear, Linear):
            (x,) = (*args, *kwargs.values())
            return self.deferred(x, layer.weight, layer.bias, lambda: forward(layer, x))
        self.obstacle = f"its head is a {type(layer).__name__} that does not call F.linear"
        with _DeferringProducts(self):
            return forward(layer, *args, **kwargs)

    def deferred(self, x: Tensor, weight: Tensor, bias: Tensor | None, product: Any) -> DeferredLogits:
        call = HeadCall(self.layer, x, product)
        self.calls.append(call)
        return DeferredLogits(call, Form(x, weight, bias, call.dtype))


def _autograd_state() -> tuple[bool, Any]:
    return torch.is_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[attr-defined]


class _DeferringProducts(TorchFunctionMode):
    """Runs a subclass's own `forward`, which may cast its weight or scale its result, but defers its `F.linear`."""

    def __init__(self, head: DeferringForward) -> None:
        super().__init__()
        self._head = head

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.linear:
            x, weight, bias = _operands(*args, **kwargs)
            is_plain = type(x) in PLAIN_TYPES and type(weight) in PLAIN_TYPES and weight.dtype in OPERAND_TYPES
            if is_plain and weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
                # The op, as the logits may be needed while this mode is on, which would defer `F.linear` again.
                return self._head.deferred(x, weight, bias, lambda: torch.ops.aten.linear(x, weight, bias))
        return function(*args, **kwargs)


def _operands(input: Any, weight: Any, bias: Any = None) -> tuple[Any, Any, Any]:
    return input, weight, bias
