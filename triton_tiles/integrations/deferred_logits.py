"""A stand-in for logits that are not computed yet, so that a model's own `forward` shows what it does with them.

It follows scales, shifts, soft caps, casts, indices and changes of the leading axes, and turns `F.cross_entropy` into
`linear_cross_entropy`. Anything else computes the logits after all, and repeats on them all that was asked so far.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..ops.loss.api import linear_cross_entropy
from .logit_forms import Form

# Functions of torch that are the stand-in's methods of the same name.
_METHODS = {"tanh", "sigmoid", "div", "flatten", "reshape", "transpose", "permute", "movedim", "squeeze"}


class HeadCall:
    """One call of a linear layer, with the modes that it was made in, and all the stand-ins that came of it."""

    def __init__(self, layer: nn.Linear, x: Tensor, product: Callable[[], Tensor]) -> None:
        self.layer, self._product = layer, product
        self.records_gradients = torch.is_grad_enabled()
        self._device = x.device.type
        self._casts = torch.is_autocast_enabled(self._device) and x.dtype != torch.float64
        self.dtype = torch.get_autocast_dtype(self._device) if self._casts else x.dtype
        self.history: list[tuple[int, Callable[[Tensor], Tensor]]] = []
        """For each stand-in after the first, which one it was made from, and how."""
        self.values: list[Tensor] = []
        self.needed_by: str | None = None
        self.writes = 0  # in place, to any of its stand-ins
        self.is_fused = self.has_ended = False
        self.stand_ins: list[weakref.ref[DeferredLogits]] = []

    def autocast(self) -> AbstractContextManager[Any]:
        if not (self._casts or torch.is_autocast_enabled(self._device)):
            return nullcontext()
        return torch.autocast(self._device, self.dtype if self._casts else None, enabled=self._casts)

    def compute(self, needed_by: str) -> list[Tensor]:
        """All stand-ins get their values at once, so that a later change in place reaches just those that it would."""
        if not self.values:
            if self.has_ended:  # the weight may have changed since
                raise RuntimeError("the model kept its logits, which were never computed; convert it without fuse_loss")
            self.needed_by = needed_by
            with torch.set_grad_enabled(self.records_gradients), self.autocast():
                self.values.append(self._product())
                for source, operation in self.history:
                    self.values.append(operation(self.values[source]))
        return self.values

    def end(self) -> None:
        """The model has returned. If it has kept a stand-in somewhere, this is the last moment to compute it."""
        if any(stand_in() is not None for stand_in in self.stand_ins):
            self.compute("something that keeps them")
        self.has_ended = True

    def check_not_in_function(self) -> None:
        """Only an autograd function's forward pass turns both modes of autograd off."""
        if torch.compiler.is_compiling() or not self.records_gradients or torch.is_inference_mode_enabled():
            return
        if not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled()):
            raise RuntimeError(
                "the model passes its logits to a torch.autograd.Function, which would get no gradient for them; "
                "convert it without fuse_loss"
            )


