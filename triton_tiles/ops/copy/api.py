"""`copy`: the pointwise op, for users. Under a compiler it goes through a composite op of the same name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...epilogues.decorator import Epilogue
from ...epilogues.ir import composition
from ...epilogues.ir.primitives import DTYPES, computed_in
from ...epilogues.ir.staged import first_program, parse_epilogue
from ..common import checks
from ..common.arguments import Argument, Results, lower_epilogue
from ..common.call_builder import Viewed, ViewedCall, build_call
from ..common.distributed import check_not_distributed
from ..common.entry_point import EntryPoint
from ..common.pointwise import pointwise

# Types that no epilogue computes in. They can still be moved, as the integers of their size.
_MOVED_AS = {
    torch.uint16: torch.int16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
    torch.float8_e4m3fnuz: torch.int8,
    torch.float8_e5m2fnuz: torch.int8,
    torch.float8_e8m0fnu: torch.int8,
}
COPIED_TYPES = (*DTYPES, *_MOVED_AS)


def copy(
    x: Tensor,
    *,
    epilogue: Epilogue | None = None,
    args: Sequence[Argument] = (),
    out_dtype: torch.dtype | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
    out: Tensor | None = None,
) -> Results:
    """`epilogue(x, *args)` in a new tensor of `memory_format`, or in `out`. `copy(x.t())` is a transpose.

    With no epilogue and no cast, every bit is kept. `out=` takes the first result, and is not differentiable.
    """
    if out is None and not (isinstance(x, Tensor) and x.dtype in _MOVED_AS):
        return _COPY.run((x,), memory_format, epilogue, args, out_dtype)

    check_copied("x", x)
    if out is not None:
        check_copied("out", out)
        if memory_format != torch.contiguous_format:
            raise ValueError(f"memory_format is {memory_format}, but out has strides of its own; pass only one")
        if x.dtype not in _MOVED_AS:
            return _COPY_INTO.run((x,), memory_format, epilogue, args, out_dtype, out)

    if epilogue is not None or out_dtype not in (None, x.dtype) or (x.requires_grad and torch.is_grad_enabled()):
        raise TypeError(f"x has dtype {x.dtype}, which is copied only as it is: no epilogue, cast or gradient")
    if out is None:
        return copy(x.view(_MOVED_AS[x.dtype]), args=args, memory_format=memory_format).view(x.dtype)
    checks.check_same_dtype("out", out, "x", x)
    copy(x.view(_MOVED_AS[x.dtype]), args=args, out=out.view(_MOVED_AS[x.dtype]))
    return out


def _check(
    x: Tensor,
    memory_format: torch.memory_format,
    epilogue: Epilogue | None,
    args: Sequence[Argument],
    out_dtype: torch.dtype | None,
) -> tuple[Any, ...]:
    check_copied("x", x)
    program, tensors = lower_epilogue(epilogue, args, x.shape, x.device, computed_in(x.dtype))
    if out_dtype is not None:
        checks.check_dtype("out_dtype", out_dtype)
    return x, program, tensors, out_dtype, _order(x, memory_format)


def check_copied(name: str, tensor: Tensor) -> None:
    checks.check_tensor(name, tensor, COPIED_TYPES)
    check_not_distributed(name, tensor, "a copy")


def _order(x: Tensor, memory_format: torch.memory_format) -> list[int]:
    """The result's axes from the outermost in memory to the innermost, or nothing if it is contiguous."""
    if memory_format == torch.contiguous_format:
        return []
    if memory_format not in (torch.channels_last, torch.channels_last_3d):
        raise ValueError(
            f"memory_format must be torch.contiguous_format, channels_last or channels_last_3d, not {memory_format}"
        )
    rank = 4 if memory_format == torch.channels_last else 5
    if x.ndim != rank:
        raise ValueError(f"memory_format {memory_format} needs {rank} dimensions, but x has shape {tuple(x.shape)}")
    return [0, *range(2, rank), 1]


def _call(x: Tensor, text: str | None, args: list[Tensor], dtype: torch.dtype | None, order: list[int]) -> ViewedCall:
    traced = composition.identity(x.dtype) if text is None else parse_epilogue(text)
    # An epilogue's results that have no type yet are floating, as when it divides an image by 255.
    default = dtype or (x.dtype if text is None or x.is_floating_point() else torch.float32)
    operand = Viewed.of(x)
    if (program := first_program(traced)).group:
        operand = Viewed(x, program.in_groups(x.shape))
        order = [axis for old in order for axis in ([old, x.ndim] if old == x.ndim - 1 else [old])]
    return build_call(pointwise, [operand], order, traced, args, default)


_PARAMETERS = "Tensor x, str? epilogue, Tensor[] args, ScalarType? out_dtype"
_COPY = EntryPoint(f"copy({_PARAMETERS}, int[] order) -> Tensor[]", _check, _call)
_COPY_INTO = EntryPoint(f"copy_into(Tensor(a!) out, {_PARAMETERS}, int[] order) -> Tensor[]", _check, _call)
