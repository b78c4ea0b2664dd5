"""An epilogue as a small typed graph, and the builder that makes one.

A program over groups of columns sees its tensors as (..., groups, width). Each value has a width of its own, and a
width of 1 broadcasts. Three operations change it: "gather", "arange" and the group reductions.

A block is a rectangle of the result's rows and plain columns, counted from the first of each. A reduction over blocks
gives its result to every element of the block, and a last block may be short. "block_input" does the same for an input
that has one element for each block of a row, and that nothing else reads.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from .primitives import NARROW_FLOATS, WIDE_FLOATS, computed_in

MAX_GROUP = 32_768  # columns, which one program of the second kernel holds in registers
MAX_BLOCK = 256  # rows or columns
NO_BLOCK = (1, 1)

# Each reduces runs of neighbouring elements within a group, by the store stage's reduction of that name.
GROUP_REDUCTIONS = {"group_sum": "sum", "group_amax": "amax", "group_amin": "amin"}
BLOCK_REDUCTIONS = {"block_sum": "sum", "block_amax": "amax", "block_amin": "amin"}
BLOCK_OPERATIONS = ("block_input", *BLOCK_REDUCTIONS)
# Reductions whose gradient goes to the elements that equal the result: to all of them, or to the first.
SHARED_EXTREMES, FIRST_EXTREMES = ("amax", "amin"), ("max", "min")


class EpilogueError(ValueError):
    """An epilogue does something that a store stage cannot, or a stored program is damaged."""


class Node(NamedTuple):
    """One operation on earlier values. A "const" has no operands but a `literal`, which is a number's `repr`.

    The `parameters` of a "gather" index its operands, laid end to end. Those of an "index" are the axes along which it
    counts, in row-major order. An "arange" has its width there, a group reduction the length of its runs, and an
    operation on blocks their rows and columns.
    """

    op: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()
    literal: str = ""
    parameters: tuple[int, ...] = ()

    @property
    def number(self) -> float:
        return float(self.literal) if self.dtype.is_floating_point else int(self.literal)

    def width(self, widths: Sequence[int]) -> int:
        """The width of its result, given those of the earlier values."""
        if self.op == "gather":
            return len(self.parameters)
        if self.op == "arange":
            return self.parameters[0]
        widest = max((widths[operand] for operand in self.operands), default=1)
        return widest // self.parameters[0] if self.op in GROUP_REDUCTIONS else widest


class Output(NamedTuple):
    """A result: a value, reduced over `axes` (counted from the end) and stored as `dtype`, or as the op's default.

    With a `block`, the value is the same throughout each block of that shape, and the result has it once. A result
    that is `transposed` has its axes in the same order as any other, but its rows are the contiguous one.
    """

    value: int
    dtype: torch.dtype | None = None
    reduction: str | None = None
    axes: tuple[int, ...] = ()
    keepdim: bool = False
    block: tuple[int, int] = NO_BLOCK
    transposed: bool = False

    def shape(self, full: Sequence[int]) -> tuple[int, ...]:
        sizes = [(size, axis - len(full) in self.axes) for axis, size in enumerate(full)]
        return tuple(1 if reduced else size for size, reduced in sizes if self.keepdim or not reduced)


@dataclass(frozen=True)
class Program:
    """A graph whose values are numbered: first the inputs, an op's accumulators leading, then one per node.

    Only a program over groups of columns has `input_widths`.
    """

    inputs: tuple[torch.dtype, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    input_widths: tuple[int, ...] = ()

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.inputs, self.nodes, self.outputs, self.input_widths))

    @property
    def group(self) -> int:
        """The columns in a group of the first input, or 0 if the program has no groups."""
        return self.input_widths[0] if self.input_widths else 0

    @functools.cached_property
    def widths(self) -> tuple[int, ...]:
        widths = list(self.input_widths or [1] * len(self.inputs))
        for node in self.nodes:
            widths.append(node.width(widths))
        return tuple(widths)

    def in_groups(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape in which the program sees accumulators of `shape`."""
        if self.group and shape[-1] % self.group:
            raise ValueError(f"the program takes groups of {self.group} columns, but the result has {shape[-1]}")
        return (*shape[:-1], shape[-1] // self.group, self.group) if self.group else tuple(shape)

    def in_columns(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The inverse of `in_groups`."""
        return (*shape[:-2], shape[-2] * shape[-1]) if self.group else tuple(shape)

    def shape_of(self, value: int, shape: Sequence[int]) -> tuple[int, ...]:
        """A value's shape, where the first input has `shape`."""
        if columns := self.block_inputs.get(value):
            return (*shape[:-1], (shape[-1] + columns - 1) // columns)
        return (*shape[:-1], self.widths[value]) if self.group else tuple(shape)

    def result_shape(self, output: Output, shape: Sequence[int]) -> tuple[int, ...]:
        """A result with blocks of several columns has no axis for groups."""
        full, (rows, columns) = [*self.shape_of(output.value, shape)], output.block
        if rows > 1:
            full[self.row_axis] = (full[self.row_axis] + rows - 1) // rows
        if columns > 1:
            *leading, width = self.in_columns(full)
            return (*leading, (width + columns - 1) // columns)
        return output.shape(full)

    @property
    def row_axis(self) -> int:
        return -3 if self.group else -2

    @functools.cached_property
    def block(self) -> tuple[int, int]:
        """The rows and the columns that its blocks span, where they span several."""
        shapes = [node.parameters for node in self.nodes if node.op in BLOCK_OPERATIONS]
        rows, columns = map(max, zip(NO_BLOCK, *shapes, strict=True)) if shapes else NO_BLOCK
        return rows, columns

    @functools.cached_property
    def block_inputs(self) -> dict[int, int]:
        """The inputs that have one element for each block of a row, with the columns of such a block."""
        return {node.operands[0]: node.parameters[1] for node in self.nodes if node.op == "block_input"}

    @functools.cached_property
    def from_blocks(self) -> frozenset[int]:
        """The reductions over blocks, and all that is computed from them."""
        return frozenset(self.dependents_of(x for x, node in self.numbered_nodes() if node.op in BLOCK_REDUCTIONS))

    def is_uniform(self, value: int, axis: int) -> bool:
        """Whether a value is made only of constants and of reductions along that axis of the blocks, 0 or 1."""
        uniform: set[int] = set()
        for number, node in self.numbered_nodes():
            reduces = node.op in BLOCK_REDUCTIONS and node.parameters[axis] > 1
            stays = node.op != "index" and (axis == 0 or node.op in BLOCK_REDUCTIONS or not node.parameters)
            if reduces or (stays and uniform.issuperset(node.operands)):
                uniform.add(number)
        return value in uniform and value in self.from_blocks

    @functools.cached_property
    def reads_indices(self) -> bool:
        """Whether results depend on where an element lies, so that the program cannot run on a part of a tensor."""
        return any(node.op == "index" or node.op in BLOCK_OPERATIONS for node in self.nodes)

    def numbered_nodes(self) -> Iterable[tuple[int, Node]]:
        return enumerate(self.nodes, len(self.inputs))

    def dtype_of(self, value: int) -> torch.dtype:
        return self.inputs[value] if value < len(self.inputs) else self.nodes[value - len(self.inputs)].dtype

    def sources_of(self, values: Iterable[int]) -> set[int]:
        """These values and all that they are computed from."""
        live = set(values)
        for value, node in reversed(list(self.numbered_nodes())):
            if value in live:
                live.update(node.operands)
        return live

    def dependents_of(self, values: Iterable[int]) -> set[int]:
        """These values and all that are computed from them."""
        reached = set(values)
        for value, node in self.numbered_nodes():
            if reached.intersection(node.operands):
                reached.add(value)
        return reached

    @functools.cached_property
    def used_inputs(self) -> tuple[int, ...]:
        live = self.sources_of(output.value for output in self.outputs)
        return tuple(index for index in range(len(self.inputs)) if index in live)

    @functools.cached_property
    def is_bit_sensitive(self) -> bool:
        """Whether another kernel must reproduce its values to the bit: amax's gradient finds the maximum by `==`."""
        return any(output.reduction in SHARED_EXTREMES + FIRST_EXTREMES for output in self.outputs) or any(
            node.op == "eq" and self.dtype_of(node.operands[0]) in WIDE_FLOATS for node in self.nodes
        )

    @property
    def is_coarse(self) -> bool:
        """Whether every result is rounded to 16 bits or fewer, which hides a few bits lost on the way."""
        powers = {value for value, node in self.numbered_nodes() if node.op == "next_power_of_2"}
        return not self.is_bit_sensitive and all(x.dtype in NARROW_FLOATS or x.value in powers for x in self.outputs)

    @functools.lru_cache(4096)  # noqa: B019 - programs are small values
    def taking(self, inputs: tuple[int, ...]) -> "Program":
        """The same results from just these inputs, in this order, without the nodes that no result needs."""
        live = self.sources_of(output.value for output in self.outputs)
        renumbered = {old: new for new, old in enumerate(inputs)}
        nodes: list[Node] = []
        for value, node in self.numbered_nodes():
            if value in live:
                renumbered[value] = len(inputs) + len(nodes)
                nodes.append(node._replace(operands=tuple(renumbered[operand] for operand in node.operands)))
        outputs = tuple(output._replace(value=renumbered[output.value]) for output in self.outputs)
        widths = tuple(self.input_widths[index] for index in inputs) if self.group else ()
        return Program(tuple(self.inputs[index] for index in inputs), tuple(nodes), outputs, widths)

    def giving(self, outputs: Iterable[Output]) -> "Program":
        """The same inputs with these results."""
        return replace(self, outputs=tuple(outputs)).taking(tuple(range(len(self.inputs))))


class Builder:
    """Collects nodes, each distinct one once."""

    def __init__(self, inputs: Iterable[torch.dtype], input_widths: Iterable[int] = ()) -> None:
        self.inputs, self.input_widths = tuple(inputs), tuple(input_widths)
        self.widths = list(self.input_widths or [1] * len(self.inputs))
        self.nodes: list[Node] = []
        self._numbers: dict[Node, int] = {}

    def node_of(self, value: int) -> Node:
        return Node("input", self.inputs[value]) if value < len(self.inputs) else self.nodes[value - len(self.inputs)]

    def add(self, node: Node) -> int:
        if node not in self._numbers:
            self._numbers[node] = len(self.inputs) + len(self.nodes)
            self.nodes.append(node)
            self.widths.append(node.width(self.widths))
        return self._numbers[node]

    def emit(self, op: str, dtype: torch.dtype, *operands: int, parameters: Iterable[int] = ()) -> int:
        return self.add(Node(op, dtype, operands, parameters=tuple(parameters)))

    def const(self, number: float, dtype: torch.dtype) -> int:
        if dtype.is_floating_point:
            return self.cast(self.add(Node("const", computed_in(dtype), literal=repr(float(number)))), dtype)
        if dtype == torch.bool:
            return self.add(Node("const", dtype, literal=str(int(bool(number)))))
        limits = torch.iinfo(dtype)
        wrapped = (int(number) - limits.min) % 2**limits.bits + limits.min
        return self.add(Node("const", dtype, literal=str(wrapped)))

    def cast(self, value: int, dtype: torch.dtype) -> int:
        return value if self.node_of(value).dtype == dtype else self.emit("cast", dtype, value)

    def gather(self, operands: Sequence[int], indices: Sequence[int]) -> int:
        """The elements at `indices` of the operands, laid end to end. They have one type."""
        if list(indices) == list(range(self.widths[operands[0]])):
            return operands[0]
        dtype = self.node_of(operands[0]).dtype
        wide = [self.cast(operand, computed_in(dtype)) for operand in operands]
        return self.cast(self.emit("gather", computed_in(dtype), *wide, parameters=indices), dtype)

    def broadcast(self, value: int, width: int) -> int:
        return value if self.widths[value] == width else self.gather([value], [0] * width)

    def reduce_runs(self, op: str, value: int, length: int) -> int:
        return value if length == 1 else self.emit(op, self.node_of(value).dtype, value, parameters=[length])

    def index(self, axes: Sequence[int], width: int = 1, dtype: torch.dtype = torch.int64) -> int:
        """Each element's number in row-major order, counted along `axes` and then across a group of `width`."""
        outer = self.cast(self.emit("index", dtype, parameters=axes) if axes else self.const(0, dtype), torch.int64)
        if width == 1:
            return outer
        first = self.emit("mul", torch.int64, outer, self.const(width, torch.int64))
        return self.emit("add", torch.int64, first, self.emit("arange", torch.int64, parameters=[width]))

    def inline(self, program: Program, inputs: Sequence[int]) -> list[Output]:
        values = [self.cast(value, dtype) for value, dtype in zip(inputs, program.inputs, strict=True)]
        for node in program.nodes:
            values.append(self.add(node._replace(operands=tuple(values[operand] for operand in node.operands))))
        return [output._replace(value=values[output.value]) for output in program.outputs]

    def finish(self, outputs: Iterable[Output]) -> Program:
        outputs = tuple(outputs)  # a lazy iterable may still add nodes
        return Program(self.inputs, tuple(self.nodes), (), self.input_widths).giving(outputs)
