"""The programs that take a result's gradient back through its epilogue, and what they need saved."""

import functools
from collections.abc import Iterable

import torch

from ...epilogues.autodiff.derivative import Wanted, derive
from ...epilogues.ir.composition import from_values
from ...epilogues.ir.program import Builder, Node, Output, Program
from .branch import Argument, TracedEpilogue


@functools.lru_cache(1024)
def differentiable_inputs(program: Program) -> frozenset[int]:
    """Those that torch would give a gradient: it passes none through `detach`, a comparison or an integer."""
    reached = {program.outputs[0].value}
    for value, node in reversed(list(program.numbered_nodes())):
        if value in reached and node.dtype.is_floating_point and node.op != "detach":
            reached.update(_signed(program, node) or node.operands)
    return frozenset(
        index for index, dtype in enumerate(program.inputs) if index in reached and dtype.is_floating_point
    )


def _signed(program: Program, node: Node) -> tuple[int, ...]:
    """The operand of a `sign`, if the node is one. It is spelled `(x > 0) - (x < 0)`, yet has a gradient, of zero."""
    nodes = dict(program.numbered_nodes())
    casts = [nodes[value] for value in node.operands if value in nodes and nodes[value].op == "cast"]
    tests = [nodes[cast.operands[0]] for cast in casts if cast.operands[0] in nodes]
    is_sign = (
        node.op == "sub" and [test.op for test in tests] == ["gt", "lt"] and tests[0].operands == tests[1].operands
    )
    return tests[0].operands[:1] if is_sign else ()


def only_added(program: Program, index: int) -> int | None:
    """The sum or difference that an input goes into, if nothing else reads it. torch does not save such an input."""
    users = [(value, node) for value, node in program.numbered_nodes() if index in node.operands]
    return users[0][0] if len(users) == 1 and users[0][1].op in ("add", "sub") else None


def is_relu(program: Program) -> bool:
    """Of a program with one input."""
    builder, dtype = Builder(program.inputs), program.inputs[0]
    zero = builder.const(0, dtype)
    relu = builder.emit("where", dtype, builder.emit("le", torch.bool, 0, zero), zero, 0)
    return program == builder.finish([Output(relu, program.outputs[0].dtype)])


@functools.lru_cache(1024)
def is_nonlinear(program: Program) -> bool:
    return 0 in derive(program, (Wanted(0, program.inputs[0]),), (0,), ()).used_inputs


@functools.lru_cache(1024)
def with_slope(program: Program, dtype: torch.dtype) -> Program:
    """With its derivative as a second result."""
    derivative, builder = derive(program, (Wanted(0, dtype),), (0,), ()), Builder(program.inputs)
    one = builder.const(1.0, derivative.inputs[1])
    return builder.finish([*builder.inline(program, [0]), *builder.inline(derivative, [0, one])])


def times_slope(accumulator: torch.dtype) -> Program:
    """`x * x.detach()`, whose derivative multiplies the gradient by what is saved."""
    builder = Builder((accumulator,))
    return builder.finish([Output(builder.emit("mul", accumulator, 0, builder.emit("detach", accumulator, 0)))])


def row_axes(epilogue: TracedEpilogue) -> tuple[int, ...]:
    """Counted from the end."""
    tokens = -3 if epilogue.program.group else -2
    return (tokens - 1, tokens) if epilogue.runs_by_sample else (tokens,)


def broadcast_axes(epilogue: TracedEpilogue, index: int, argument: Argument, width: int) -> tuple[int, ...]:
    """Those that the gradient of input `index`, an `argument`, is summed over. The result has `width` columns."""
    program, shape, rows = epilogue.program, argument.shape, row_axes(epilogue)
    axes = [*rows] if not argument.has_rows else [rows[-1]] if argument.is_per_sample else []
    axes += [axis for axis in range(rows[-1] + 1, 0) if axis < -len(shape) or shape[axis] == 1]
    if axes == [-2] and program.group == width:  # a sum over the only group would be a copy
        return ()
    return tuple(axis for axis in axes if not (axis == -1 and program.group and program.widths[index] == 1))


@functools.lru_cache(4096)
def derivative_of(
    program: Program,
    values: tuple[int, ...],
    wanted: tuple[Wanted, ...],
    biases: tuple[int, ...],
    rows: tuple[int, ...],
    restates: bool,
) -> Program:
    """From the program's `values`, which stand for its inputs, and then the result's gradient.

    Its results are the `wanted` gradients, the sums over `rows` of those numbered `biases`, and where it `restates`,
    the program's own result.
    """
    derivative = with_sums(derive(program, wanted, (0,), values), biases, rows)
    builder = Builder(derivative.inputs, derivative.input_widths)
    outputs = builder.inline(derivative, range(len(derivative.inputs)))
    if restates:
        outputs += builder.inline(from_values(program, values, program.outputs), range(len(program.inputs)))
    return builder.finish(outputs)


def with_sums(program: Program, results: Iterable[int], rows: tuple[int, ...]) -> Program:
    """With further results: the sums over `rows` of those with these numbers."""
    sums = [Output(program.outputs[index].value, None, "sum", rows, keepdim=True) for index in results]
    return program.giving([*program.outputs, *sums])


@functools.lru_cache(4096)
def adding_last(program: Program, count: int) -> Program:
    """With `count` more inputs, which are added to the first result."""
    dtype, inputs = program.inputs[0], len(program.inputs)
    builder = Builder(program.inputs + (dtype,) * count, program.input_widths + program.input_widths[:1] * count)
    first, *others = builder.inline(program, range(inputs))
    for addend in range(inputs, inputs + count):
        first = first._replace(value=builder.emit("add", dtype, first.value, addend))
    return builder.finish([first, *others])


def constant(number: float, dtype: torch.dtype) -> Program:
    """A number of `dtype`, in the shape of an input that it does not read."""
    builder = Builder([torch.float32])
    return builder.finish([Output(builder.const(number, torch.float32), dtype)])