class DeferredLogits:
    def __init__(self, call: HeadCall, form: Form, index: int = 0) -> None:
        self._call, self._form, self._index = call, form, index
        self._writes_seen = call.writes  # by its form
        if not torch.compiler.is_compiling():
            call.stand_ins.append(weakref.ref(self))

    def computed(self, needed_by: str) -> Tensor:
        self._call.check_not_in_function()
        return self._call.compute(needed_by)[self._index]

    def as_result(self) -> Tensor | None:
        """What the model returns in its place: nothing, if the loss has done without it."""
        call = self._call
        return None if call.is_fused and not call.values else self.computed("the model's result")

    @property
    def shape(self) -> torch.Size:
        leading, classes = self._form.rows.shape[:-1], self._form.weight.shape[0]
        return torch.Size((leading[0], classes, *leading[1:]) if self._form.classes_second else (*leading, classes))

    @property
    def ndim(self) -> int:
        return self._form.rows.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self._form.dtype

    @property
    def device(self) -> torch.device:
        return self._form.rows.device

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __mul__(self, other: Any) -> Any:
        return self._then("mul", lambda x: x * _computed(other, "mul"), self._form.scaled(other))

    def __truediv__(self, other: Any) -> Any:
        return self._then("div", lambda x: x / _computed(other, "div"), self._form.divided(other))

    def __add__(self, other: Any) -> Any:
        return self._then("add", lambda x: x + _computed(other, "add"), self._form.shifted(other))

    def __sub__(self, other: Any) -> Any:
        form = self._form.shifted(-other) if isinstance(other, int | float) else None
        return self._then("sub", lambda x: x - _computed(other, "sub"), form)

    def __imul__(self, other: Any) -> Any:
        return self._in_place("mul_", lambda x: x.mul_(_computed(other, "mul_")), self._form.scaled(other))

    def __itruediv__(self, other: Any) -> Any:
        return self._in_place("div_", lambda x: x.div_(_computed(other, "div_")), self._form.divided(other))

    def div(self, other: Any, **options: Any) -> Any:
        return self.computed("div").div(_computed(other, "div"), **options) if options else self / other

    def div_(self, other: Any, **options: Any) -> Any:
        if options:
            return self.computed("div_").div_(_computed(other, "div_"), **options)
        return self.__itruediv__(other)

    mul = __rmul__ = __mul__
    mul_ = __imul__
    __radd__ = __add__

    def tanh(self) -> Any:
        return self._then("tanh", torch.tanh, self._form.tanh())

    def sigmoid(self) -> Any:
        return self._then("sigmoid", torch.sigmoid, self._form.sigmoid())

    def contiguous(self) -> Any:
        return self._then("contiguous", lambda x: x.contiguous(), self._form)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        form = self._form.converted([*args, *kwargs.values()])
        return self._then("to", lambda x: x.to(*_computed(args, "to"), **kwargs), form)

    def type(self, *args: Any, **kwargs: Any) -> Any:
        is_cast = len(args) == 1 and isinstance(args[0], torch.dtype) and not kwargs
        return self.to(args[0]) if is_cast else self.computed("type").type(*args, **kwargs)

    def type_as(self, other: Any) -> Any:
        return self.to(other.dtype).to(other.device)

    def transpose(self, dim0: int, dim1: int) -> Any:
        order = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self.permute(order)

    @property
    def mT(self) -> Any:
        return self.transpose(-2, -1)

    def movedim(self, source: Any, destination: Any) -> Any:
        axes = (source, destination)
        is_swap = all(isinstance(x, int) and -self.ndim <= x < self.ndim for x in axes)
        if is_swap and abs(source % self.ndim - destination % self.ndim) == 1:
            return self.transpose(*axes)
        return self.computed("movedim").movedim(*axes)

    def squeeze(self, *args: Any, **kwargs: Any) -> Any:
        is_of_a_sample = args == (0,) and not kwargs and self.ndim > 1
        form = replace(self._form, rows=self._form.rows.squeeze(0)) if is_of_a_sample else None
        return self._then("squeeze", lambda x: x.squeeze(*args, **kwargs), form)

    def permute(self, *dims: Any) -> Any:
        order = [dim % self.ndim for dim in (dims[0] if isinstance(dims[0], tuple | list) else dims)]
        form = replace(self._form, classes_second=True) if order == [0, 2, 1] else None
        return self._then("permute", lambda x: x.permute(*dims), form)

    def view(self, *shape: Any) -> Any:
        return self._then("view", lambda x: x.view(*shape), self._form.reshaped(shape))

    def reshape(self, *shape: Any) -> Any:
        return self._then("reshape", lambda x: x.reshape(*shape), self._form.reshaped(shape))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        keeps_classes = end_dim % self.ndim != self.ndim - 1
        form = replace(self._form, rows=self._form.rows.flatten(start_dim, end_dim)) if keeps_classes else None
        return self._then("flatten", lambda x: x.flatten(start_dim, end_dim), form)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(x.clone() if isinstance(x, Tensor) else x for x in parts)  # they may be needed later
        return self._then("an index", lambda x: x[parts], self._form.indexed(parts))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.computed(name), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.__name__
        if name in _METHODS and function is getattr(torch, name) and not kwargs and isinstance(args[0], cls):
            return getattr(args[0], name)(*args[1:])
        if function in (torch.mul, Tensor.mul) and len(args) == 2 and not kwargs:
            return args[0] * args[1] if isinstance(args[0], cls) else args[1] * args[0]
        if function is F.cross_entropy and isinstance(args[0], cls):
            loss = args[0]._cross_entropy(*args[1:], **kwargs)
            if loss is not None:
                return loss
        args, kwargs = _computed((args, kwargs), name)
        return function(*args, **kwargs)

    def _can_defer(self) -> bool:
        call = self._call
        is_current = not (call.values or call.has_ended) and self._writes_seen == call.writes
        return is_current and torch.is_grad_enabled() == call.records_gradients

    def _then(self, name: str, operation: Callable[[Tensor], Tensor], form: Form | None) -> Any:
        """The stand-in for the operation's result if that has a form, or else the result."""
        if form is None or self._form.classes_second or not self._can_defer():
            return operation(self.computed(name))
        self._call.history.append((self._index, operation))
        return DeferredLogits(self._call, form, len(self._call.history))

    def _in_place(self, name: str, operation: Callable[[Tensor], Tensor], form: Form | None) -> Any:
        """Other stand-ins may be views of this one, so they are computed if they are used again."""
        if form is None or not self._can_defer():
            return operation(self.computed(name))
        self._call.history.append((self._index, operation))
        self._call.writes += 1
        self._form, self._writes_seen = form, self._call.writes
        return self

    def _cross_entropy(self, target: Any, size_average: Any = None, reduce: Any = None, **options: Any) -> Any:
        """The loss, or None where `linear_cross_entropy` has no such form."""
        form = self._form
        has_classes = isinstance(target, Tensor) and target.dtype == torch.int64
        has_classes = has_classes and (self.ndim == 2 or form.classes_second)
        if not (has_classes and size_average is None and reduce is None and self._can_defer()):
            return None
        rows, bias = form.rows, form.bias
        scale = form.scale * (form.cap or 1.0)  # the op divides by the cap before its tanh
        if abs(scale - 1) > 1e-15:
            rows, bias = rows * scale, None if bias is None else bias * scale
        with self._call.autocast():
            loss = linear_cross_entropy(rows, form.weight, target, linear_bias=bias, softcap=form.cap, **options)
        self._call.is_fused = True
        promotes = torch.is_autocast_enabled(rows.device.type) and self.dtype != torch.float64
        return loss.to(torch.float32 if promotes else self.dtype)

    def float(self) -> Any:  # last, because it hides the type from annotations
        return self.to(torch.float32)


def _computed(tree: Any, needed_by: str) -> Any:
    return tree_map_only(DeferredLogits, lambda logits: logits.computed(needed_by), tree)


def _on_computed(name: str) -> Callable[..., Any]:
    def method(self: DeferredLogits, *args: Any) -> Any:
        return getattr(self.computed(name), f"__{name}__")(*_computed(args, name))

    return method


# Python looks for these on the class, and never asks `__getattr__`.
_OPERATORS = "iadd rsub isub rtruediv floordiv mod pow rpow ipow matmul rmatmul neg pos abs"
_PROTOCOLS = "lt le gt ge eq ne bool len iter setitem"
for _name in f"{_OPERATORS} {_PROTOCOLS}".split():
    setattr(DeferredLogits, f"__{_name}__", _on_computed(_name))
