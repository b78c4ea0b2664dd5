"""The small programs that ops put in front of the user's: a bias, alpha and beta, the default result type."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from .program import Builder, EpilogueError, Node, Output, Program


@functools.lru_cache(256)
def identity(dtype: torch.dtype, stored_as: torch.dtype | None = None) -> Program:
    return Program((dtype,), (), (Output(0, stored_as),))


@functools.lru_cache(4096)
def with_default_dtype(program: Program, dtype: torch.dtype) -> Program:
    return program.giving(output._replace(dtype=output.dtype or dtype) for output in program.outputs)


@functools.lru_cache(4096)
def preceded_by(program: Program, op: str, accumulators: int, shared: bool = False) -> Program:
    """First apply `op` to each accumulator and a new input, its own or `shared`. New inputs follow the accumulators."""
    leading, arguments = program.inputs[:accumulators], program.inputs[accumulators:]
    new = leading[:1] if shared else leading
    builder = Builder(leading + new + arguments, program.input_widths[:1] * len(new) + program.input_widths)
    combined = [builder.emit(op, dtype, index, accumulators + index % len(new)) for index, dtype in enumerate(leading)]
    return builder.finish(builder.inline(program, [*combined, *range(accumulators + len(new), len(builder.inputs))]))


@functools.lru_cache(4096)
def adding_first(program: Program, counts: Sequence[int]) -> Program:
    """With `counts[i]` new inputs added to input i. The new inputs follow those that they are added to."""
    sums, new = len(counts), sum(counts)
    types = program.inputs[:sums] + program.inputs[:1] * new + program.inputs[sums:]
    builder = Builder(types, program.input_widths[:1] * new + program.input_widths)
    totals, addends = list(range(sums)), iter(range(sums, sums + new))
    for index, count in enumerate(counts):
        for _ in range(count):
            totals[index] = builder.emit("add", types[0], totals[index], next(addends))
    return builder.finish(builder.inline(program, [*totals, *range(sums + new, len(types))]))


@functools.lru_cache(4096)
def from_values(program: Program, values: tuple[int, ...], outputs: tuple[Output, ...]) -> Program:
    """These results, where input `i` holds the program's own value `values[i]`."""
    nodes = [
        Node("cast", node.dtype, (values.index(value),)) if value in values else node
        for value, node in program.numbered_nodes()
    ]
    return replace(program, nodes=tuple(nodes)).giving(outputs)


@functools.lru_cache(4096)
def taking_accumulators(program: Program, dtype: torch.dtype, accumulators: int) -> Program:
    """For accumulators of another type, which are cast first."""
    builder = Builder((dtype,) * accumulators + program.inputs[accumulators:], program.input_widths)
    return builder.finish(builder.inline(program, range(len(program.inputs))))


@functools.lru_cache(256)
def linear_combination(dtype: torch.dtype, scales_product: bool, reads_c: bool, scales_c: bool) -> Program:
    """alpha * acc + beta * c, of the inputs (acc, c, alpha, beta). With beta = 0, `c` is not read: it may hold NaN."""
    acc, c, alpha, beta = range(4)
    builder = Builder([dtype] * 4)
    result = builder.emit("mul", dtype, acc, alpha) if scales_product else acc
    if reads_c:
        result = builder.emit("add", dtype, result, builder.emit("mul", dtype, c, beta) if scales_c else c)
    return builder.finish([Output(result)])


@functools.lru_cache(4096)
def with_axis_inserted(program: Program, axis: int) -> Program:
    """For a result that gains an axis at `axis`, counted from the end, which no reduction covers."""
    if axis >= program.row_axis and (program.from_blocks or any(output.transposed for output in program.outputs)):
        raise EpilogueError("an epilogue with groups of rows or transposed results needs matrices, and got a vector")

    def moved(axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(old - (old <= axis) for old in axes)

    nodes = tuple(x._replace(parameters=moved(x.parameters)) if x.op == "index" else x for x in program.nodes)
    return replace(program, nodes=nodes).giving(output._replace(axes=moved(output.axes)) for output in program.outputs)
