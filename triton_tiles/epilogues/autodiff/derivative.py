"""Differentiates a program: autograd runs over it on stand-ins, and the recorder writes down the backward pass.

A derivative's inputs are the program's own, and then for each result that has a gradient, that gradient and, where
`needs_result` says so, the result itself. For "max" and "min" the place of the first extreme stands for the result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir.composition import from_values
from ..ir.primitives import NARROW_FLOATS, PRIMITIVES, computed_in
from ..ir.program import (
    BLOCK_REDUCTIONS,
    FIRST_EXTREMES,
    GROUP_REDUCTIONS,
    SHARED_EXTREMES,
    Builder,
    EpilogueError,
    Node,
    Output,
    Program,
)
from ..tracing.recorder import ProgramRecorder
from ..tracing.tracer import isolated
from .group_gradients import operand_gradients

# Primitives that take the derivative of another function. A step passes on no gradient, where a zero could become
# 0 * Inf, and autograd's `expm1(x) + 1` cancels.
_DIFFERENTIATED_AS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("detach", "floor", "ceil", "round", "trunc"), Tensor.detach),
    "expm1": torch.exp,
    "copysign": lambda x, y: x.abs() * torch.ones_like(x).copysign(y.detach()),
}


class Wanted(NamedTuple):
    """The gradient of one input: summed over the `axes` along which that input is broadcast, stored as `dtype`."""

    input: int
    dtype: torch.dtype
    axes: tuple[int, ...] = ()


def needs_result(output: Output) -> bool:
    return output.reduction in (*SHARED_EXTREMES, *FIRST_EXTREMES, "logsumexp")


def is_differentiable(program: Program, output: Output) -> bool:
    return program.dtype_of(output.value).is_floating_point and (output.dtype or torch.float32).is_floating_point


def detached_results(program: Program, inputs: Sequence[int]) -> tuple[int, ...]:
    """The results that are made from a detached value, and that these inputs reach in no other way.

    A comparison does not count as a detach: `sign` is made of comparisons, and in torch its result requires a gradient.
    """
    attached, detaches = set(inputs), [value for value, node in program.numbered_nodes() if node.op == "detach"]
    for value, node in program.numbered_nodes():
        if node.op != "detach" and attached.intersection(node.operands):
            attached.add(value)
    detached = program.dependents_of(detaches) - attached
    return tuple(index for index, output in enumerate(program.outputs) if output.value in detached)


def preactivations(program: Program, accumulators: int) -> tuple[int, ...]:
    """For each accumulator, the last value on the way from it that has only had arguments added, such as a bias.

    That value is what the forward pass saves. Rounded after the bias it keeps its sign, so ReLU's mask is exact.
    """
    tainted = program.dependents_of(range(accumulators))
    results = {output.value for output in program.outputs}
    users: list[list[tuple[int, Node]]] = [[] for _ in program.widths]
    for user, node in program.numbered_nodes():
        for operand in set(node.operands):
            users[operand].append((user, node))

    def follow(value: int) -> int:
        while len(users[value]) == 1 and value not in results:
            user, node = users[value][0]
            adds_argument = node.op == "add" and sum(operand in tainted for operand in node.operands) == 1
            if not adds_argument or program.widths[user] != program.widths[value]:
                break
            value = user
        return value

    return tuple(map(follow, range(accumulators)))


class _Unrecorded(torch.autograd.Function):
    """A node that ATen has no operation for. Both passes write their nodes themselves."""

    @staticmethod
    def forward(ctx: Any, recorder: ProgramRecorder, node: Node, like: Tensor, *operands: Tensor) -> Tensor:
        ctx.recorder, ctx.node = recorder, node._replace(operands=tuple(map(recorder.value_of, operands)))
        return _stand_in(recorder, recorder.builder.add(ctx.node), like)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = operand_gradients(ctx.recorder.builder, ctx.node, ctx.recorder.value_of(gradient))
        return None, None, None, *(_stand_in(ctx.recorder, value, gradient) for value in found)


def _stand_in(recorder: ProgramRecorder, value: int, like: Tensor) -> Tensor:
    return recorder.bind(torch.ones_like(like, dtype=recorder.builder.node_of(value).dtype), value)


def _evaluate(
    program: Program, recorder: ProgramRecorder, inputs: Sequence[Tensor], saved: Sequence[int]
) -> list[Tensor]:
    """Run the program on stand-ins. They all have one shape, so a broadcast within a group is spelled out."""
    values, like = list(inputs), inputs[0].detach()

    def broadcast(operand: int, width: int) -> Tensor:
        x = values[operand]
        if program.widths[operand] == width or not x.requires_grad:
            return x
        return _Unrecorded.apply(recorder, Node("gather", x.dtype, parameters=(0,) * width), like, x)

    for value, node in program.numbered_nodes():
        operands = [values[x] if node.parameters else broadcast(x, program.widths[value]) for x in node.operands]
        if node.op in ("gather", *GROUP_REDUCTIONS, *BLOCK_REDUCTIONS):
            result = _Unrecorded.apply(recorder, node, like, *operands)
        elif node.op in ("arange", "index", "uniform", "ordinal", "next_power_of_2", "block_input"):
            result = _Unrecorded.apply(recorder, node, like, *(x.detach() for x in operands))
        elif node.op == "const":
            result = torch.full_like(inputs[0], node.number, dtype=node.dtype)
        elif node.op == "cast":
            result = operands[0].to(node.dtype)
        elif node.op == "where":
            result = torch.where(operands[0], operands[1], operands[2])
        elif node.op in _DIFFERENTIATED_AS:
            own = recorder.builder.emit(node.op, node.dtype, *map(recorder.value_of, operands))
            result = recorder.bind(_DIFFERENTIATED_AS[node.op](*operands).clone(), own)
        else:
            result = PRIMITIVES[node.op].meaning(*operands)
        values.append(recorder.bind(result, saved.index(value)) if value in saved else result)
    return values


@functools.lru_cache(4096)
def derive(program: Program, wanted: tuple[Wanted, ...], given: tuple[int, ...], saved: tuple[int, ...]) -> Program:
    """One result per entry of `wanted`, from the results numbered `given`. Values `saved` replace the first inputs.

    For "mean", "amax" and "amin" the gradient must come divided by the number of elements that share it.
    """
    if any(target.input in program.block_inputs for target in wanted):
        raise EpilogueError("an input that has one element for each block gets no gradient; detach it")
    return isolated(lambda: _derive(program, wanted, [program.outputs[index] for index in given], saved))


def _derive(program: Program, wanted: Sequence[Wanted], outputs: Sequence[Output], saved: Sequence[int]) -> Program:
    types, widths = list(program.inputs), list(program.input_widths)
    for output in outputs:
        types.append(computed_in(program.dtype_of(output.value)))
        if needs_result(output):
            types.append(torch.int64 if output.reduction in FIRST_EXTREMES else types[-1])
        if program.group:
            widths += [_result_width(program, output)] * (len(types) - len(widths))
    recorder = ProgramRecorder(types, rank=1)
    recorder.builder = builder = Builder(types, widths)
    # With one shape for everything, autograd sums nothing. The store stage does that, as `wanted` says.
    stand_ins = [recorder.bind(torch.ones(2, dtype=dtype), index) for index, dtype in enumerate(types)]
    targets = [stand_ins[target.input].requires_grad_() for target in wanted]
    incoming = iter(stand_ins[len(program.inputs) :])
    with recorder:
        values = _evaluate(program, recorder, stand_ins[: len(program.inputs)], saved)
        roots, seeds = [], []
        for output in outputs:
            value, seed = values[output.value], next(incoming)
            if output.reduction == "logsumexp":
                seed = seed * (value - next(incoming)).exp()
            elif output.reduction in FIRST_EXTREMES:
                place = _stand_in(recorder, _place(builder, output, program.widths[output.value]), seed)
                seed = torch.where(place == next(incoming), seed, 0)
            elif needs_result(output):
                seed = seed * (value == next(incoming))
            if value.requires_grad:
                roots.append(value.to(seed.dtype))
                seeds.append(seed)
        gradients = _backward(roots, seeds, targets)

    results = []
    for target, gradient in zip(wanted, gradients, strict=True):
        dtype = computed_in(types[target.input])
        total = builder.const(0, dtype) if gradient is None else builder.cast(recorder.value_of(gradient), dtype)
        total, axes = builder.broadcast(total, width := program.widths[target.input]), target.axes
        if program.group and -1 in axes:
            total, axes = builder.reduce_runs("group_sum", total, width), axes[:-1]
        results.append(Output(total, target.dtype, "sum" if axes else None, axes, bool(axes)))
    return builder.finish(results)


def _result_width(program: Program, output: Output) -> int:
    return 1 if -1 in output.axes else program.widths[output.value]


def _place(builder: Builder, output: Output, width: int) -> int:
    """Where an element lies among those that `output` reduces."""
    within_group = bool(builder.input_widths) and -1 in output.axes
    return builder.index(output.axes[:-1] if within_group else output.axes, width if within_group else 1)


def _backward(roots: list[Tensor], seeds: list[Tensor], targets: list[Tensor]) -> Sequence[Tensor | None]:
    if not roots:
        return [None] * len(targets)
    return torch.autograd.grad(roots, targets, seeds, allow_unused=True)


def restated(program: Program, output: Output, saved: tuple[int, ...]) -> Program:
    """One reduced result again, unrounded and with all its axes, from the values `saved`."""
    return from_values(program, saved, (output._replace(dtype=program.dtype_of(output.value), keepdim=True),))


@functools.lru_cache(4096)
def count_ties(program: Program, output: Output, saved: tuple[int, ...]) -> Program:
    """How many elements equal an "amax" or "amin" result, which is one more input after the program's own."""
    builder, _, ties = _ties(program, output, saved)
    return builder.finish([Output(builder.cast(ties, torch.int64), torch.int64, "sum", output.axes, keepdim=True)])


