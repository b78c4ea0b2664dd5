"""Splits a program ahead of its reductions over blocks, so that each can run in the layout that suits it."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .program import Builder, Output, Program

_FREE = ("const", "abs", "detach")  # these cost less to compute again than to hand on


class BlockProgram(NamedTuple):
    """Reductions over blocks and all that follows from them. `inputs` and `results` number those of the whole program.

    An input is one of its values, and a result one of its outputs.
    """

    program: Program
    inputs: tuple[int, ...]
    results: tuple[int, ...]


def results_from_blocks(program: Program) -> list[int]:
    """The numbers of the results that are computed from a reduction over blocks."""
    return [index for index, output in enumerate(program.outputs) if output.value in program.from_blocks]


@functools.lru_cache(1024)
def block_programs(program: Program) -> tuple[BlockProgram, ...]:
    """As many as there can be, if no reduction is computed twice."""
    parts: list[tuple[set[int], list[int]]] = []
    for index in results_from_blocks(program):
        values, results = program.sources_of([program.outputs[index].value]) & program.from_blocks, [index]
        for part in [part for part in parts if part[0] & values]:
            parts.remove(part)
            values, results = values | part[0], part[1] + results
        parts.append((values, sorted(results)))
    return tuple(_block_program(program, values, results) for values, results in parts)


def _block_program(program: Program, computed: set[int], results: Sequence[int]) -> BlockProgram:
    free = {value for value, node in program.numbered_nodes() if node.op in _FREE}
    inputs, part = extracted(program, [program.outputs[index] for index in results], computed | free)
    return BlockProgram(part, inputs, tuple(results))


def extracted(program: Program, outputs: Iterable[Output], computed: set[int]) -> tuple[tuple[int, ...], Program]:
    """A program for these results that computes only values in `computed`, after the values that it takes as inputs."""
    outputs, nodes = list(outputs), dict(program.numbered_nodes())
    live = {output.value for output in outputs}
    for value in reversed(nodes):
        if value in live and value in computed:
            live.update(nodes[value].operands)
    inputs = tuple(sorted(live - computed))
    builder = Builder(map(program.dtype_of, inputs))
    renumbered = {value: position for position, value in enumerate(inputs)}
    for value in sorted(live & computed):
        operands = tuple(renumbered[operand] for operand in nodes[value].operands)
        renumbered[value] = builder.add(nodes[value]._replace(operands=operands))
    return inputs, builder.finish(output._replace(value=renumbered[output.value]) for output in outputs)
