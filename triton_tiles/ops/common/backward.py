"""The backward rule of every fused op: the epilogue's derivative, and then the op's own rule for its operands.

It is ordinary code on tensors, and differentiable in turn. Where it only calls ops and takes views, `replay` can
record it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...epilogues.autodiff import derivative as derivatives
from ...epilogues.autodiff.derivative import Wanted, derive
from ...epilogues.ir.primitives import computed_in
from ...epilogues.ir.program import FIRST_EXTREMES, NO_BLOCK, Output, Program
from . import torch_private
from .op import Call, FusedOp, Needs
from .pointwise import pointwise


def differentiable_results(program: Program) -> tuple[int, ...]:
    return tuple(i for i, output in enumerate(program.outputs) if derivatives.is_differentiable(program, output))


class OpBackward(NamedTuple):
    """The backward pass of one call. Arguments and results that it does not need are None."""

    op: FusedOp
    call: Call
    shape: tuple[int, ...]  # of the accumulators
    order: tuple[int, ...]
    argument_shapes: Sequence[Sequence[int]]
    results: Sequence[Any]
    saved: tuple[int, ...]  # the program's values that were saved in place of the accumulators, if any
    accumulators: Sequence[Any]  # their tensors

    def gradients(self, incoming: Sequence[Tensor | None], needs: Needs) -> list[Tensor | None]:
        """Of the operands and then of the arguments. An argument's may have more axes of size 1 than the argument."""
        call, count = self.call, len(self.call.operands)
        given = {index: x for index in differentiable_results(call.program) if (x := incoming[index]) is not None}
        if not given:
            return [None] * len(needs)
        leading = call.accumulators if any(needs[:count]) else 0
        arguments = {index: need for index, need in enumerate(needs[count:]) if need}
        wanted = [Wanted(index, call.operands[0].dtype) for index in range(leading)]
        wanted += [Wanted(call.accumulators + i, need, self._broadcast_axes(i)) for i, need in arguments.items()]
        derivative = derive(call.program, tuple(wanted), tuple(given), self.saved)
        seeds = [tensor for index, gradient in given.items() for tensor in self._seed(index, gradient)]

        if self._recomputes(derivative):
            found = self.op.recomputed_gradients(self._with_epilogue(derivative, seeds), needs[:count])
        else:
            results = self._pointwise(derivative, seeds)
            found = [*self.op.operand_gradients(call, results[:leading], needs[:count]), *results[leading:]]
        of_arguments = dict(zip(arguments, found[count:], strict=True))
        return [*found[:count], *map(of_arguments.get, range(len(call.args)))]

    def _broadcast_axes(self, argument: int) -> tuple[int, ...]:
        shape = self.argument_shapes[argument]
        full = self.call.program.shape_of(self.call.accumulators + argument, self.shape)
        return tuple(i for i in range(-len(full), 0) if (i < -len(shape) or shape[i] == 1) and full[i] != 1)

    def _seed(self, index: int, gradient: Tensor) -> list[Tensor]:
        """The derivative's inputs for one result."""
        program = self.call.program
        output = program.outputs[index]
        if output.block != NO_BLOCK:
            return [self._at_first_of_blocks(output, gradient)]
        if not output.reduction:
            return [gradient]
        dtype, full = computed_in(program.dtype_of(output.value)), program.shape_of(output.value, self.shape)
        gradient = gradient.reshape(output._replace(keepdim=True).shape(full)).to(dtype)
        if output.reduction == "mean":
            return [gradient / math.prod(full[axis] for axis in output.axes)]
        if not derivatives.needs_result(output):
            return [gradient]
        result = self.results[index].reshape(gradient.shape)
        if output.dtype != dtype:  # the user's cast has rounded it
            (result,) = self._run(derivatives.restated(program, output, self.saved), [])
        if output.reduction == "logsumexp":
            return [gradient, result]
        if output.reduction in FIRST_EXTREMES:
            return [gradient, *self._run(derivatives.first_tie(program, output, self.saved), [result])]
        (ties,) = self._run(derivatives.count_ties(program, output, self.saved), [result])
        return [gradient / ties, result]

    def _at_first_of_blocks(self, output: Output, gradient: Tensor) -> Tensor:
        """The gradient of a result that has one element for each block, in full size. It goes to each block's first."""
        program, (rows, columns) = self.call.program, output.block
        full = program.shape_of(output.value, self.shape)
        *batch, m, n = program.in_columns(full)
        gradient = gradient.reshape(*batch, -(-m // rows), -(-n // columns))
        for axis, size, step in ((-1, n, columns), (-2, m, rows)):
            shape = [*gradient.shape]
            shape[axis] = size
            gradient = gradient.new_zeros(shape).slice_scatter(gradient, axis, step=step) if step > 1 else gradient
        return gradient.view(full)

    def _recomputes(self, program: Program) -> bool:
        return not self.saved and any(index < self.call.accumulators for index in program.used_inputs)

    def _run(self, program: Program, extra: list[Tensor]) -> Sequence[Tensor]:
        if self._recomputes(program):
            return self.op(self._with_epilogue(program, extra))
        return self._pointwise(program, extra)

    def _with_epilogue(self, program: Program, extra: list[Tensor]) -> Call:
        leading, args = self.call.accumulators, [*self.call.args, *extra]
        used = [index for index in program.used_inputs if index >= leading]
        program = program.taking((*range(leading), *used))
        return self.call._replace(args=[args[index - leading] for index in used], program=program)

    def _pointwise(self, program: Program, extra: list[Tensor]) -> list[Tensor]:
        inputs: list[Any] = [*(self.accumulators or [None] * self.call.accumulators), *self.call.args, *extra]

        def passes_through(output: Output) -> bool:
            source = inputs[output.value] if output.value < len(inputs) else None
            return source is not None and not output.reduction and source.dtype == output.dtype

        # Equal gradients, as of a sum's two terms, are stored once. Reduced ones are not: they are viewed afterwards,
        # and autograd would take two views of one tensor as two `.grad`s.
        names = [index if output.reduction else output for index, output in enumerate(program.outputs)]
        launched = {name: x for name, x in zip(names, program.outputs, strict=True) if not passes_through(x)}
        results: dict[int | Output, Tensor] = {}
        if launched:
            rest = program.giving(launched.values())
            # The op takes its shape and device from its operand. Unlike an argument, a gradient is never a number.
            anchor = len(inputs) - 1 if extra else 0
            used = [index for index in rest.used_inputs if index != anchor]
            operand = inputs[anchor].expand(program.shape_of(anchor, self.shape))
            call = Call([operand], [inputs[index] for index in used], rest.taking((anchor, *used)), self.order)
            results = dict(zip(launched, _summed_by_compiler(call) or pointwise(call), strict=True))
        return [
            _expanded(inputs[x.value], program.shape_of(x.value, self.shape)) if passes_through(x) else results[name]
            for name, x in zip(names, program.outputs, strict=True)
        ]


def _summed_by_compiler(call: Call) -> list[Tensor]:
    """Bare sums, such as a bias's gradient, which a compiler can join to the kernel that makes the operand; or none."""
    program, (operand,) = call.program, call.operands
    are_bare = all(output.value == 0 and output.reduction == "sum" for output in program.outputs)
    if not (are_bare and torch_private.is_fake(operand)):
        return []
    return [operand.sum(x.axes, x.keepdim, dtype=program.inputs[0]).to(x.dtype) for x in program.outputs]


def _expanded(gradient: Tensor, shape: Sequence[int]) -> Tensor:
    return gradient if gradient.shape == shape else gradient.expand(shape)