@functools.lru_cache(4096)
def first_tie(program: Program, output: Output, saved: tuple[int, ...]) -> Program:
    """The place of the first element that is NaN or equals a "max" or "min" result, which is one more input."""
    builder, value, ties = _ties(program, output, saved)
    ties = builder.emit("bitwise_or", torch.bool, ties, builder.emit("ne", torch.bool, value, value))
    place, nowhere = _place(builder, output, builder.widths[value]), builder.const(2**63 - 1, torch.int64)
    places = builder.emit("where", torch.int64, ties, place, nowhere)
    return builder.finish([Output(places, torch.int64, "amin", output.axes, keepdim=True)])


def _ties(program: Program, output: Output, saved: tuple[int, ...]) -> tuple[Builder, int, int]:
    """A builder that holds the reduced value, and whether it equals the last input."""
    extreme, widths = len(program.inputs), (*program.input_widths, _result_width(program, output))
    builder = Builder([*program.inputs, program.dtype_of(output.value)], widths if program.group else ())
    (reduced,) = builder.inline(restated(program, output, saved), range(extreme))
    return builder, reduced.value, builder.emit("eq", torch.bool, reduced.value, extreme)


def rescales(program: Program, values: Sequence[int]) -> bool:
    """Whether a factor that is independent of these values, such as a scale, is applied to one of them."""
    tainted = program.dependents_of(values)
    return any(
        node.op in ("mul", "div") and set(values).intersection(node.operands) and not tainted.issuperset(node.operands)
        for node in program.nodes
    )


def tolerates_rounding(derivative: Program, accumulators: int) -> bool:
    """Whether saved accumulators may be rounded to 16 bits: no jump in the derivative could move, but one at zero."""
    tainted = derivative.dependents_of(range(accumulators))
    zeros = {value for value, node in derivative.numbered_nodes() if node.op == "const" and node.number == 0}
    for value, node in derivative.numbered_nodes():
        compares = node.op in PRIMITIVES and PRIMITIVES[node.op].compares
        at_zero = compares and all(operand < accumulators or operand in zeros for operand in node.operands)
        at_zero = at_zero and bool(zeros.intersection(node.operands))
        steps = node.op in ("floor", "ceil", "round", "trunc", "fmod", "remainder", "copysign", "atan2", "ordinal")
        coarsens = node.op == "cast" and (node.dtype in NARROW_FLOATS or not node.dtype.is_floating_point)
        if value in tainted and ((compares and not at_zero) or steps or coarsens):
            return False
    return True
