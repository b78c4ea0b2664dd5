"""Cuts an epilogue's graph at its totals: into the program that the op runs, and small ones that finish its results."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ...codegen.lowering import columns_needed, lower
from ...ir.factoring import Factored, factor
from ...ir.program import MAX_GROUP, Builder, Output
from ...ir.runs import with_uniform_results
from ...ir.staged import ARGUMENTS, Slot, Source, Stage
from ..invocation import Input
from ..refusal import Refusal
from ..spelling import check_length
from .graph import EpilogueGraph, Origin, Total


class ReturnedValue(NamedTuple):
    """A result of the epilogue: a value that has the rows along `spans`, stored as `dtype` or as the default."""

    value: int
    dtype: torch.dtype | None
    spans: tuple[int, ...]
    block: int = 1  # rows, for all of which it has one element
    transposed: bool = False


class Stages:
    """`inputs` are those of the graph, which ends in the seed."""

    def __init__(self, graph: EpilogueGraph, inputs: Sequence[Input]) -> None:
        self._graph, self._inputs = graph, inputs
        self._first: list[tuple[Total, torch.dtype | None]] = []
        self._later: list[Stage] = []
        self._slots: dict[tuple[Total, torch.dtype | None], Slot] = {}

    def of(self, results: Sequence[ReturnedValue]) -> tuple[tuple[Stage, ...], tuple[Slot, ...]]:
        """The stages, and where each result is."""
        graph, slots = self._graph, []
        for value, dtype, spans, block, transposed in results:
            node = graph.node_of(value)
            is_cast = node.op == "cast" and node.dtype == dtype
            total = graph.totals.get(node.operands[0] if is_cast else value)
            if total is None or spans != tuple(axis for axis in total.spans if axis not in total.axes):
                total = Total(value, None, spans, (), graph.widths[value], block, transposed)
            slots.append(self._store(total, dtype))
        first = self._stage(self._first, range(graph.accumulators), tuple(range(graph.rank)))
        return (first, *self._later), tuple(slots)

    def _store(self, total: Total, dtype: torch.dtype | None) -> Slot:
        if self._graph.origins[total.value] & Origin.TOTAL:
            stage = self._stage([(total, dtype)], (), total.spans)
            self._later.append(stage)
            slot = Slot(len(self._later), 0)
        else:
            self._first.append((total, dtype))
            slot = Slot(0, len(self._first) - 1)
        self._slots[total, dtype] = slot
        return slot

    def _source(self, value: int, columns: tuple[int, ...]) -> Source:
        graph = self._graph
        if total := graph.totals.get(value):
            dtype = graph.node_of(value).dtype
            return Source(self._slots.get((total, dtype)) or self._store(total, dtype), graph.rank, columns)
        given, slot = self._inputs[value], Slot(ARGUMENTS, value - graph.accumulators)
        if not (given.spans or given.columns):
            return Source(slot, 0, ())
        # New axes after all of the argument's own need no entry: they count as columns of size 1.
        inner = tuple(axis for earlier, axis in enumerate(given.new_axes) if axis - earlier < len(given.spans))
        return Source(slot, len(given.spans), (1,) * (len(given.new_axes) - len(inner)) + columns, inner)

    def _stage(
        self, stored: Sequence[tuple[Total, torch.dtype | None]], accumulators: Sequence[int], spans: tuple[int, ...]
    ) -> Stage:
        graph = self._graph
        live = {total.value for total, _ in stored}
        for value in reversed(range(len(graph.widths))):
            live.update(graph.node_of(value).operands if value in live else ())
        leaves = sorted(x for x in live if x not in accumulators and graph.node_of(x).op in ("input", "total"))
        if not accumulators:  # the first source gives the stage its shape and its device
            leaves.sort(key=lambda value: (-graph.widths[value], value not in graph.totals))
        inputs = [*accumulators, *leaves]

        builder = Builder([graph.node_of(x).dtype for x in inputs], [graph.widths[x] for x in inputs])
        values = {value: position for position, value in enumerate(inputs)}
        for value in sorted(live - values.keys()):
            node = graph.node_of(value)
            values[value] = builder.add(node._replace(operands=tuple(values[operand] for operand in node.operands)))
        program = builder.finish(self._output(total, values[total.value], dtype) for total, dtype in stored)
        check_length(program)
        if graph.has_columns:
            program, shapes = factor(program, max(len(accumulators), 1), [total.width for total, _ in stored])
        else:
            program, shapes = Factored(replace(program, input_widths=()), ((),) * len(inputs))
        program = with_uniform_results(program)
        if columns_needed(program) > MAX_GROUP:
            raise Refusal(
                f"works across {max(program.widths)} columns at once, and a kernel holds at most {MAX_GROUP} with "
                "padding; split them into equal groups, or return a reduction and finish outside"
            )
        lower(program)  # it refuses too many slices
        return Stage(program, tuple(map(self._source, leaves, shapes[len(accumulators) :])), spans)

    def _output(self, total: Total, value: int, dtype: torch.dtype | None) -> Output:
        axes = self._graph.axes_from_end(total.axes)
        if total.width < self._graph.widths[total.value]:
            axes += (-2, -1) if total.width == 1 else (-2,)
        return Output(
            value, dtype, total.reduction, axes, total.reduction is not None, (total.block, 1), total.transposed
        )
