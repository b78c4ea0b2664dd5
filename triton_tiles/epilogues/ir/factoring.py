"""Finds the groups in a program that was traced on whole rows.

A row splits into equal groups if the program does the same to each and moves nothing between them. Every value is then
either split among the groups, as the accumulators are, or shared by all of them, as a head's gain is.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from .program import FIRST_EXTREMES, GROUP_REDUCTIONS, Builder, Node, Output, Program
from .runs import reduce_runs


class Factored(NamedTuple):
    """A program over the smallest groups, and the shape in which it takes each input's columns."""

    program: Program
    column_shapes: tuple[tuple[int, ...], ...]


class _Mixes(Exception):
    """The program does not treat these groups alike and apart."""


def factor(program: Program, accumulators: int, kept: Sequence[int]) -> Factored:
    """`program` has the whole row as its one group. Groups of one column give a program without groups.

    A result that is reduced across the groups has `kept` columns, and each takes those a multiple of that further on.
    """
    for groups in _divisors(program.group):
        try:
            factored = _Factoring(program, groups).run(accumulators, kept)
        except _Mixes:
            continue
        return _without_groups(factored) if max(factored.program.widths) == 1 else factored
    raise AssertionError("a row is always one group")


def _divisors(size: int) -> Iterator[int]:
    """From the largest down."""
    candidates = np.arange(size, 0, -1)
    yield from candidates[size % candidates == 0].tolist()


def _require(condition: bool | np.bool_) -> None:
    if not condition:
        raise _Mixes


class _Factoring:
    def __init__(self, program: Program, groups: int) -> None:
        self._program, self._groups = program, groups
        # For each value, the forms that it is needed in: True is split, and False is shared.
        self._forms: list[set[bool]] = [set() for _ in program.widths]
        self._rewritten: dict[tuple[int, bool], tuple[Node, list[bool]]] = {}

    def run(self, accumulators: int, kept: Sequence[int]) -> Factored:
        program, count = self._program, len(self._program.inputs)
        for value in (*range(accumulators), *(output.value for output in program.outputs)):
            self._need(value, split=True)
        for value, node in reversed(list(program.numbered_nodes())):
            for split in self._forms[value]:
                self._rewritten[value, split] = rewritten = self._rewrite(node, split)
                for operand, form in zip(rewritten[0].operands, rewritten[1], strict=True):
                    self._need(operand, form)
        _require(all(len(forms) < 2 for forms in self._forms[:count]))

        splits = [True in forms for forms in self._forms[:count]]
        shapes = [(self._groups if split else 1, self._width(value, split)) for value, split in enumerate(splits)]
        builder = Builder(program.inputs, [width for _, width in shapes])
        values = {(value, split): value for value, split in enumerate(splits)}
        for (value, split), (node, forms) in sorted(self._rewritten.items()):
            operands = [values[pair] for pair in zip(node.operands, forms, strict=True)]
            if node.op == "gather":
                values[value, split] = builder.gather(operands, node.parameters)
            elif node.op == "arange":
                values[value, split] = builder.index([-2] * split, self._width(value, split))
            else:
                values[value, split] = builder.add(node._replace(operands=tuple(operands)))
        outputs = [output._replace(value=values[output.value, True]) for output in program.outputs]
        return Factored(builder.finish(map(partial(_keeping, builder), outputs, kept)), tuple(shapes))

    def _width(self, value: int, split: bool) -> int:
        return self._program.widths[value] // (self._groups if split else 1)

    def _need(self, value: int, split: bool) -> None:
        _require(not split or self._program.widths[value] % self._groups == 0)
        self._forms[value].add(split)

    def _rewrite(self, node: Node, split: bool) -> tuple[Node, list[bool]]:
        """The node as one group sees it, and the form of each of its operands."""
        widths = self._program.widths
        if self._groups == 1 or not split:
            return node, [split] * len(node.operands)
        if node.op != "gather":
            return node, [node.op in GROUP_REDUCTIONS or widths[operand] > 1 for operand in node.operands]

        indices = np.array(node.parameters).reshape(self._groups, -1)
        table, used, start, new_start = np.empty_like(indices[0]), [], 0, 0
        for operand in node.operands:
            inside = (indices >= start) & (indices < start + widths[operand])
            _require((inside == inside[0]).all())
            if inside.any():
                elements = indices[:, inside[0]] - start
                form = bool((elements != elements[0]).any())
                elements = elements - form * self._width(operand, form) * np.arange(self._groups)[:, None]
                _require((elements == elements[0]).all() and elements.max() < self._width(operand, form))
                table[inside[0]], new_start = elements[0] + new_start, new_start + self._width(operand, form)
                used.append((operand, form))
            start += widths[operand]
        operands, forms = zip(*used, strict=True)
        return node._replace(operands=operands, parameters=tuple(table.tolist())), list(forms)


def _keeping(builder: Builder, output: Output, kept: int) -> Output:
    """Where a group holds several of the runs that a result reduces across, reduce those within the group first."""
    if -2 not in output.axes or -1 in output.axes:
        return output
    assert output.reduction
    runs, rest = divmod(builder.widths[output.value], kept)
    _require(not rest)
    interleaved = builder.gather([output.value], np.arange(runs * kept).reshape(runs, kept).T.ravel().tolist())
    if output.reduction in FIRST_EXTREMES:
        _require(runs == 1)
        return output
    return output._replace(value=reduce_runs(builder, output.reduction, interleaved, runs))


def _without_groups(factored: Factored) -> Factored:
    """With every width 1, the axis of the groups is that of the columns."""

    def moved(axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(axis + 1 for axis in axes if axis != -1)

    program = factored.program
    nodes = tuple(x._replace(parameters=moved(x.parameters)) if x.op == "index" else x for x in program.nodes)
    outputs = tuple(x._replace(axes=moved(x.axes)) for x in program.outputs)
    return Factored(Program(program.inputs, nodes, outputs), tuple(shape[:1] for shape in factored.column_shapes))
