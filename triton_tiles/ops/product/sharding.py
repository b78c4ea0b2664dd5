"""Products of DTensors. Each rank multiplies its own shards, and the weights' placements decide which those are.

This works above autograd with DTensor's `redistribute`, `to_local` and `from_local`. A registered sharding rule could
not put an all-reduce between the product and its epilogue, and DTensor would cache it without regard to the program.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...epilogues.ir.composition import identity
from ...epilogues.ir.program import EpilogueError, Output, Program
from ...plans.strided import dense_strides
from ..common.distributed import any_distributed, dtensor_module
from ..common.op import Call
from ..common.pointwise import pointwise
from .op import Gemm, gemm


class _Split(NamedTuple):
    """The axis, counted from the end, along which one mesh dimension divides `a`, `b` and the result."""

    a: int | None = None
    b: int | None = None
    result: int | None = None


_WHOLE, _COLUMNS, _DEPTH = _Split(), _Split(b=-1, result=-1), _Split(a=-1, b=-2)


def _split(a: Any, b: Any, dimension: int) -> _Split:
    """Weights stay where they are, and the input moves to suit them."""

    def sharded_axis(x: Any) -> int | None:
        placement = x.placements[dimension]
        return placement.dim - x.ndim if type(placement) is dtensor_module().Shard else None

    if (axis := sharded_axis(b)) is not None:
        return _COLUMNS if axis == -1 else _DEPTH
    return _WHOLE if (axis := sharded_axis(a)) in (None, -1) else _Split(a=axis, result=axis)


def sharded_gemm(op: Gemm, call: Call) -> list[Tensor]:
    """A product on DTensors. Autocast's cast comes first, so that ranks exchange the narrow type, as in torch."""
    call = gemm.cast(call)
    a, *bs = operands = _checked(call)
    mesh, shape, program = a.device_mesh, gemm.shape(call), call.program
    splits = [_split(a, bs[0], dimension) for dimension in range(mesh.ndim)]
    local_program = program.giving(_local_output(program, output, splits) for output in program.outputs)
    axes = [[split.a for split in splits], *[[split.b for split in splits]] * len(bs)]
    shards = [_local(x, along, [s != _WHOLE for s in splits]) for x, along in zip(operands, axes, strict=True)]
    args = [_local_argument(x, shape, splits) for x in call.args]
    if _DEPTH not in splits:
        results = op(Call(shards, args, local_program, call.settings))
    else:
        dtype = program.outputs[0].dtype
        is_bare = dtype == a.dtype and program == identity(program.inputs[0], dtype)
        product = program if is_bare else identity(program.inputs[0], program.inputs[0])
        terms = [op(Call([shards[0], b], [], product, call.settings))[0] for b in shards[1:]]
        sums = [_distributed(x, mesh, shape, Output(0), splits, pending=_DEPTH) for x in terms]
        if is_bare:
            return sums  # left partial, as by torch, so that the caller can choose a reduce-scatter
        first, *others = [_local_argument(x, shape, splits) for x in sums]
        results = pointwise(Call([first], [*others, *args], local_program))
    return [_distributed(x, mesh, shape, output, splits) for x, output in zip(results, program.outputs, strict=True)]


def _checked(call: Call) -> list[Any]:
    tensors: list[Any] = call.tensors
    meshes = {x.device_mesh for x in tensors if any_distributed([x])}
    if len(meshes) > 1:
        raise ValueError(f"the DTensors of one product must share a mesh, but are on {meshes}")
    for x in tensors:
        if not any_distributed([x]) and (x.ndim or x.requires_grad):
            raise TypeError(f"a plain tensor of shape {tuple(x.shape)} is mixed with DTensors; distribute it too")
    if call.operands[1].ndim > 2:
        raise ValueError(f"a distributed b must be a matrix, but has shape {tuple(call.operands[1].shape)}")
    return list(call.operands)


def _local(x: Any, axes: Sequence[int | None], divided: Sequence[bool]) -> Tensor:
    """This rank's part. Where the work is `divided` and x is not, each rank finds one term of x's gradient."""
    dt = dtensor_module()
    placements = [dt.Replicate() if axis is None else dt.Shard(x.ndim + axis) for axis in axes]
    of_gradient = [dt.Partial() if p.is_replicate() and d else p for p, d in zip(placements, divided, strict=True)]
    if tuple(placements) != x.placements:
        x = x.redistribute(placements=placements)
    return x.to_local(grad_placements=of_gradient)


def _local_argument(x: Tensor, shape: Sequence[int], splits: Sequence[_Split]) -> Tensor:
    if not any_distributed([x]):
        return x
    axes = [split.result for split in splits]
    spanned = [axis if axis and -axis <= x.ndim and x.shape[axis] == shape[axis] else None for axis in axes]
    return _local(x, spanned, [axis is not None for axis in axes])


def _crosses_ranks(output: Output, splits: Sequence[_Split]) -> bool:
    return any(split.result in output.axes for split in splits)


def _local_output(program: Program, output: Output, splits: Sequence[_Split]) -> Output:
    """Shards may differ in size, so a mean across ranks is a sum that is divided afterwards."""
    if not _crosses_ranks(output, splits):
        return output
    is_rounded = output.dtype != program.dtype_of(output.value)
    if output.reduction not in ("sum", "mean") or is_rounded:
        raise EpilogueError(
            f"an epilogue's `{output.reduction}`{' with a cast' * is_rounded} cannot run over a sharded axis; "
            "only a plain `sum` or `mean` can. Return the values, and reduce them outside"
        )
    return output._replace(reduction="sum")


def _distributed(
    x: Tensor, mesh: Any, full: Sequence[int], output: Output, splits: Sequence[_Split], pending: _Split | None = None
) -> Tensor:
    dt, shape = dtensor_module(), output.shape(full)
    kept = [axis for axis in range(-len(full), 0) if output.keepdim or axis not in output.axes]

    def placement(split: _Split) -> Any:
        if split == pending or split.result in output.axes:
            return dt.Partial()
        return dt.Replicate() if split.result is None else dt.Shard(kept.index(split.result))

    if output.reduction == "mean" and _crosses_ranks(output, splits):
        x = x / math.prod(full[axis] for axis in output.axes)
    placements = [placement(split) for split in splits]
    return dt.DTensor.from_local(x, mesh, placements, shape=torch.Size(shape), stride=dense_strides(shape))
