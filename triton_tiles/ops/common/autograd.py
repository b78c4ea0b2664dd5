"""The backward pass of any fused op: the epilogue's derivative, then the op's own rule for its operands.

Where the derivative needs the accumulators, the forward pass saves them if it stores something of their size anyway.
Otherwise, and whenever the backward pass is itself differentiated, the op runs again with the derivative as epilogue.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...epilogues import derivative as derivatives
from ...epilogues.derivative import Wanted, derive
from ...epilogues.primitives import computed_in
from ...epilogues.program import Output, Program
from . import torch_private
from .op import Call, FusedOp, Needs
from .pointwise import pointwise


class _Recipe(NamedTuple):
    """What the forward pass keeps: the program inputs `used`, and the values `saved`, which `program` also returns."""

    program: Program
    used: frozenset[int]
    saved: tuple[int, ...] = ()
    saved_at: tuple[int, ...] = ()  # among the results, where one of the user's own may already be the value


def _differentiable(program: Program) -> tuple[int, ...]:
    return tuple(i for i, output in enumerate(program.outputs) if derivatives.is_differentiable(program, output))


@functools.lru_cache(4096)
def _recipe(program: Program, accumulators: int, needs: tuple[int, ...], dtype: torch.dtype, may_save: bool) -> _Recipe:
    wanted, given = tuple(Wanted(index, dtype) for index in needs), _differentiable(program)
    used = set(derive(program, wanted, given, ()).used_inputs)
    restated = program.sources_of(
        program.outputs[i].value for i in given if derivatives.needs_result(program.outputs[i])
    )
    used |= restated.intersection(range(len(program.inputs)))
    full_size = [output.dtype for output in program.outputs if not output.reduction]
    if not (may_save and full_size and used.intersection(range(accumulators))):
        return _Recipe(program, frozenset(used))

    saved = derivatives.preactivations(program, accumulators)
    # Eager torch keeps a rounded pre-activation too. It serves unless a result is more precise than the operands.
    rounds = (
        dtype.itemsize > 1
        and not (dtype == torch.float16 and derivatives.rescales(program, saved))  # it may be out of fp16's range
        and derivatives.tolerates_rounding(derive(program, wanted, given, saved), accumulators)
        and not any(derivatives.needs_result(output) for output in program.outputs)
        and all(kind.itemsize <= dtype.itemsize for kind in full_size if kind and kind.is_floating_point)
    )
    extra = [Output(value, dtype if rounds else program.inputs[0]) for value in saved]
    outputs = (*program.outputs, *(output for output in extra if output not in program.outputs))
    return _Recipe(
        Program(program.inputs, program.nodes, outputs), frozenset(used), saved, (*map(outputs.index, extra),)
    )


class Derivation(NamedTuple):
    """All that the backward pass of a call needs, but for tensors."""

    op: FusedOp
    call: Call
    operands: int
    needs: Needs
    recipe: _Recipe
    kept: list[bool]  # of the call's tensors, its results, and the recipe's saved values
    shape: tuple[int, ...]
    order: tuple[int, ...]
    inputs: list[tuple[torch.Size, tuple[int, ...], torch.dtype]]

    @classmethod
    def of(cls, op: FusedOp, call: Call, needs: Needs) -> "Derivation":
        operands, accumulators, tensors = len(call.operands), call.accumulators, call.tensors
        wanted = tuple(
            index for index, need in enumerate([any(needs[:operands])] * accumulators + [*needs[operands:]]) if need
        )
        may_save = op is not pointwise and not torch_private.transforms_are_active()
        recipe = _recipe(call.program, accumulators, wanted, tensors[0].dtype, may_save)

        recomputes = any(index in recipe.used for index in range(accumulators))
        # An operand's gradient needs only the other operands, so frozen weights do not keep the input alive.
        kept = [recomputes or any([*needs[:index], *needs[index + 1 : operands]]) for index in range(operands)]
        kept += [accumulators + index in recipe.used for index in range(len(call.args))]
        kept += [derivatives.needs_result(output) for output in call.program.outputs] + [True] * len(recipe.saved)
        inputs = [(x.shape, x.stride(), x.dtype) for x in tensors]
        bare, order = call._replace(operands=(), args=()), tuple(op.order(call) or ())
        return cls(op, bare, operands, needs, recipe, kept, op.shape(call), order, inputs)

    def save(self, ctx: Any, tensors: Sequence[Tensor], results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Takes the results of the recipe's program, and returns those of the call's."""
        theirs = results[: len(self.call.program.outputs)]
        values = [*tensors, *theirs, *[results[index] for index in self.recipe.saved_at]]
        ctx.save_for_backward(*[x if keep else None for x, keep in zip(values, self.kept, strict=True)])
        ctx.set_materialize_grads(False)
        return tuple(theirs)

    def gradients(self, saved: Sequence[Any], incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
        return _Backward(self, saved).gradients(incoming, self.needs)


def reshaped(gradient: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    """Autograd would keep a needless view as a `.grad`, though it shares its memory with another gradient."""
    return gradient if gradient is None or gradient.shape == shape else gradient.reshape(shape)


def _expanded(gradient: Tensor, shape: Sequence[int]) -> Tensor:
    return gradient if gradient.shape == shape else gradient.expand(shape)


class FusedFunction(torch_private.SingleLevelFunction):
    """Has no `jvp`, so forward-mode differentiation raises."""

    @staticmethod
    def forward(
        ctx: Any, op: FusedOp, run: Callable[[Call], list[Tensor]], call: Call, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        needs = [x.dtype if need else None for x, need in zip(tensors, ctx.needs_input_grad[3:], strict=True)]
        ctx.derivation = derivation = Derivation.of(op, call, needs)
        return derivation.save(ctx, tensors, run(call._replace(program=derivation.recipe.program)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.derivation.gradients(ctx.saved_tensors, gradients)


class _Backward:
    def __init__(self, derivation: Derivation, saved: Sequence[Any]) -> None:
        self._op, self._shape, self._order = derivation.op, derivation.shape, derivation.order
        self._inputs, count, tensors = derivation.inputs, derivation.operands, len(derivation.inputs)
        # An operand that was not kept still gives its gradient a shape and a layout.
        operands = [
            torch.empty_strided(shape, strides, dtype=dtype, device="meta") if operand is None else operand
            for operand, (shape, strides, dtype) in zip(saved[:count], self._inputs, strict=False)
        ]
        self._call = derivation.call._replace(operands=operands, args=saved[count:tensors])
        self._results = saved[tensors : tensors + len(self._call.program.outputs)]
        # Saved accumulators are outside autograd's graph, so a second derivative recomputes them.
        self._saved = () if torch.is_grad_enabled() else derivation.recipe.saved
        self._accumulators = saved[len(saved) - len(self._saved) :]

    def gradients(self, incoming: Sequence[Tensor | None], needs: Needs) -> list[Tensor | None]:
        call, count = self._call, len(self._call.operands)
        given = {
            index: gradient for index in _differentiable(call.program) if (gradient := incoming[index]) is not None
        }
        if not given:
            return [None] * len(needs)
        leading = call.accumulators if any(needs[:count]) else 0
        arguments = [index for index in range(count, len(needs)) if needs[index]]
        wanted = [Wanted(index, call.operands[0].dtype) for index in range(leading)]
        wanted += [self._wanted(index) for index in arguments]
        derivative = derive(call.program, tuple(wanted), tuple(given), self._saved)
        seeds = [tensor for index, gradient in given.items() for tensor in self._seed(index, gradient)]

        if self._recomputes(derivative):
            found = self._op.recomputed_gradients(self._with_epilogue(derivative, seeds), needs[:count])
        else:
            results = self._pointwise(derivative, seeds)
            found = [*self._op.operand_gradients(call, results[:leading], needs[:count]), *results[leading:]]
        gradients = found[:count] + [None] * len(call.args)
        for index, gradient in zip(arguments, found[count:], strict=True):
            gradients[index] = reshaped(gradient, self._inputs[index][0])
        return gradients

    def _wanted(self, index: int) -> Wanted:
        shape, _, dtype = self._inputs[index]
        full = self._shape
        axes = [axis for axis in range(-len(full), 0) if (axis < -len(shape) or shape[axis] == 1) and full[axis] != 1]
        return Wanted(index - len(self._call.operands) + self._call.accumulators, dtype, tuple(axes))

    def _seed(self, index: int, gradient: Tensor) -> list[Tensor]:
        """The derivative's inputs for one result."""
        program = self._call.program
        output = program.outputs[index]
        if not output.reduction:
            return [gradient]
        dtype = computed_in(program.dtype_of(output.value))
        gradient = gradient.reshape(output._replace(keepdim=True).shape(self._shape)).to(dtype)
        if output.reduction == "mean":
            return [gradient / math.prod(self._shape[axis] for axis in output.axes)]
        if not derivatives.needs_result(output):
            return [gradient]
        result = self._results[index].reshape(gradient.shape)
        if output.dtype != dtype:  # the user's cast has rounded it
            (result,) = self._run(derivatives.restated(program, output, self._saved), [])
        if output.reduction == "logsumexp":
            return [gradient, result]
        (ties,) = self._run(derivatives.count_ties(program, output, self._saved), [result])
        return [gradient / ties, result]

    def _recomputes(self, program: Program) -> bool:
        return not self._saved and any(index < self._call.accumulators for index in program.used_inputs)

    def _run(self, program: Program, extra: list[Tensor]) -> Sequence[Tensor]:
        if self._recomputes(program):
            return self._op(self._with_epilogue(program, extra))
        return self._pointwise(program, extra)

    def _with_epilogue(self, program: Program, extra: list[Tensor]) -> Call:
        leading, args = self._call.accumulators, [*self._call.args, *extra]
        used = [index for index in program.used_inputs if index >= leading]
        program = program.taking((*range(leading), *used))
        return self._call._replace(args=[args[index - leading] for index in used], program=program)

    def _pointwise(self, program: Program, extra: list[Tensor]) -> list[Tensor]:
        inputs: list[Any] = [*(self._accumulators or [None] * self._call.accumulators), *self._call.args, *extra]

        def passes_through(output: Output) -> bool:
            source = inputs[output.value] if output.value < len(inputs) else None
            return source is not None and not output.reduction and source.dtype == output.dtype

        # Equal gradients, as of a sum's two terms, are stored once.
        launched = [output for output in dict.fromkeys(program.outputs) if not passes_through(output)]
        results: dict[Output, Tensor] = {}
        if launched:
            rest = program.giving(launched)
            # The op takes its shape and device from its operand. Unlike an argument, a gradient is never a number.
            anchor = len(inputs) - 1 if extra else 0
            used = [index for index in rest.used_inputs if index != anchor]
            operand = inputs[anchor].expand(self._shape)
            call = Call([operand], [inputs[index] for index in used], rest.taking((anchor, *used)), self._order)
            results = dict(zip(launched, pointwise(call), strict=True))
        return [
            _expanded(inputs[output.value], self._shape) if passes_through(output) else results[output]
            for output in program.outputs
        ]
