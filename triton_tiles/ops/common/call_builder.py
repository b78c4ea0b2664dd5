"""Builds the `Call` of an op from the tensors and the traced epilogue that a public function was given."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...epilogues.ir import composition
from ...epilogues.ir.program import Program
from ...epilogues.ir.staged import ARGUMENTS, Staged, first_program
from . import checks
from .op import Call, check_not_differentiated
from .pointwise import pointwise
from .stages import LaterStages, source_shape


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

    def in_groups(self, program: Program) -> "Viewed":
        """As the program sees a tensor that broadcasts to the accumulators."""
        if not (program.group and self.shape):
            return self
        return self.unsqueezed(-1) if self.shape[-1] == 1 else self._replace(shape=program.in_groups(self.shape))


def view_as(x: Tensor, shape: Sequence[int], transposed: bool = False) -> Tensor:
    """`x`, perhaps `transposed`, in `shape`.

    It makes no needless view: autograd would keep one as a `.grad`, though it shares memory with another gradient.
    """
    x = x.t() if transposed else x
    return x if x.ndim == len(shape) and x.shape == tuple(shape) else x.reshape(shape)


def in_groups(x: Tensor, program: Program) -> Tensor:
    return x.view(program.in_groups(x.shape)) if program.group else x


class ViewedCall(NamedTuple):
    """What a public function comes to: one call of `op`, whose tensors are views of the `inputs`.

    The call of a staged epilogue reads just some of its `args`, and has `later` stages.
    """

    op: Any
    call: Call
    inputs: Sequence[Viewed]
    result_shapes: Sequence[Sequence[int]] = ()  # as the user sees them; none if they are the op's
    later: LaterStages | None = None
    args: Sequence[Any] = ()

    def run(self) -> list[Tensor]:
        return self.finished(self.op(self.call), self.args)

    def without_tensors(self) -> "ViewedCall":
        """Enough for `sources` and `finished`."""
        return self._replace(call=self.call.on(()), inputs=(), args=[None] * len(self.args))

    def sources(self, given: Sequence[Any]) -> Sequence[Any]:
        """Those of the function's tensors and numbers, in a row, that the op reads."""
        if not self.later:
            return given
        first = len(given) - len(self.args)
        return [*given[:first], *(given[first + x.slot.position] for x in self.later.staged.stages[0].sources)]

    def finished(self, results: Sequence[Tensor], given: Sequence[Any]) -> list[Tensor]:
        """The user's results, from the op's. `given` ends in the `args`."""
        results = in_shapes(results, self.result_shapes)
        if not self.later:
            return results
        return in_shapes(self.later.run(results, given[len(given) - len(self.args) :]), self.later.result_shapes)

    def view_of_out(self, out: Tensor) -> Tensor:
        """`out`, checked, in the shape of the op's first result."""
        program, later = self.call.program, self.later
        first = program.outputs[0]
        if first.reduction or (later and later.staged.results[0] != (0, 0)):
            raise ValueError("out= takes the epilogue's first result, which must not be a reduction")
        if first.transposed:
            raise ValueError("out= takes no transposed result; return it as it is, and pass out=buffer.mT")
        shape = program.result_shape(first, self.op.shape(self.call))
        (wanted, *_) = later.result_shapes if later else self.result_shapes or [shape]
        if -1 in wanted:
            wanted = torch.empty(shape, device="meta").view(wanted).shape
        checks.check_out(out, wanted, first.dtype, self.call.operands[0].device)
        try:
            return out if out.ndim == len(shape) and out.shape == shape else out.view(shape)
        except (RuntimeError, ValueError):
            raise ValueError(f"out has strides {out.stride()}, and cannot be viewed in shape {shape}") from None

    def into(self, out: Tensor) -> list[Tensor]:
        """Write the first result into `out`, and return the others."""
        view, call = self.view_of_out(out), self.call
        check_not_differentiated([*call.tensors, *self.args, out])
        if len(call.program.outputs) == 1:
            self.op.into(call, view)
            others = []
        else:  # an op that writes into a tensor returns nothing, or compilers could not take it
            first, *others = self.op(call)
            pointwise.into(Call([first], [], composition.identity(first.dtype, first.dtype)), view)
        return self.finished([view, *others], self.args)[1:]


def in_shapes(results: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    return [view_as(result, shape) for result, shape in zip(results, shapes, strict=True)] if shapes else list(results)


def build_call(
    op: Any,
    operands: Sequence[Viewed],
    settings: Sequence[int],
    traced: Program | Staged,
    args: Sequence[Tensor],
    default_dtype: torch.dtype,
    *,
    before: Sequence[tuple[str, Sequence[Viewed]]] = (),
    new_axes: Sequence[int] = (),
    accumulator_dtype: torch.dtype | None = None,
    operand_dtype: torch.dtype | None = None,
) -> ViewedCall:
    """The call of `op` that ends in the `traced` epilogue. Results that have no type of their own get `default_dtype`.

    `before` lists what is applied ahead of the epilogue, such as `("add", biases)`: a tensor for each accumulator, one
    for all, or none. `new_axes` are the axes of size 1 that the op's accumulators have and the user's lack, counted
    from the end and innermost first. `accumulator_dtype` is the op's, where the epilogue was traced for another, and
    `operand_dtype` is autocast's.
    """
    epilogue, arguments = first_program(traced), _arguments(traced, args)
    accumulators = len(epilogue.inputs) - len(arguments)
    if accumulators < 1:
        raise ValueError(f"the program does not take an accumulator and {len(args)} argument(s)")
    program = composition.with_default_dtype(epilogue, default_dtype)
    for operation, tensors in reversed(before):
        if tensors:
            program = composition.preceded_by(program, operation, accumulators, shared=len(tensors) < accumulators)
            arguments[:0] = [x.in_groups(program) for x in tensors]
    if accumulator_dtype:
        program = composition.taking_accumulators(program, accumulator_dtype, accumulators)
    new_axes = [axis - bool(program.group) for axis in new_axes]
    for axis in new_axes:
        program = composition.with_axis_inserted(program, axis)
        arguments = [x.unsqueezed(axis) if len(x.shape) >= -axis else x for x in arguments]

    inputs = [*operands, *arguments]
    views = [view_as(*x) for x in inputs]
    call = Call(views[: len(operands)], views[len(operands) :], program, tuple(settings), operand_dtype)
    if not new_axes and isinstance(traced, Program):
        return ViewedCall(op, call, inputs)
    full = op.shape(call)
    shape = [full[axis] for axis in range(-len(full), 0) if axis not in new_axes]
    shapes = [epilogue.result_shape(output, shape) for output in epilogue.outputs] if new_axes else ()
    if isinstance(traced, Program):
        return ViewedCall(op, call, inputs, shapes)
    return ViewedCall(op, call, inputs, shapes, LaterStages(traced, shape), args)


def _arguments(traced: Program | Staged, args: Sequence[Tensor]) -> list[Viewed]:
    """Those that the op's own program reads."""
    if isinstance(traced, Program):
        return [Viewed.of(x) for x in args]
    if any(
        x.slot.stage == ARGUMENTS and x.slot.position >= len(args) for stage in traced.stages for x in stage.sources
    ):
        raise ValueError(f"the epilogue takes more than {len(args)} argument(s)")
    return [Viewed(args[x.slot.position], source_shape(args[x.slot.position], x)) for x in traced.stages[0].sources]
