"""Makes torch custom ops: with fake kernels, autograd and vmap."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...plans.strided import dense_strides
from . import checks, shortcuts, torch_private
from .autograd import FusedFunction
from .op import Call, FusedOp, needs_autograd, unchecked, with_rank
from .pointwise import pointwise

library = torch.library.Library("triton_tiles", "DEF")

CALL_SCHEMA = "Tensor[] operands, Tensor[] args, str program, int[] settings"


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any] | None = None) -> Any:
    """Without a fake kernel the op is composite: `kernel` calls other ops, and autograd and vmap see those."""
    name = library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    op = getattr(torch.ops.triton_tiles, name).default
    if fake:
        library.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(op, fake, lib=library)
    else:
        library.impl(name, partial(_composite, kernel), "CompositeImplicitAutograd")
        library.impl(name, partial(_composite, kernel), "FuncTorchBatchedDecomposition")
    return op


def _composite(kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = unchecked.set(True)
    try:
        return kernel(*args, **kwargs)
    finally:
        unchecked.reset(token)


def register(name: str, op: FusedOp) -> None:
    """Define `name`, and `name_out`, which writes into a given tensor."""
    op.name, op.function = name, FusedFunction
    op.op = define(f"{name}({CALL_SCHEMA}) -> Tensor[]", partial(_run, op), partial(_fake, op))
    op.out_op = define(
        f"{name}_out({CALL_SCHEMA}, Tensor(a!) out) -> ()",
        lambda *call: op.run_into(checked(op, *call[:-1]), call[-1]),
        lambda *call: None,
    )
    library.impl(name, partial(_autograd, op), "Autograd", with_keyset=True)
    torch.library.register_vmap(op.op, partial(_vmap, op), lib=library)


def checked(op: FusedOp, *serialized: Any) -> Call:
    """A call through the dispatcher may come from a stored model, so nothing about it is taken on trust."""
    call = Call.parsed(*serialized)
    op.check(call)
    shape = op.shape(call)
    for index, argument in enumerate(call.args):
        checks.check_argument(f"args[{index}]", argument, shape, call.operands[0].device)
    for output in call.program.outputs:
        if output.dtype is None or min(output.axes, default=0) < -len(shape):
            raise ValueError(f"the program's results do not fit a result of shape {shape}")
    return call


def _key(op: FusedOp, operands: list[Tensor], args: list[Tensor], program: str, settings: list[int]) -> Hashable:
    return shortcuts.signature((op, program, len(operands), *settings), (*operands, *args))[0]


def _run(op: FusedOp, operands: list[Tensor], args: list[Tensor], program: str, settings: list[int]) -> list[Tensor]:
    """A compiled model makes the same calls at every step, and each is checked once."""
    key, tensors = _key(op, operands, args, program, settings), (*operands, *args)
    executable = shortcuts.find(key) or shortcuts.keep(
        key, op.executable(checked(op, operands, args, program, settings))
    )
    return executable(tensors)


def _fake(op: FusedOp, *serialized: Any) -> list[Tensor]:
    call = checked(op, *serialized)
    results = []
    for output in call.program.outputs:
        shape = output.shape(op.shape(call))
        strides = dense_strides(shape, None if output.reduction else op.order(call))
        results.append(call.operands[0].new_empty_strided(shape, strides, dtype=output.dtype))
    return results


def _autograd(op: FusedOp, keyset: Any, *serialized: Any) -> list[Tensor]:
    def run(call: Call) -> list[Tensor]:
        with torch_private.outer_levels_differentiating():
            return torch_private.redispatch_below_autograd(op.op, keyset, *call.serialized())

    if not needs_autograd(tensors := [*serialized[0], *serialized[1]]):
        if executable := shortcuts.find(_key(op, *serialized)):
            return executable(tensors)
        return torch_private.redispatch_below_autograd(op.op, keyset, *serialized)
    call = checked(op, *serialized)
    with torch_private.single_level():
        return list(FusedFunction.apply(op, run, call, *call.tensors))


def _vmap(op: FusedOp, info: Any, axes: Any, *serialized: Any) -> tuple[list[Tensor], list[int]]:
    call, mapped = Call.parsed(*serialized), [*axes[0], *axes[1]]
    count, batched = len(call.operands), [axis is not None for axis in mapped]
    moved = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(call.tensors, mapped, strict=True)]
    call = op.batched(call._replace(operands=moved[:count], args=moved[count:]), info.batch_size, batched[:count])
    rank = len(op.shape(call))
    args = [with_rank(x, rank) if has_batch else x for x, has_batch in zip(call.args, batched[count:], strict=True)]
    results = op.op(*call._replace(args=args).serialized())
    return results, [0] * len(results)


register("pointwise", pointwise)  # here, because every op's backward pass needs it
