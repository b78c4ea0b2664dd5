"""A gated activation's derivative from its gate and its result, which the next layer keeps anyway.

    result = gate * sigmoid(p(gate)) * up           SwiGLU, and GeGLU in its tanh form
    d result / d gate = result * (1 / gate + (1 - sigmoid(p(gate))) * p'(gate))

So the forward pass stores no `up`, and the backward pass does not store the result again. That needs a type with the
range of fp32, in which a small result keeps the precision of `up`.
"""

import functools
from typing import NamedTuple

import torch

from ...epilogues.autodiff.derivative import Wanted, derive
from ...epilogues.ir.program import Builder, Output, Program

_LEAST_GATE = 2.0**-64  # stands for any nearer to zero, where the result would keep no trace of `up`
_WIDE = torch.float32


class Gated(NamedTuple):
    """A program of two inputs, numbered `gate` and `up`. `logit` is the value `p(gate)`."""

    program: Program
    gate: int
    up: int
    logit: int


@functools.lru_cache(1024)
def as_gated(program: Program) -> Gated | None:
    """The program's parts, if it has that form and a result in bf16."""
    (result,), nodes = program.outputs, dict(program.numbered_nodes())
    if program.inputs != (_WIDE, _WIDE) or program.group or result.dtype != torch.bfloat16:
        return None

    def factors(value: int) -> list[int]:
        is_product = value in nodes and nodes[value].op == "mul"
        return [x for operand in nodes[value].operands for x in factors(operand)] if is_product else [value]

    match sorted(factors(result.value)):
        case [0, 1, last] if last in nodes and nodes[last].op == "sigmoid":
            (logit,) = nodes[last].operands
            read = sorted(program.sources_of([logit]) & {0, 1})
            return Gated(program, read[0], 1 - read[0], logit) if len(read) == 1 else None
    return None


@functools.lru_cache(1024)
def with_gate(gated: Gated) -> Program:
    """The activation, with its gate as a second result."""
    builder = Builder(gated.program.inputs)
    least = builder.const(_LEAST_GATE, _WIDE)
    is_too_small = builder.emit("lt", torch.bool, builder.emit("abs", _WIDE, gated.gate), least)
    gate = builder.emit("where", _WIDE, is_too_small, least, gated.gate)
    (result,) = builder.inline(gated.program, [gate if index == gated.gate else index for index in range(2)])
    return builder.finish([result, Output(gate, result.dtype)])


@functools.lru_cache(1024)
def derivative_from_result(gated: Gated, wanted: tuple[Wanted, ...]) -> Program:
    """The `wanted` gradients. Its inputs are the activation's with the result in place of `up`, and the gradient."""
    builder, (program, gate, result, logit), gradient = Builder([_WIDE] * 3), gated, 2
    of_gate = program.giving([Output(logit)]).taking((gate,))
    (p,) = builder.inline(of_gate, [gate])

    def emit(op: str, *operands: int) -> int:
        return builder.emit(op, _WIDE, *operands)

    one, sigmoid, weighted = builder.const(1, _WIDE), emit("sigmoid", p.value), emit("mul", gradient, result)
    of_logit = emit("mul", weighted, emit("sub", one, sigmoid))
    (through_logit,) = builder.inline(derive(of_gate, (Wanted(0, _WIDE),), (0,), ()), [gate, of_logit])
    found = {
        gated.gate: emit("add", emit("mul", weighted, emit("approximate_reciprocal", gate)), through_logit.value),
        gated.up: emit("mul", gradient, emit("mul", gate, sigmoid)),
    }
    return builder.finish(Output(found[target.input], target.dtype) for target in wanted)
