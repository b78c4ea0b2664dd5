"""Finds what a Python function returns, by running it once on fake tensors of small, fixed sizes.

With fixed sizes it may loop over tokens, pad them and write to slices, none of which a tape can hold. The watcher still
refuses whatever would change anything outside the call.
"""

import logging
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.function import Function, FunctionCtx
from torch.overrides import TorchFunctionMode

from ..ops.common.arguments import autocast_type
from .containers import WatchedList
from .expected_results import Like
from .graph import Untraceable, leaves, mapped
from .guards import Getter, Guards, is_plain_tensor
from .linear import is_linear, parts_of
from .modes import Modes
from .stand_ins import StandIn, Watched, real, refusals, refuse
from .tape import apply, faking
from .torch_calls import CHANGES, FACTORIES, check_statistics, name_of_function
from .watching import Watcher
from .whole_calls import stand_in_class


class Probed(NamedTuple):
    """`result` is a `Like`, or a tuple or list of those and Nones. It is None if the function cannot be a step."""

    result: Any
    guards: Guards


def probe(block: nn.Module, function: FunctionType, args: Any, kwargs: Any) -> Probed:
    """Among the arguments, each tensor is a `Like`."""
    recorder, modes = _Recorder(block), Modes.current()
    token = refusals.set(refused := list[Untraceable]())
    try:
        with faking(), modes.entered():
            result = recorder.run(function, args, kwargs)
    except (Exception, Untraceable):
        result = None
    finally:
        refusals.reset(token)
    guards = Guards(recorder.watcher.conditions)
    vars(recorder.watcher).clear()
    result = None if refused else result
    refused.clear()  # their tracebacks hold this frame, and so the block
    return Probed(result, guards)


class _Recorder(TorchFunctionMode):
    """Records nothing. The function gets the fake tensors themselves, and may write only to those that it makes."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.watcher = Watcher(block, self)
        self._given: list[Tensor] = []  # the call's tensors, and then the modules'

    def run(self, function: FunctionType, args: Any, kwargs: Any) -> Any:
        args, kwargs = mapped(self._argument, (args, kwargs))
        count, modes = len(self._given), Modes.current()
        with self:
            result = self.watcher.call(function, *args, **kwargs)
        items = result if type(result) in (tuple, list) else [result]
        if any(self.watcher.variables.values()) or Modes.current() != modes:
            return None
        if not all(x is None or isinstance(x, Tensor) for x in items):
            return None
        storages = [id(x.untyped_storage()) for x in items if x is not None]
        if len(set(storages)) < len(storages):
            return None
        return mapped(lambda x: None if x is None else self._described(x, count), result)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of_function(function)
        storages = {id(x.untyped_storage()) for x in self._given}
        given = [x for x in leaves((args, kwargs)) if _is_fake(x) and id(x.untyped_storage()) in storages]
        versions = [x._version for x in given]
        if given:
            check_statistics(name, kwargs)
        result = function(*args, **kwargs)
        if [x._version for x in given] != versions or (
            name in (*CHANGES, "__setitem__") and any(x is args[0] for x in given)
        ):
            refuse("changes a tensor that it did not make")
        return result

    def _argument(self, x: Any) -> Any:
        if type(x) is Like:
            return self._new(x)
        return self.watcher.watch(real(x)) if type(x) is Watched else x

    def _new(self, like: Like | Tensor) -> Tensor:
        self._given.append(torch.empty(like.shape, dtype=like.dtype, device=like.device))
        return self._given[-1]

    def _described(self, x: Tensor, count: int) -> Like:
        for number, given in enumerate(self._given):
            if x.untyped_storage() is given.untyped_storage():
                is_the_same = number < count and (x.shape, x.stride()) == (given.shape, given.stride())
                return Like(tuple(x.shape), x.dtype, x.device, number) if is_the_same else refuse("returns a view")
        return Like(tuple(x.shape), x.dtype, x.device)

    def parameter(self, getter: Getter, subject: Any) -> Tensor:
        x = self.watcher.conditions.tensor(getter, subject)
        return self._new(x) if is_plain_tensor(x) else refuse("reads a tensor that is not plain")

    def call_torch(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = mapped(lambda x: list(x) if type(x) is WatchedList else x, (args, kwargs))
        has_tensors = any(map(_is_fake, leaves((args, kwargs))))
        if not (has_tensors or function.__name__ in FACTORIES):
            refuse(f"calls {function.__name__}")
        return function(*args, **kwargs)

    def call_python(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = _forward_of if function is apply else self.watcher.rebuilt(function)
        return run(*args, **kwargs)

    def stand_in_for(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return partial(self._multiply, self.watcher.watch(value)) if is_linear(value) else None
        kind: Any = stand_in_class(type(value))
        return kind and (kind if isinstance(value, logging.Logger) else StandIn)(self, value, type(value))

    def log(self, *_: Any) -> None:
        """The real call will."""

    def _multiply(self, layer: Any, x: Tensor) -> Tensor:
        if (parts := parts_of(self.watcher, layer)) is None:
            refuse("calls a linear layer that has been changed")
        width = getattr(parts.base, "out_features", None) or parts.base.nf
        return x.new_empty((*x.shape[:-1], width), dtype=autocast_type(x) or x.dtype)


def _is_fake(x: Any) -> bool:
    return type(x) is FakeTensor


def _forward_of(kind: StandIn, /, *args: Any, **kwargs: Any) -> Any:
    """Of an `autograd.Function`."""
    forward: Callable[..., Any] = kind.forward
    if real(kind).setup_context is not Function.setup_context:
        return forward(*args, **kwargs)
    context: Any = FunctionCtx()
    context.needs_input_grad = (True,) * len(args)
    return forward(context, *args, **kwargs)
