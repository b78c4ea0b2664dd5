"""Writes a program as a Triton function: pure, from its inputs to a tuple of values."""

import functools
import math as host_math
from typing import Any

import torch
from triton.language.extra import libdevice

from ..language import math
from ..runtime.frontend import constant, jit_from_source
from .primitives import PRIMITIVES, dtype_name
from .program import Node, Program

_TYPE_NAMES = {torch.bool: "int1", torch.float8_e4m3fn: "float8e4nv", torch.float8_e5m2: "float8e5"}


def _type(dtype: torch.dtype) -> str:
    return "tl." + _TYPE_NAMES.get(dtype, dtype_name(dtype))


def _constant(number: float, dtype: torch.dtype) -> str:
    literal = repr(number) if host_math.isfinite(number) else f'float("{number}")'
    return f"constant({literal}, {_type(dtype)})"


def _is_coarse_silu(node: Node, program: Program) -> bool:
    if node.op != "mul" or node.dtype != torch.float32 or (gate := max(node.operands) - len(program.inputs)) < 0:
        return False
    rounded_enough = program.is_coarse and all(output.dtype != torch.float16 for output in program.outputs)
    return rounded_enough and program.nodes[gate] == Node("sigmoid", node.dtype, (min(node.operands),))


def _expression(node: Node, names: list[str], program: Program) -> str:
    operands = [names[operand] for operand in node.operands]
    if node.op == "const":
        return _constant(node.number, node.dtype)
    if node.op == "cast":
        return f"math.convert({operands[0]}, {_type(node.dtype)})"
    if node.op == "where":
        return f"tl.where({', '.join(operands)})"
    if _is_coarse_silu(node, program):
        return f"math.coarse_silu({names[min(node.operands)]})"
    if node.op == "div" and node.dtype == torch.float32 and node.operands[1] >= len(program.inputs):
        divisor = program.nodes[node.operands[1] - len(program.inputs)]
        if divisor.op == "const" and 1e-30 < abs(divisor.number) < 1e30:  # as torch does on a GPU
            return f"{operands[0]} * {_constant(1 / divisor.number, node.dtype)}"
    return (
        PRIMITIVES[node.op].source.format(*operands).replace(", COARSE", ", coarse=True" if program.is_coarse else "")
    )


def triton_source(program: Program) -> str:
    """Full-size results leave in their stored type. Values to be reduced leave as they are, for the store stage."""
    parameters = [f"x{index}" for index in range(len(program.inputs))]
    names = parameters + [f"v{index}" for index in range(len(program.nodes))]
    lines = [f"x{index} = math.convert(x{index}, {_type(program.inputs[index])})" for index in program.used_inputs]
    lines += [f"{names[value]} = {_expression(node, names, program)}" for value, node in program.numbered_nodes()]
    results = [
        f"math.convert({names[output.value]}, {_type(output.dtype)})"
        if output.dtype and not output.reduction and output.dtype != program.dtype_of(output.value)
        else names[output.value]
        for output in program.outputs
    ]
    lines.append(f"return ({', '.join(results)},)")
    return f"@triton.jit\ndef epilogue({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)


@functools.cache
def jit_function(program: Program) -> Any:
    namespace = {"math": math, "libdevice": libdevice, "constant": constant}
    return jit_from_source(triton_source(program), "epilogue", namespace)
