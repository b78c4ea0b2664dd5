"""Fuses the helpers of a function that runs as it is, such as the norm that a scan applies to its queries.

The step is then a copy of that function, which looks up its globals as before, but finds a `_Helper` for each.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import Function

from ..ops.common import torch_private
from .function_blocks import Constants, FunctionBlock, MakeTraces
from .guards import is_plain_tensor
from .watching import CONSTANTS

_OWN_CODE = {"torch", "triton_tiles"}


def with_fused_helpers(function: FunctionType, make_traces: MakeTraces) -> FunctionType:
    """The function itself, if it calls no global function in Python."""
    names = function.__globals__
    helpers = {x: _Helper(names[x], make_traces) for x in _only_called(function.__code__) if _is_users(names.get(x))}
    if not (helpers and _is_users(function)):
        return function
    copy = FunctionType(function.__code__, _Globals(names, helpers), None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def with_fused_forward(kind: Any, make_traces: MakeTraces) -> Any:
    """An `autograd.Function`, or a subclass of it whose `forward` has fused helpers. Its `backward` stays its own."""
    is_static = type(inspect.getattr_static(kind, "forward")) is staticmethod and type(kind.forward) is FunctionType
    runs_no_code = type(kind) is type(Function) and not any("__init_subclass__" in vars(x) for x in kind.__mro__[:-1])
    if not (is_static and runs_no_code) or (forward := with_fused_helpers(kind.forward, make_traces)) is kind.forward:
        return kind
    return type(kind.__name__, (kind,), {"forward": staticmethod(forward)})


def _is_users(x: Any) -> bool:
    return type(x) is FunctionType and x.__globals__.get("__name__", "").partition(".")[0] not in _OWN_CODE


@functools.lru_cache(256)
def _only_called(code: CodeType) -> set[str]:
    """The globals that the code calls, and has no other use for. None if it could tell that its globals are ours."""
    loads = list(_loads_of_globals(code))
    called = {name for name, is_called in loads if is_called} - {name for name, is_called in loads if not is_called}
    return set() if called & {"globals", "eval", "exec"} else called


def _loads_of_globals(code: CodeType) -> Iterator[tuple[str, bool]]:
    for load, following in itertools.pairwise(dis.get_instructions(code)):
        if load.opname == "LOAD_GLOBAL":  # the lowest bit of its argument prepares a call
            yield load.argval, bool((load.arg or 0) & 1) and following.opname != "LOAD_ATTR"
    for inner in code.co_consts:
        yield from _loads_of_globals(inner) if isinstance(inner, CodeType) else ()


class _Globals(dict[str, Any]):
    def __init__(self, names: dict[str, Any], helpers: dict[str, "_Helper"]) -> None:
        super().__init__({name: x for name, x in names.items() if name.startswith("__")})  # which Python reads itself
        self._names, self._helpers = names, helpers

    def __missing__(self, name: str) -> Any:
        value, helper = self._names[name], self._helpers.get(name)
        return helper if helper and helper.function is value and helper.may_fuse else value


class _Helper:
    """It is fused where it takes tensors and then constants, and gives one tensor that our kernels alone compute."""

    def __init__(self, function: FunctionType, make_traces: MakeTraces) -> None:
        self.function, self.may_fuse, self._has_fused = function, True, False
        self._block, self._module = FunctionBlock(_giving_a_tensor(function), make_traces), nn.Module()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = tuple(itertools.takewhile(is_plain_tensor, args))
        constants, fused = Constants(args[len(tensors) :], tuple(kwargs.items())), None
        if all(type(x) in CONSTANTS for x in (*constants.args, *kwargs.values())) and torch_private.is_plain_eager():
            fused = self._block.fused(self._module, tensors, {}, constants)
        if not fused or fused.unfused:
            self.may_fuse = self._has_fused  # if not, later calls lose no time here
            return self.function(*args, **kwargs)
        self._has_fused, result = True, fused.run()
        if all(map(Tensor.is_contiguous, tensors)):
            return result
        layouts = tuple((x.shape, x.stride(), x.dtype, x.device) for x in tensors)
        order = _order_of_result(self.function, layouts, constants)
        if result.permute(order).is_contiguous():
            return result
        return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device).copy_(result)


@functools.lru_cache(256)
def _giving_a_tensor(function: FunctionType) -> Any:
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor):
            raise TypeError("it gives no tensor")
        return result

    return call


@functools.lru_cache(256)
def _order_of_result(function: FunctionType, layouts: tuple[Any, ...], constants: Constants) -> list[int]:
    """Its axes in memory, from the outermost. Torch's follow the arguments', and the caller may view it so."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        tensors = [torch.empty_strided(shape, strides, dtype=dtype, device=on) for shape, strides, dtype, on in layouts]
        strides = function(*tensors, *constants.args, **dict(constants.kwargs)).stride()
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])
