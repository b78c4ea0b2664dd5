"""The eager fast path: a call like one seen before skips the checks, the epilogue's look-up and the planning.

A signature holds everything that those steps looked at, so it can only find what they would give again.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..epilogues.decorator import Epilogue
from ..runtime.execution import Executable
from ..tuning import tuner
from . import torch_private
from .arguments import Results, as_tensor, autocast_type, unpack
from .fused import Call, FusedOp, needs_autograd

_MOST_KNOWN = 4096
_NUMBERS = (float, int, bool)


class Shortcut(NamedTuple):
    """A call without its tensors. Each is a view of one of the user's inputs, which autocast may have cast.

    An executable reads only addresses, so with no cast and no gradient it takes the inputs as they come.
    """

    op: FusedOp
    call: Call
    operands: int
    transposes: bool  # all operands but the first
    forms: list[tuple[torch.Size, torch.dtype]]
    executable: Executable | None
    result_shapes: list[torch.Size] | None  # where the user's differ from the op's

    def take(self, inputs: Sequence[Any]) -> Results:
        results = self.executable(inputs) if self.executable else self.op(self._call_on(inputs))
        if self.result_shapes:
            results = [result.view(shape) for result, shape in zip(results, self.result_shapes, strict=True)]
        return unpack(results)

    def _call_on(self, inputs: Sequence[Any]) -> Call:
        tensors = []
        for index, (shape, dtype) in enumerate(self.forms):
            x = as_tensor("args", inputs[index])
            x = x.t() if self.transposes and 0 < index < self.operands else x
            x = x if x.dtype is dtype else x.to(dtype)
            tensors.append(x if x.shape == shape else x.view(shape))
        return Call(tensors[: self.operands], tensors[self.operands :], self.call.program, self.call.settings)


known: dict[Hashable, Shortcut] = {}
tuner.on_new_choice.append(known.clear)


def signature(options: Hashable, values: tuple[Any, ...], epilogue: Any, out_dtype: Any) -> tuple[Hashable, Any]:
    """The key of a call on `values`, and its tensors and numbers in a row. None where the call is not a plain one."""
    plain_options = (epilogue is None or type(epilogue) is Epilogue) and (
        out_dtype is None or type(out_dtype) is torch.dtype
    )
    first = values[0]
    if not (plain_options and isinstance(first, Tensor) and torch_private.is_plain_eager()) or tuner.open_blocks:
        return None, None
    key: list[Any] = [options, epilogue, out_dtype, len(values)]
    inputs = []
    for position, value in enumerate(values):
        if value is None:
            continue
        for x in value if type(value) is tuple else (value,):
            if type(x) in torch_private.PLAIN_TYPES and torch_private.has_plain_keys(x):
                key += position, x.dtype, x.shape, x.stride(), x.data_ptr() & 15, x.get_device(), x.requires_grad
            elif type(x) in _NUMBERS:
                key += position, type(x)
            else:
                return None, None
            inputs.append(x)
        key.append(type(value) is tuple)
    key += (
        torch.is_grad_enabled(),
        torch_private.any_autocast_is_enabled() and autocast_type(first),
        first.dtype is torch.float32 and torch_private.tf32_is_allowed(),
    )
    return tuple(key), inputs


def remember(
    key: Hashable, inputs: Sequence[Any], op: FusedOp, call: Call, results: Sequence[Tensor], transposes: bool = False
) -> None:
    """`call` is what the `inputs` came to, in their order, and `results` are what the user got."""
    if key is None:
        return
    if len(known) >= _MOST_KNOWN:
        known.clear()
    cast = any(operand.dtype != given.dtype for operand, given in zip(call.operands, inputs, strict=False))
    shapes = [result.shape for result in results]
    known[key] = Shortcut(
        op,
        call._replace(operands=(), args=()),
        len(call.operands),
        transposes,
        [(x.shape, x.dtype) for x in call.tensors],
        None if cast or needs_autograd(call.tensors) else op.executable(call),
        None if shapes == [output.shape(op.shape(call)) for output in call.program.outputs] else shapes,
    )
