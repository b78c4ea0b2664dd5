"""Makes torch custom ops: with fake kernels, autograd and vmap."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...plans.store import result_strides
from . import checks, launch_cache, torch_private
from .autograd import run_with_autograd
from .op import Call, FusedOp, needs_autograd, unchecked, with_rank
from .pointwise import pointwise

library = torch.library.Library("triton_tiles", "DEF")

CALL_SCHEMA = "Tensor[] operands, Tensor[] args, str program, int[] settings"


def define(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any] | None = None, tags: Sequence[torch.Tag] = ()
) -> Any:
    """Define an op in `torch.ops.triton_tiles`.

    Without a fake kernel the op is composite: `kernel` calls other ops, and autograd and vmap see those.
    """
    name = library.define(schema, tags=[torch.Tag.pt2_compliant_tag, *tags])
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


def register(name: str, op: FusedOp, tags: Sequence[torch.Tag] = ()) -> None:
    """Define `name` with these tags, and `name_out`, which writes into a given tensor."""
    op.name, op.run_with_autograd = name, partial(run_with_autograd, op)
    schema = f"{name}({CALL_SCHEMA}, ScalarType? operand_dtype=None) -> Tensor[]"
    op.op = define(schema, partial(_run, op), partial(_fake, op), tags)
    op.out_op = define(
        f"{name}_out({CALL_SCHEMA}, Tensor(a!) out) -> ()",
        lambda *call: op.run_into(checked(op, *call[:-1]), call[-1]),
        lambda *call: None,
    )
    library.impl(name, partial(_autograd, op), "Autograd", with_keyset=True)
    torch.library.register_vmap(op.op, partial(_vmap, op), lib=library)


def checked(op: FusedOp, *serialized: Any) -> Call:
    """The call, with its operands cast. It may come from a stored model, so nothing about it is taken on trust."""
    call = op.cast(Call.parsed(*serialized))
    op.check(call)
    shape, program = op.shape(call), call.program
    for index, argument in enumerate(call.args):
        expected = program.shape_of(call.accumulators + index, shape)
        checks.check_argument(f"args[{index}]", argument, expected, call.operands[0].device)
    axes = [axis for output in program.outputs for axis in output.axes]
    axes += [axis for node in program.nodes if node.op == "index" for axis in node.parameters]
    axes += [program.row_axis] if program.from_blocks or any(x.transposed for x in program.outputs) else []
    if min(axes, default=0) < -len(shape) or any(output.dtype is None for output in program.outputs):
        raise ValueError(f"the program's results do not fit a result of shape {shape}")
    if program.group and set(program.input_widths[: call.accumulators]) != {shape[-1]}:
        raise ValueError(f"the program's groups of {program.group} columns do not fit a result of shape {shape}")
    return call


def _signature(
    op: FusedOp,
    operands: list[Tensor],
    args: list[Tensor],
    program: str,
    settings: list[int],
    dtype: torch.dtype | None = None,
) -> tuple[Hashable, list[Tensor], tuple[Any, ...]]:
    """The call's key and tensors, and the op's arguments once the operands are cast. It does not take time to parse."""
    operands = op.cast_operands(operands, settings, dtype) if dtype else operands
    tensors = [*operands, *args]
    key, _ = launch_cache.signature((op, program, len(operands), *settings), tensors)
    return key, tensors, (operands, args, program, settings)


def _run(op: FusedOp, *given: Any) -> list[Tensor]:
    """The kernel for real tensors. A compiled model makes the same calls at every step, and each is checked once."""
    key, tensors, cast = _signature(op, *given)
    launches = launch_cache.find(key) or launch_cache.keep(key, op.executable(checked(op, *cast)).launches)
    return launches.run(tensors)


def _fake(op: FusedOp, *serialized: Any) -> list[Tensor]:
    call = checked(op, *serialized)
    results = []
    for output in call.program.outputs:
        shape = call.program.result_shape(output, op.shape(call))
        strides = result_strides(call.program, output, op.shape(call), op.order(call))
        results.append(call.operands[0].new_empty_strided(shape, strides, dtype=output.dtype))
    return results


def _autograd(op: FusedOp, keyset: Any, *given: Any) -> list[Tensor]:
    """The autograd kernel. It makes autocast's cast itself, so that a compiler sees the cast and can fuse it."""

    def run(call: Call) -> list[Tensor]:
        with torch_private.outer_levels_differentiating():
            return torch_private.redispatch_below_autograd(op.op, keyset, *call.serialized())

    if not needs_autograd(sources := [*given[0], *given[1]]):
        key, tensors, cast = _signature(op, *given)
        if launches := launch_cache.find(key):
            return launches.run(tensors)
        return torch_private.redispatch_below_autograd(op.op, keyset, *cast)
    call = checked(op, *given)
    with torch_private.single_level():
        return list(run_with_autograd(op, call, sources, run))


def _vmap(op: FusedOp, info: Any, axes: Any, *serialized: Any) -> tuple[list[Tensor], list[int]]:
    call, mapped = Call.parsed(*serialized), [*axes[0], *axes[1]]
    count, batched = len(call.operands), [axis is not None for axis in mapped]
    moved = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(call.tensors, mapped, strict=True)]
    call = op.batched(call.on(moved), info.batch_size, batched[:count])
    rank = len(op.shape(call))
    args = [with_rank(x, rank) if has_batch else x for x, has_batch in zip(call.args, batched[count:], strict=True)]
    results = op.op(*call._replace(args=args).serialized())
    return results, [0] * len(results)


register("pointwise", pointwise)  # here, because every op's backward pass needs it
