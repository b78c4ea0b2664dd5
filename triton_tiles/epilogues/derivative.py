"""Differentiates a program: autograd runs over it on stand-ins, and the recorder writes down the backward pass.

A derivative's inputs are the program's own, and then for each result that has a gradient, that gradient and, where
`needs_result` says so, the result itself.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .primitives import NARROW_FLOATS, PRIMITIVES, computed_in
from .program import Builder, Node, Output, Program
from .recorder import Recorder
from .tracing import isolated


class Wanted(NamedTuple):
    """The gradient of one input: summed over the `axes` along which that input is broadcast, stored as `dtype`."""

    input: int
    dtype: torch.dtype
    axes: tuple[int, ...] = ()


def needs_result(output: Output) -> bool:
    return output.reduction in ("amax", "amin", "logsumexp")


def is_differentiable(program: Program, output: Output) -> bool:
    return program.dtype_of(output.value).is_floating_point and (output.dtype or torch.float32).is_floating_point


@functools.lru_cache(4096)
def preactivations(program: Program, accumulators: int) -> tuple[int, ...]:
    """For each accumulator, the last value on the way from it that has only had arguments added, such as a bias.

    That value is what the forward pass saves. Rounded after the bias it keeps its sign, so ReLU's mask is exact.
    """
    tainted = program.dependents_of(range(accumulators))
    results = {output.value for output in program.outputs}

    def follow(value: int) -> int:
        users = [(user, node) for user, node in program.numbered_nodes() if value in node.operands]
        if len(users) == 1 and value not in results:
            user, node = users[0]
            if node.op == "add" and sum(operand in tainted for operand in node.operands) == 1:
                return follow(user)
        return value

    return tuple(map(follow, range(accumulators)))


def _evaluate(program: Program, recorder: Recorder, inputs: Sequence[Tensor], saved: Sequence[int]) -> list[Tensor]:
    values = list(inputs)
    for value, node in program.numbered_nodes():
        operands = [values[operand] for operand in node.operands]
        if node.op == "const":
            result = torch.full_like(inputs[0], node.number, dtype=node.dtype)
        elif node.op == "cast":
            result = operands[0].to(node.dtype)
        elif node.op == "where":
            result = torch.where(operands[0], operands[1], operands[2])
        elif node.op == "detach":
            stopped = recorder.builder.emit("detach", node.dtype, recorder.value_of(operands[0]))
            result = recorder.bind(operands[0].detach().clone(), stopped)
        else:
            result = PRIMITIVES[node.op].meaning(*operands)
        values.append(recorder.bind(result, saved.index(value)) if value in saved else result)
    return values


@functools.lru_cache(4096)
def derive(program: Program, wanted: tuple[Wanted, ...], given: tuple[int, ...], saved: tuple[int, ...]) -> Program:
    """One result per entry of `wanted`, from the results numbered `given`. Values `saved` replace the first inputs.

    For "mean", "amax" and "amin" the gradient must come divided by the number of elements that share it.
    """
    return isolated(lambda: _derive(program, wanted, [program.outputs[index] for index in given], saved))


def _derive(program: Program, wanted: Sequence[Wanted], outputs: Sequence[Output], saved: Sequence[int]) -> Program:
    types = list(program.inputs)
    for output in outputs:
        types += [computed_in(program.dtype_of(output.value))] * (2 if needs_result(output) else 1)
    recorder = Recorder(types, rank=1)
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
            elif needs_result(output):
                seed = seed * (value == next(incoming))
            if value.requires_grad:
                roots.append(value.to(seed.dtype))
                seeds.append(seed)
        gradients = _backward(roots, seeds, targets)

    builder, results = recorder.builder, []
    for target, gradient in zip(wanted, gradients, strict=True):
        dtype = computed_in(types[target.input])
        total = builder.const(0, dtype) if gradient is None else builder.cast(recorder.value_of(gradient), dtype)
        results.append(Output(total, target.dtype, "sum" if target.axes else None, target.axes, bool(target.axes)))
    return builder.finish(results)


def _backward(roots: list[Tensor], seeds: list[Tensor], targets: list[Tensor]) -> Sequence[Tensor | None]:
    if not roots:
        return [None] * len(targets)
    return torch.autograd.grad(roots, targets, seeds, allow_unused=True)


@functools.lru_cache(4096)
def restated(program: Program, output: Output, saved: tuple[int, ...]) -> Program:
    """One reduced result again, unrounded and with all its axes, from the values `saved`."""
    nodes = [
        Node("cast", node.dtype, (saved.index(value),)) if value in saved else node
        for value, node in program.numbered_nodes()
    ]
    unrounded = output._replace(dtype=program.dtype_of(output.value), keepdim=True)
    return Program(program.inputs, tuple(nodes), ()).giving([unrounded])


@functools.lru_cache(4096)
def count_ties(program: Program, output: Output, saved: tuple[int, ...]) -> Program:
    """How many elements equal an "amax" or "amin" result, which is one more input after the program's own."""
    extreme = len(program.inputs)
    builder = Builder([*program.inputs, program.dtype_of(output.value)])
    (reduced,) = builder.inline(restated(program, output, saved), range(extreme))
    ties = builder.cast(builder.emit("eq", torch.bool, reduced.value, extreme), torch.int64)
    return builder.finish([Output(ties, torch.int64, "sum", output.axes, keepdim=True)])


def rescales(program: Program, values: Sequence[int]) -> bool:
    """Whether a factor that is independent of these values, such as a scale, is applied to one of them."""
    tainted = program.dependents_of(values)
    return any(
        node.op in ("mul", "div") and set(values).intersection(node.operands) and not tainted.issuperset(node.operands)
        for node in program.nodes
    )


@functools.lru_cache(4096)
def tolerates_rounding(derivative: Program, accumulators: int) -> bool:
    """Whether saved accumulators may be rounded to 16 bits: no jump in the derivative could move, but one at zero."""
    tainted = derivative.dependents_of(range(accumulators))
    zeros = {value for value, node in derivative.numbered_nodes() if node.op == "const" and node.number == 0}
    for value, node in derivative.numbered_nodes():
        compares = node.op in PRIMITIVES and PRIMITIVES[node.op].compares
        at_zero = compares and all(operand < accumulators or operand in zeros for operand in node.operands)
        at_zero = at_zero and bool(zeros.intersection(node.operands))
        steps = node.op in ("floor", "ceil", "round", "trunc", "fmod")
        coarsens = node.op == "cast" and (node.dtype in NARROW_FLOATS or not node.dtype.is_floating_point)
        if value in tainted and ((compares and not at_zero) or steps or coarsens):
            return False
    return True
