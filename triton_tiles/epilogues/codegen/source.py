"""Writes a program as a Triton function: pure, from its inputs to a tuple of values."""

import functools
import math as host_math
from typing import Any, NamedTuple

import torch
from triton.language.extra import libdevice

from ...language import blocks, groups, indices, math, words
from ...runtime.frontend import constant, jit_from_source
from ..ir.primitives import FP8_TYPES, PRIMITIVES, dtype_name
from ..ir.program import BLOCK_REDUCTIONS, GROUP_REDUCTIONS, Node, Program
from .lowering import lower

_TYPE_NAMES = {torch.bool: "int1", torch.float8_e4m3fn: "float8e4nv", torch.float8_e5m2: "float8e5"}
_BLOCK_PARAMETERS = ["rows", "columns", "row_end", "column_end"]


class Precision(NamedTuple):
    """Which short forms of functions a program's results would hide."""

    is_coarse: bool
    has_fp16: bool

    @classmethod
    def of(cls, program: Program) -> "Precision":
        return cls(program.is_coarse, any(output.dtype == torch.float16 for output in program.outputs))


def _type(dtype: torch.dtype) -> str:
    return "tl." + _TYPE_NAMES.get(dtype, dtype_name(dtype))


def _constant(number: float, dtype: torch.dtype) -> str:
    if repr(number) == "-0.0":  # Triton makes every zero constant positive
        return f"({_constant(0.0, dtype)} * {_constant(-1.0, dtype)})"
    literal = repr(number) if host_math.isfinite(number) else f'float("{number}")'
    return f"constant({literal}, {_type(dtype)})"


def _is_coarse_silu(node: Node, program: Program, precision: Precision) -> bool:
    if node.op != "mul" or node.dtype != torch.float32 or (gate := max(node.operands) - len(program.inputs)) < 0:
        return False
    rounded_enough = precision.is_coarse and not precision.has_fp16
    needs_sigmoid = sum(max(node.operands) in other.operands for other in program.nodes) > 1
    return (
        rounded_enough
        and not needs_sigmoid
        and program.nodes[gate] == Node("sigmoid", node.dtype, (min(node.operands),))
    )


def _converted(value: int, dtype: torch.dtype, names: list[str], program: Program) -> str:
    if dtype in (torch.float16, torch.bfloat16) and _is_masked(value, program):
        return f"math.convert_masked({names[value]}, {_type(dtype)})"
    is_shared = dtype in FP8_TYPES and _uses_of_cast(value, dtype, program) > 1
    return f"math.{'convert_in_words' if is_shared else 'convert'}({names[value]}, {_type(dtype)})"


def _origin(value: int, program: Program) -> Node | None:
    """The node that computes a value, before any casts. None for an input."""
    if value < len(program.inputs):
        return None
    node = program.nodes[value - len(program.inputs)]
    return _origin(node.operands[0], program) if node.op in ("cast", "detach") else node


def _is_masked(value: int, program: Program) -> bool:
    """Whether it is in fp32, and comes from a `where` that may choose a constant."""
    node = _origin(value, program)
    if not node or node.op != "where" or program.dtype_of(value) != torch.float32:
        return False
    choices = [_origin(operand, program) for operand in node.operands[1:]]
    return any(choice and choice.op == "const" for choice in choices)


def _uses_of_cast(value: int, dtype: torch.dtype, program: Program) -> int:
    casts = {number for number, node in program.numbered_nodes() if node == Node("cast", dtype, (value,))}
    stores = sum(output.value in casts or (output.value, output.dtype) == (value, dtype) for output in program.outputs)
    return stores + sum(bool(casts.intersection(node.operands)) for node in program.nodes)


def _expression(node: Node, names: list[str], program: Program, precision: Precision) -> str:
    operands = [names[operand] for operand in node.operands]
    if node.op == "const":
        return _constant(node.number, node.dtype)
    if node.op == "cast":
        return _converted(node.operands[0], node.dtype, names, program)
    if node.op == "where":
        return f"tl.where({', '.join(operands)})"
    if node.op in ("uniform", "ordinal"):
        return f"indices.{node.op}({', '.join(operands)})"
    if node.op == "exchange":
        return f"groups.exchange({', '.join(operands)}, {node.parameters[0]})"
    if node.op == "unpack":  # only plans make this and the next
        return f"words.unpack({operands[0]}, {node.parameters[0]}, {_type(node.dtype)})"
    if node.op == "pack":
        return f"words.pack({', '.join(operands)})"
    if node.op in GROUP_REDUCTIONS:
        return f'groups.all_reduce({", ".join(operands)}, {node.parameters[0]}, "{GROUP_REDUCTIONS[node.op]}")'
    if node.op in BLOCK_REDUCTIONS:
        reduced, reduction = operands[0], BLOCK_REDUCTIONS[node.op]
        if node.parameters[1] > 1:
            reduced = f'blocks.reduce({reduced}, columns, column_end, 1, "{reduction}")'
        return f'blocks.reduce({reduced}, rows, row_end, 0, "{reduction}")' if node.parameters[0] > 1 else reduced
    if node.op == "block_input":  # the store stage has read it so
        return operands[0]
    if node.op == "next_power_of_2":
        return f"math.next_power_of_2({operands[0]})"
    if _is_coarse_silu(node, program, precision):
        return f"math.coarse_silu({names[min(node.operands)]})"
    if node.op == "div" and node.dtype == torch.float32 and node.operands[1] >= len(program.inputs):
        divisor = program.nodes[node.operands[1] - len(program.inputs)]
        if divisor.op == "const" and 1e-30 < abs(divisor.number) < 1e30:  # as torch does on a GPU
            return f"{operands[0]} * {_constant(1 / divisor.number, node.dtype)}"
        if divisor.op == "next_power_of_2":
            return f"{operands[0]} * math.approximate_reciprocal({operands[1]})"
    source = PRIMITIVES[node.op].source.format(*operands)
    return source.replace(", COARSE", ", coarse=True" if precision.is_coarse else "")


def triton_source(program: Program, precision: Precision | None = None) -> str:
    """Write out a program's source. Results leave in their stored type, unless the store stage is to reduce them.

    A part of a program has the `precision` of the whole.
    """
    program = lower(program).program
    precision = precision or Precision.of(program)
    parameters = [f"x{index}" for index in range(len(program.inputs))]
    names = parameters + [f"v{index}" for index in range(len(program.nodes))]
    lines = [f"x{index} = math.convert(x{index}, {_type(program.inputs[index])})" for index in program.used_inputs]
    lines += [f"{names[x]} = {_expression(node, names, program, precision)}" for x, node in program.numbered_nodes()]
    results = [
        _converted(output.value, output.dtype, names, program)
        if output.dtype and not output.reduction and output.dtype != program.dtype_of(output.value)
        else names[output.value]
        for output in program.outputs
    ]
    lines.append(f"return ({', '.join(results)},)")
    parameters = _BLOCK_PARAMETERS * bool(program.from_blocks) + parameters
    return f"@triton.jit\ndef epilogue({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)


@functools.lru_cache(1024)
def jit_function(program: Program, precision: Precision | None = None) -> Any:
    modules = {"math": math, "blocks": blocks, "groups": groups, "indices": indices, "words": words}
    namespace = {**modules, "libdevice": libdevice, "constant": constant}
    return jit_from_source(triton_source(program, precision), "epilogue", namespace)
