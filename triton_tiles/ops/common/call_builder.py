"""Builds the `Call` of an op from the tensors and the traced epilogue that a public function was given."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...epilogues import composition
from ...epilogues.program import Program
from .op import Call


class Viewed(NamedTuple):
    """One of the user's tensors, and how the op sees it: perhaps `transposed`, and then in `shape`."""

    data: Tensor
    shape: Sequence[int]
    transposed: bool = False

    @classmethod
    def of(cls, data: Tensor, transposed: bool = False) -> "Viewed":
        transposed = transposed and data.ndim > 1
        return cls(data, data.shape[::-1] if transposed else data.shape, transposed)

    def unsqueezed(self, axis: int) -> "Viewed":
        """With an axis of size 1 at `axis`, which counts from the end."""
        at = len(self.shape) + axis + 1
        return self._replace(shape=(*self.shape[:at], 1, *self.shape[at:]))


def view_as(x: Tensor, shape: Sequence[int], transposed: bool = False) -> Tensor:
    """`x`, perhaps `transposed`, in `shape`.

    It makes no needless view: autograd would keep one as a `.grad`, though it shares memory with another gradient.
    """
    x = x.t() if transposed else x
    return x if x.ndim == len(shape) and x.shape == shape else x.reshape(shape)


class ViewedCall(NamedTuple):
    """What a public function comes to: one call of `op`, whose tensors are views of the `inputs`."""

    op: Any
    call: Call
    inputs: Sequence[Viewed]
    result_shapes: Sequence[Sequence[int]]  # as the user sees them; none if they are the op's

    def run(self) -> list[Tensor]:
        return in_shapes(self.op(self.call), self.result_shapes)


def in_shapes(results: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    return [result.view(shape) for result, shape in zip(results, shapes, strict=True)] if shapes else list(results)


def build_call(
    op: Any,
    operands: Sequence[Viewed],
    settings: Sequence[int],
    epilogue: Program,
    args: Sequence[Tensor],
    default_dtype: torch.dtype,
    *,
    before: Sequence[tuple[str, Sequence[Viewed]]] = (),
    new_axes: Sequence[int] = (),
    accumulator_dtype: torch.dtype | None = None,
    operand_dtype: torch.dtype | None = None,
) -> ViewedCall:
    """The call of `op` that ends in `epilogue`. Results that have no type of their own get `default_dtype`.

    `before` lists what is applied ahead of the epilogue, such as `("add", biases)`: a tensor for each accumulator, one
    for all, or none. `new_axes` are the axes of size 1 that the op's accumulators have and the user's lack, counted
    from the end and innermost first. `accumulator_dtype` is the op's, where the epilogue was traced for another, and
    `operand_dtype` is autocast's.
    """
    accumulators = len(epilogue.inputs) - len(args)
    if accumulators < 1:
        raise ValueError(f"the program does not take an accumulator and {len(args)} argument(s)")
    program, arguments = composition.with_default_dtype(epilogue, default_dtype), [Viewed.of(x) for x in args]
    for operation, tensors in reversed(before):
        if tensors:
            program = composition.preceded_by(program, operation, accumulators, shared=len(tensors) < accumulators)
            arguments[:0] = tensors
    if accumulator_dtype:
        program = composition.taking_accumulators(program, accumulator_dtype, accumulators)
    for axis in new_axes:
        program = composition.with_axis_inserted(program, axis)
        arguments = [x.unsqueezed(axis) if len(x.shape) >= -axis else x for x in arguments]

    inputs = [*operands, *arguments]
    views = [view_as(*x) for x in inputs]
    call = Call(views[: len(operands)], views[len(operands) :], program, tuple(settings), operand_dtype)
    if not new_axes:
        return ViewedCall(op, call, inputs, ())
    full = op.shape(call)
    shape = [full[axis] for axis in range(-len(full), 0) if axis not in new_axes]
    return ViewedCall(op, call, inputs, [output.shape(shape) for output in epilogue.outputs])
