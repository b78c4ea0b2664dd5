"""Runs the same kernels on CPU tensors in Triton's interpreter, with no environment variable to set.

The interpreter keeps bf16 and fp8 values as raw bits, and its casts and products get them wrong. It also lacks
libdevice. While a launch runs, torch supplies those operations.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import FunctionRewriter, TensorHandle
from triton.runtime.jit import JITFunction

from .compiler import language_lock, triton_dtype
from .plan import Int, Launch, Number, Pointer, map_leaves

_builder = interpreter.interpreter_builder
_STORED_AS_BITS = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}
_LIBDEVICE = {
    name: getattr(torch, name)
    for names in (
        ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        ("erf", "erfc", "expm1", "log1p", "pow", "trunc", "exp", "exp2", "log2", "log10", "hypot"),
    )
    for name in names
} | {"fmod": lambda x, y: torch.from_numpy(np.fmod(x.numpy(), y.numpy()))}  # torch's is NaN if x / y overflows


def _values(handle: TensorHandle) -> np.ndarray:
    if dtype := _STORED_AS_BITS.get(handle.dtype.scalar):
        return torch.from_numpy(handle.data.copy()).view(dtype).float().numpy()
    return handle.data


def _cast(source: TensorHandle, target: tl.dtype, rounding: object = None) -> TensorHandle:
    storage = interpreter._get_np_dtype(target.scalar)
    if dtype := _STORED_AS_BITS.get(target.scalar):
        rounded = torch.from_numpy(_values(source).astype(np.float32)).to(dtype)
        return TensorHandle(rounded.view(getattr(torch, storage.name)).numpy(), target.scalar)
    return TensorHandle(_values(source).astype(storage), target.scalar)


def _dot(a: TensorHandle, b: TensorHandle, acc: TensorHandle, *precision: object) -> TensorHandle:
    # BLAS rounds an element by its place in the tile, and amax's gradient must find the same bits in another place.
    operands = (np.ascontiguousarray(_values(operand), acc.data.dtype) for operand in (a, b))
    return TensorHandle(np.einsum("...ik,...kj->...ij", *operands) + acc.data, acc.dtype.scalar)


def _binary(lhs: TensorHandle, rhs: TensorHandle, op: Callable[..., np.ndarray]) -> TensorHandle:
    """A binary operation whose comparisons are bool. Triton labels them with the operands' type, and then casts."""
    result = type(_builder).binary_op(_builder, lhs, rhs, op)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


def _from_torch(function: Callable[..., torch.Tensor]) -> Callable[..., tl.tensor]:
    def elementwise(*operands: tl.tensor) -> tl.tensor:
        operands = tl.broadcast(*operands) if len(operands) == 2 else operands
        result = function(*(torch.from_numpy(operand.handle.data.copy()) for operand in operands))
        return tl.tensor(TensorHandle(result.numpy(), operands[0].dtype), operands[0].type)

    return elementwise


@functools.lru_cache(1024)
def _rewritten(function: FunctionType) -> Callable[..., Any]:
    return FunctionRewriter(function).rewrite_ast()  # InterpretedFunction would keep every function for good


def _bind(function: JITFunction, instance: object, owner: type | None = None) -> Any:
    return function if instance is None else functools.partial(function, instance)


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    with language_lock, np.errstate(all="ignore"), contextlib.ExitStack() as patches:
        # The interpreter patches the language modules that it finds among a function's globals.
        scope = interpreter._patch_lang(FunctionType(_bind.__code__, {"tl": tl, "core": tl.core}))
        patches.callback(scope.restore)
        replacements = [
            (JITFunction, "__call__", lambda self, *args, **kwargs: _rewritten(self.fn)(*args, **kwargs)),
            (JITFunction, "__get__", _bind),
            (tl.tensor, "__index__", lambda self: self.handle.data.item()),  # Triton 3.6's fails with NumPy 2.4
            (_builder, "cast_impl", _cast),
            (_builder, "create_fp_to_fp", _cast),
            (_builder, "create_dot", _dot),
            (_builder, "binary_op", _binary),
            (_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False)),  # unread, and half the time
            *((libdevice, name, _from_torch(function)) for name, function in _LIBDEVICE.items()),
        ]
        for owner, name, replacement in replacements:
            patches.enter_context(mock.patch.object(owner, name, replacement, create=True))
        yield


def _scalar(value: float, dtype: tl.dtype) -> tl.tensor:
    return tl.tensor(TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def interpret(launch: Launch, buffers: Sequence[Any]) -> None:
    def bind(argument: Any) -> Any:
        match argument:
            case Pointer():
                address = buffers[argument.slot].data_ptr() + argument.offset
                return _scalar(address, tl.pointer_type(triton_dtype(argument.dtype)))
            case Number():
                number = buffers[argument.slot]
                return _scalar(number.item() if torch.is_tensor(number) else number, triton_dtype(argument.dtype))
            case Int():
                return _scalar(argument.value, triton_dtype(argument.dtype))
        return argument

    with _interpreting():
        arguments = map_leaves(bind, launch.arguments)
        _builder.set_grid_dim(launch.programs, 1, 1)
        for program in range(launch.programs):
            _builder.set_grid_idx(program, 0, 0)
            _rewritten(launch.kernel.fn)(*arguments)
